import pytest
import torch

from heatbox.maps import BoxRule
from heatbox.metrics.error_types import classify_error
from heatbox.metrics.localization import ImageClassPrediction
from heatbox.records import GroundTruth, Instance, Sample


@pytest.mark.parametrize(
    ("box", "rank", "expected"),
    [
        ((55, 55, 150, 150), 0, "correct"),
        ((55, 55, 150, 150), 1, "wrong class"),
        ((60, 60, 100, 100), 0, "part only"),
        ((0, 0, 220, 220), 0, "too large"),
        ((130, 130, 220, 220), 0, "wrong place"),
        ((0, 0, 0, 0), 0, "wrong place"),
    ],
)
def test_classify_error_returns_error_type(box, rank, expected):
    heatmap = torch.zeros(224, 224)
    heatmap[box[1] : box[3], box[0] : box[2]] = 1
    sample = Sample("a", "", (0,), instances=(Instance(0, (100, 100, 300, 300)),))
    pair = ImageClassPrediction(
        GroundTruth(0, sample, (448, 448), None), 0, rank, 0.9, rank, heatmap
    )
    assert classify_error(pair, BoxRule(0.5), multilabel=False).kind == expected
