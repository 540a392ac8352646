"""Recall and mean average best overlap (MABO) of a detector's region proposals."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from heatbox.analyses.inputs import RunInputs
from heatbox.analyses.result import AnalysisResult, Chart
from heatbox.errors import HeatboxError
from heatbox.protocol.box_accuracy import IOU_THRESHOLD
from heatbox.protocol.voc_ap import compute_box_iou
from heatbox.records import Instance

_PROPOSAL_COUNTS = (10, 30, 100, 300, 1000, 2000, 5000, 10000)


def compute_best_ious(
    images: Iterable[tuple[ArrayLike, Sequence[Instance]]], counts: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(N,)` object labels, and `(N, len(counts))` best IoUs with the first `count` boxes.

    Difficult objects are excluded.
    """
    labels, best_ious = [], []
    for boxes, instances in images:
        evaluated = [instance for instance in instances if instance.is_evaluated]
        ious = compute_box_iou([instance.box for instance in evaluated], boxes)
        best_ious.append(np.stack([ious[:, :count].max(1, initial=0) for count in counts], 1))
        labels += [instance.label for instance in evaluated]
    if not labels:
        raise HeatboxError("the images have no boxes to measure recall against")
    return np.array(labels), np.concatenate(best_ious)


def compute_recall_and_mabo(labels: np.ndarray, best: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """MABO is the best IoU, averaged within each class and then over the classes."""
    by_class = [best[labels == label].mean(0) for label in np.unique(labels)]
    return (best >= IOU_THRESHOLD).mean(0), np.mean(by_class, 0)


def analyze_proposals(inputs: RunInputs) -> AnalysisResult:
    max_count = inputs.get_detector().search.count
    counts = [*(count for count in _PROPOSAL_COUNTS if count < max_count), max_count]
    images = (
        (boxes.cpu().numpy() * np.tile(ground_truth.size, 2), ground_truth.sample.instances)
        for batch in inputs.iterate_batches(inputs.split)
        for boxes, ground_truth in zip(batch.proposals, batch.ground_truths, strict=True)  # type: ignore[arg-type]
    )
    labels, best = compute_best_ious(images, counts)
    recall, mabo = (part.tolist() for part in compute_recall_and_mabo(labels, best))
    ious = [step / 20 for step in range(10, 20)]
    recall_by_iou = [float((best[:, -1] >= iou).mean()) for iou in ious]
    by_count = {"recall at IoU 0.5": (counts, recall), "MABO": (counts, mabo)}
    by_iou = {f"{max_count} boxes": (ious, recall_by_iou)}
    values = {"boxes": counts, "recall": recall, "mabo": mabo, "ious": ious}
    return AnalysisResult(
        values | {"recall_by_iou": recall_by_iou},
        [["boxes", "recall", "MABO"], *map(list, zip(counts, recall, mabo, strict=True))],
        [
            Chart("line", "By the number of boxes", "boxes", "fraction", by_count),
            Chart("line", "By overlap", "IoU", "recall", by_iou),
        ],
    )
