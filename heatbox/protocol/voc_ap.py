"""PASCAL VOC average precision (AP), as the development kit defines it.

The kit's one-based inclusive coordinates have the same IoU as the pixel edge coordinates used here.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heatbox.protocol.box_accuracy import IOU_THRESHOLD
from heatbox.records import Detections, Instance

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1


def compute_box_iou(boxes: ArrayLike, others: ArrayLike) -> NDArray[np.float64]:
    """Return the `(N, M)` IoU of `(N, 4)` and `(M, 4)` XYXY boxes. It is 0 for an empty box."""
    first = np.array(boxes, np.float64).reshape(-1, 1, 4)
    second = np.array(others, np.float64).reshape(1, -1, 4)
    top_left = np.maximum(first[..., :2], second[..., :2])
    sides = np.minimum(first[..., 2:], second[..., 2:]) - top_left
    intersection = sides.clip(0).prod(2)
    union = sum((part[..., 2:] - part[..., :2]).prod(2) for part in (first, second)) - intersection
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=intersection > 0)


def match_detections(detections: Detections, instances: Sequence[Instance]) -> NDArray[np.int8]:
    """Return each detection's outcome. It can match only the instance with the highest IoU."""
    outcomes = np.full(len(detections.scores), FALSE_POSITIVE, np.int8)
    if not instances:
        return outcomes
    ious = compute_box_iou(detections.boxes, [instance.box for instance in instances])
    ious[detections.labels[:, None] != [instance.label for instance in instances]] = -1
    order, matched = np.argsort(-detections.scores, kind="stable"), set()
    for index in order[ious.max(1)[order] >= IOU_THRESHOLD]:
        best_match = int(ious[index].argmax())
        if not instances[best_match].is_evaluated:
            outcomes[index] = IGNORED
        elif best_match not in matched:
            outcomes[index] = TRUE_POSITIVE
            matched.add(best_match)
    return outcomes


class PrecisionRecallCurve(NamedTuple):
    """Precision and recall after each detection, in descending order of score."""

    scores: NDArray[Any]
    hits: NDArray[np.int64]  # the cumulative number of true positives
    objects: int  # the number of ground truth instances

    @classmethod
    def from_outcomes(cls, scores: NDArray[Any], outcomes: NDArray[np.int8], objects: int) -> Self:
        """Build a curve from the outcomes of `match_detections`. Ties keep their order."""
        order = np.argsort(-scores, kind="stable")
        order = order[outcomes[order] != IGNORED]
        return cls(scores[order], np.cumsum(outcomes[order], dtype=np.int64), objects)

    def _compute_envelope(self) -> NDArray[np.float64]:
        """Return the maximum precision from each detection onward, followed by 0."""
        precision = np.append(self.hits / np.arange(1, len(self.hits) + 1), 0)
        return np.maximum.accumulate(precision[::-1])[::-1]

    def compute_precisions(self, steps: int) -> NDArray[np.float64]:
        """Return the interpolated precision at recall 0, 1 / steps, ..., 1, using integers."""
        indices = np.searchsorted(self.hits * steps, np.arange(steps + 1) * self.objects)
        return self._compute_envelope()[indices]

    def compute_11_point_ap(self) -> float:
        """Return the VOC 2007 AP."""
        return float(self.compute_precisions(10).mean())

    def compute_area_ap(self) -> float:
        """Return the VOC 2010 AP, which is the area under the interpolated curve."""
        return float(self._compute_envelope()[:-1] @ np.diff(self.hits, prepend=0) / self.objects)

    def select_threshold(self) -> float | None:
        """Return the score threshold that maximizes F1, or `None` without a true positive."""
        if not self.hits.any():
            return None
        last = int((self.hits / (np.arange(1, len(self.hits) + 1) + self.objects)).argmax())
        return float(self.scores[last : last + 2].sum() / 2)


class PrecisionRecallCurves(NamedTuple):
    """The curves of a split. `by_class` omits classes that have no evaluated instance."""

    by_class: dict[int, PrecisionRecallCurve]
    pooled: PrecisionRecallCurve

    @classmethod
    def from_detections(
        cls, images: Iterable[tuple[Detections, Sequence[Instance]]]
    ) -> PrecisionRecallCurves:
        rows, true_labels = [(np.empty(0), np.empty(0, int), np.empty(0, np.int8))], []
        for detections, instances in images:
            outcomes = match_detections(detections, instances)
            rows.append((detections.scores, detections.labels, outcomes))
            true_labels += [instance.label for instance in instances if instance.is_evaluated]
        scores, labels, outcomes = map(np.concatenate, zip(*rows, strict=True))
        by_class = {}
        for label, count in zip(*np.unique(true_labels, return_counts=True), strict=True):
            class_rows = scores[labels == label], outcomes[labels == label]
            by_class[int(label)] = PrecisionRecallCurve.from_outcomes(*class_rows, int(count))
        return cls(by_class, PrecisionRecallCurve.from_outcomes(scores, outcomes, len(true_labels)))

    def compute_mean_aps(self) -> dict[str, float]:
        """Return the mAP by both definitions, or nothing if no class has a curve."""
        if not (curves := self.by_class.values()):
            return {}
        return {
            "map": float(np.mean([curve.compute_11_point_ap() for curve in curves])),
            "map_area": float(np.mean([curve.compute_area_ap() for curve in curves])),
        }
