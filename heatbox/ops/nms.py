"""Greedy non-maximum suppression (NMS) with early termination."""

import numpy as np
from numba import njit
from numpy.typing import NDArray


@njit(cache=True, nogil=True, fastmath=True)
def apply_nms(
    boxes: NDArray[np.float32], groups: NDArray[np.int64], iou: float, max_count: int
) -> NDArray[np.int64]:
    """Return the indices of up to `max_count` of the `(N, 4)` `boxes`, sorted by descending score.

    A box is suppressed if its IoU with a selected box of the same group exceeds `iou`.
    """
    max_count, zero, threshold = min(max_count, len(boxes)), np.float32(0), np.float32(iou)
    indices, count = np.empty(max_count, np.int64), 0
    selected = np.empty((6, max_count), np.float32)  # x0, y0, x1, y1, area and group
    for index in range(len(boxes)):
        if count == max_count:
            break
        x0, y0, x1, y1 = boxes[index]
        area, group, overlap_count = (x1 - x0) * (y1 - y0), np.float32(groups[index]), 0
        for other in range(count):
            width = max(zero, min(x1, selected[2, other]) - max(x0, selected[0, other]))
            height = max(zero, min(y1, selected[3, other]) - max(y0, selected[1, other]))
            intersection = width * height
            is_overlap = intersection > threshold * (area + selected[4, other] - intersection)
            overlap_count += is_overlap & (group == selected[5, other])
        if not overlap_count:
            selected[:4, count], selected[4, count], selected[5, count] = boxes[index], area, group
            indices[count] = index
            count += 1
    return indices[:count]
