"""Correct localizations per threshold, for MaxBoxAcc, MaxBoxAccV2, GT-known and Top-k Loc."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heatbox.maps import GRID_SIZE, THRESHOLDS, TIGHT_LOOSE_CANDIDATES, Heatmap, Scale, ShapeMap
from heatbox.protocol.contours import (
    THRESHOLD_COUNT,
    Ints,
    compute_iou_per_threshold,
    find_contour_boxes,
)

IOU_THRESHOLD = 0.5
V2_IOUS = (0.3, 0.5, 0.7)
LOCALIZATION = ("gt_known_loc", "top1_loc", "top5_loc", "top5_loc_heuristic")
CURVES = ("v1", *(f"v2_iou{round(iou * 100)}" for iou in V2_IOUS), *LOCALIZATION)
HITS_SHAPE = (len(CURVES), len(THRESHOLDS))


@lru_cache(maxsize=8)  # the center baseline uses one heatmap for every image
def _get_contour_boxes(heatmap: Heatmap) -> Ints:
    if isinstance(heatmap, ShapeMap):  # one box at every threshold, truncated like ground truth
        box = np.minimum(heatmap.shape.box((GRID_SIZE, GRID_SIZE)), GRID_SIZE - 1)
        rows = np.tile([*box, 1], (THRESHOLD_COUNT, 1))
        return np.column_stack([np.arange(THRESHOLD_COUNT), rows]).astype(np.int32)
    return find_contour_boxes(heatmap.levels)


def count_hits(
    heatmaps: Sequence[Heatmap],
    boxes: Sequence[ArrayLike],
    ranks: Sequence[int] | None = None,
    relative_to: Scale = "range",
) -> NDArray[np.int64]:
    """Return the number of correct localizations, with shape `(len(CURVES), len(THRESHOLDS))`.

    Args:
        heatmaps: Heatmaps of ground truth classes.
        boxes: The `(N, 4)` ground truth boxes of each heatmap, in evaluation grid coordinates.
        ranks: The zero-based rank of each class among the classifier's scores. Defaults to 0.
        relative_to: The reference of the `LOCALIZATION` thresholds. MaxBoxAcc always uses "range".
    """
    hits = np.zeros(HITS_SHAPE, np.int64)
    ranks = ranks or [0] * len(boxes)
    for heatmap, true_boxes, rank in zip(heatmaps, boxes, ranks, strict=True):
        truncated = np.asarray(true_boxes).reshape(-1, 4).astype(np.int64)
        largest_iou, best_iou = compute_iou_per_threshold(_get_contour_boxes(heatmap), truncated)
        is_hit, levels = largest_iou >= IOU_THRESHOLD, heatmap.compute_cutoff_levels("range")
        gt_known = is_hit[
            levels if relative_to == "range" else heatmap.compute_cutoff_levels(relative_to)
        ]
        heuristic = np.zeros_like(gt_known)
        for box_rank, tightness in TIGHT_LOOSE_CANDIDATES:
            if box_rank == rank:
                heuristic |= is_hit[heatmap.compute_cutoff_levels(relative_to, tightness)]
        v2 = [(best_iou >= iou)[levels] for iou in V2_IOUS]
        top1, top5 = gt_known & (rank < 1), gt_known & (rank < 5)
        hits += np.array([is_hit[levels], *v2, gt_known, top1, top5, heuristic])
    return hits


def compute_max_box_accuracies(hits: NDArray[np.int64], count: int) -> dict[str, float]:
    if not count:
        return {}
    v1, *v2 = hits[: 1 + len(V2_IOUS)].max(1) / count
    return {"max_box_acc": float(v1), "max_box_acc_v2": float(np.mean(v2))}


def select_threshold(curve: ArrayLike) -> float:
    """Return the argmax of the smoothed accuracy `curve`, which is noisy on few images."""
    weights = np.exp(-0.5 * ((THRESHOLDS[:, None] - THRESHOLDS) / 0.02) ** 2)
    smoothed = (weights * np.asarray(curve)).sum(1) / weights.sum(1)
    return round(float(THRESHOLDS[smoothed.argmax()]), 3)
