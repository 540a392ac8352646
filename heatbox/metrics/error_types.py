"""Error types of localization predictions, and their summary per class."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from heatbox.maps import GRID_SIZE, BoxRule
from heatbox.metrics.localization import ImageClassPrediction, MapTarget
from heatbox.protocol.box_accuracy import IOU_THRESHOLD
from heatbox.protocol.contours import compute_iou_per_threshold

ErrorType = Literal["correct", "wrong class", "part only", "too large", "wrong place"]


class PredictionOutcome(NamedTuple):
    image_id: str
    label: int
    predicted_label: int
    score: float  # of `label`
    iou: float | None  # by the protocol; None without a ground truth box
    kind: ErrorType

    def get_sort_key(self) -> tuple[bool, float, str, int]:
        """Return a key that sorts the worst error first."""
        quality = self.score * (1 if self.iou is None else self.iou + 0.01)
        return self.kind == "correct", quality, self.image_id, self.label


def classify_error(
    item: ImageClassPrediction, rule: BoxRule, multilabel: bool
) -> PredictionOutcome:
    """Return the error type of `item`. If `multilabel`, a class is correct at a score above 0.5."""
    iou: float | None = None
    kind: ErrorType = "correct"
    if len(targets := MapTarget.from_prediction(item).boxes):
        heatmap = item.get_heatmap()
        box = np.minimum(heatmap.box(rule), GRID_SIZE - 1) * heatmap.mask(rule).any()
        row = np.array([[0, *box, 1]], np.int32)
        ious = [
            compute_iou_per_threshold(row, target[None].astype(np.int64))[0, 0]
            for target in targets
        ]
        iou = float(max(ious))
        if iou < IOU_THRESHOLD:
            kind = _classify_miss(box, targets[np.argmax(ious)])
    if item.score <= 0.5 if multilabel else item.rank > 0:
        kind = "wrong class"
    return PredictionOutcome(
        item.ground_truth.sample.id, item.label, item.predicted_label, item.score, iou, kind
    )


def _classify_miss(box: np.ndarray, target: np.ndarray) -> ErrorType:
    """The type is "wrong place" unless over 2/3 of the smaller box lies inside the larger."""
    overlap = (np.minimum(box[2:], target[2:]) - np.maximum(box[:2], target[:2])).clip(0).prod()
    area, target_area = (box[2:] - box[:2]).prod(), (target[2:] - target[:2]).prod()
    if overlap <= 2 / 3 * min(area, target_area):
        return "wrong place"
    return "part only" if area < target_area else "too large"


class ClassResult(NamedTuple):
    label: int
    image_count: int
    accuracy: float
    gt_known_loc: float | None
    mean_iou: float | None


def summarize_by_class(outcomes: Sequence[PredictionOutcome]) -> list[ClassResult]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.label].append(outcome)
    results = []
    for label, group in sorted(groups.items()):
        accuracy = fmean(outcome.kind != "wrong class" for outcome in group)
        ious = [outcome.iou for outcome in group if outcome.iou is not None]
        box_metrics = (
            (fmean(iou >= IOU_THRESHOLD for iou in ious), fmean(ious)) if ious else (None, None)
        )
        results.append(ClassResult(label, len(group), accuracy, *box_metrics))
    return results
