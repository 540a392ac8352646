"""False positive types and segmentation IoU."""

import numpy as np
import pytest
from hypothesis import given

from heatbox.analyses import false_positives, segmentation
from heatbox.data.datasets.voc import NAMES, VOCCatalog
from heatbox.records import Instance
from tests.helpers.detections import SEEDS, make_detections


def test_false_positive_gets_first_matching_type():
    cat, dog, car = map(NAMES.index, ("cat", "dog", "car"))
    box = (0, 0, 10, 10)
    detections = make_detections(
        ((0, 0, 10, 3), 1, cat), (box, 1, dog), (box, 1, car), ((9, 9, 30, 30), 1, cat)
    )
    similar = false_positives.compute_class_similarity(VOCCatalog.classes, None)
    types = false_positives.classify_false_positives(detections, [Instance(cat, box)], similar)
    assert types.tolist() == [0, 1, 2, 3]
    assert false_positives.classify_false_positives(detections, [], similar).tolist() == [3] * 4


@given(SEEDS)
def test_class_ious_exclude_ignored_pixels(seed):
    rng = np.random.default_rng(seed)
    scores, labels = rng.random((5, 6)), rng.integers(1, 3, (5, 6))
    ground_truth = rng.choice(np.array([0, 1, 2, 255], np.uint8), (10, 18))
    ious = segmentation.compute_class_ious(
        segmentation.compute_confusion_matrices(scores, labels, ground_truth, 4)
    )
    for step, class_ious in enumerate(ious, 1):
        predicted = np.kron(labels * (scores >= step / 20), np.ones((2, 3), int))[
            ground_truth != 255
        ]
        both = [(predicted == n, ground_truth[ground_truth != 255] == n) for n in range(3)]
        assert class_ious[:3] == pytest.approx([(a & b).sum() / (a | b).sum() for a, b in both])
        assert np.isnan(class_ious[3])
