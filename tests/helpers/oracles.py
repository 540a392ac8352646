"""Naive reference implementations, chiefly of Choe et al.'s protocol, without heatbox's code."""

import cv2
import numpy as np
import torch


def find_contour_boxes(levels, cutoff):
    """Return the largest contour's box, and all contours' boxes."""
    binary = (levels > cutoff).astype(np.uint8)
    contours, _ = cv2.findContours(binary, cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return (0, 0, 0, 0), [(0, 0, 0, 0)]

    def get_box(contour):
        x, y, w, h = cv2.boundingRect(contour)
        return x, y, min(x + w, levels.shape[1] - 1), min(y + h, levels.shape[0] - 1)

    return get_box(max(contours, key=cv2.contourArea)), [get_box(contour) for contour in contours]


def compute_iou(first, second):
    """Return the IoU by counting pixels, with inclusive corners."""
    columns = [set(range(int(box[0]), int(box[2]) + 1)) for box in (first, second)]
    rows = [set(range(int(box[1]), int(box[3]) + 1)) for box in (first, second)]
    intersection = len(columns[0] & columns[1]) * len(rows[0] & rows[1])
    return intersection / (
        sum(len(c) * len(r) for c, r in zip(columns, rows, strict=True)) - intersection
    )


def compute_best_ious(scores, ground_truth):
    """Return (1000, 2): per threshold, the best IoU of the largest contour and of any contour."""
    levels = (scores * 255).astype(np.uint8)
    cutoffs = [int(threshold * levels.max()) for threshold in np.arange(0, 1, 0.001)]
    ious_by_cutoff = {}
    for cutoff in set(cutoffs):
        largest, all_boxes = find_contour_boxes(levels, cutoff)
        ious_by_cutoff[cutoff] = [
            max(compute_iou(b, t) for b in boxes for t in ground_truth)
            for boxes in ([largest], all_boxes)
        ]
    return np.array([ious_by_cutoff[cutoff] for cutoff in cutoffs])


def compute_max_box_accuracies(maps, ground_truths):
    ious = np.array(
        [
            compute_best_ious(scores, ground_truth)
            for scores, ground_truth in zip(maps, ground_truths, strict=True)
        ]
    )
    v2 = np.mean([(ious[..., 1] >= level).mean(0).max() for level in (0.3, 0.5, 0.7)])
    return (ious[..., 0] >= 0.5).mean(0).max(), v2


def compute_average_precision(scores, positive, edges):
    total, previous_recall = 0.0, 0.0
    for edge in sorted(edges, reverse=True):
        if (selected := scores >= edge).any():
            recall = positive[selected].sum() / positive.sum()
            total, previous_recall = (
                total + positive[selected].mean() * (recall - previous_recall),
                recall,
            )
    return total


def compute_concatenated_relation(module, classes, queries):
    """Apply the relation module to every concatenated pair, as the paper defines it."""
    pairs = torch.stack([torch.cat([c, q]) for q in queries for c in classes])
    for layer, norm in ((module.first, module.first_norm), (module.second, module.second_norm)):
        pairs = norm(layer(pairs)).relu()
        pairs = torch.nn.functional.max_pool2d(pairs, 2) if pairs.shape[-1] > 1 else pairs
    return module.gain * module.head(pairs.flatten(1)).view(len(queries), len(classes))
