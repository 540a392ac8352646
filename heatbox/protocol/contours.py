"""The bounding boxes of OpenCV's contours at every threshold of an 8-bit heatmap, in one pass.

Each row is split at its local minima into unimodal spans. At any threshold, a span's foreground is
one run, so union-find can work on spans (hundreds) instead of pixels (50,176). Lowering the
threshold from 254 to 0 processes two kinds of event in order of level: a peak pixel appears and
extends its component's box, or two spans become adjacent and their components merge.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

Levels = NDArray[np.uint8]
Ints = NDArray[np.int32]

THRESHOLD_COUNT = 255
_PEAK = -1  # replaces the second span in a peak event
_STEP_X = (1, 1, 0, -1, -1, -1, 0, 1)  # clockwise from east
_STEP_Y = (0, 1, 1, 1, 0, -1, -1, -1)


@njit(cache=True, nogil=True)
def _split_rows(levels: Levels) -> tuple[Ints, Ints]:
    """Return each span's (y, first x, last x, peak x) in raster order, and row start indices."""
    height, width = levels.shape
    spans = np.empty((height * (width // 2 + 1), 4), np.int32)
    row_start = np.empty(height + 1, np.int32)
    count = 0
    for y in range(height):
        row = levels[y]
        row_start[y] = count
        x = 0
        while x < width:
            spans[count, 0], spans[count, 1] = y, x
            while x + 1 < width and row[x + 1] >= row[x]:
                x += 1
            spans[count, 3] = x
            while x + 1 < width and row[x + 1] <= row[x]:
                x += 1
            spans[count, 2] = x
            count += 1
            x += 1
    row_start[height] = count
    return spans[:count], row_start


@njit(cache=True, nogil=True, inline="always")
def _add_event(events: Ints, count: int, level: int, span: int, other: int, x: int) -> int:
    events[count, 0], events[count, 1], events[count, 2], events[count, 3] = level, span, other, x
    return count + 1


@njit(cache=True, nogil=True, inline="always")
def _compute_merge_level(upper: Levels, lower: Levels) -> int:
    level = np.uint8(0)
    for x in range(len(upper)):
        level = max(level, min(upper[x], lower[x]))
    return int(level)


@njit(cache=True, nogil=True)
def _find_events(levels: Levels, spans: Ints, row_start: Ints, diagonal: bool) -> Ints:
    """Return (level, span, other span or `_PEAK`, x) for every peak and every adjacency."""
    height, width = levels.shape
    events = np.empty((levels.size + 8 * len(spans), 4), np.int32)
    count = 0
    rising = np.ones(width, np.bool_)
    is_peak = np.empty(width, np.bool_)
    radius = 1 if diagonal else 0
    for y in range(height):
        row, below = levels[y], levels[min(y + 1, height - 1)]
        # Row peaks determine a component's top and bottom, and column peaks its left and right.
        for x in range(width):
            is_peak[x] = rising[x] & ((below[x] < row[x]) | (y == height - 1))
            rising[x] = (below[x] > row[x]) | (rising[x] & (below[x] == row[x]))
        other = row_start[y + 1]
        for span in range(row_start[y], row_start[y + 1]):
            first, last, peak = spans[span, 1], spans[span, 2], spans[span, 3]
            is_peak[peak] = True
            for x in range(np.uint32(first), np.uint32(last + 1)):
                if is_peak[x]:
                    count = _add_event(events, count, row[x], span, _PEAK, x)
            if first > 0:
                valley = min(row[first - 1], row[first])
                count = _add_event(events, count, valley, span, span - 1, 0)
            if y == height - 1:
                continue
            while spans[other, 2] < first - radius:
                other += 1
            for lower_span in range(other, row_start[y + 2]):
                if spans[lower_span, 1] > last + radius:
                    break
                level = 0
                for shift in range(-radius, radius + 1):
                    start = max(first, spans[lower_span, 1] - shift)
                    stop = min(last, spans[lower_span, 2] - shift) + 1
                    if start < stop:
                        adjacent = below[start + shift : stop + shift]
                        level = max(level, _compute_merge_level(row[start:stop], adjacent))
                count = _add_event(events, count, level, span, lower_span, 0)
    return events[:count]


@njit(cache=True, nogil=True)
def _link_by_level(events: Ints) -> tuple[Ints, Ints]:
    """Build one linked list of events per level, with peaks first so that merged spans exist."""
    head = np.full(THRESHOLD_COUNT + 1, -1, np.int32)
    next_event = np.empty(len(events), np.int32)
    for peaks in (False, True):
        for index in range(len(events)):
            if (events[index, 2] == _PEAK) == peaks:
                next_event[index] = head[events[index, 0]]
                head[events[index, 0]] = index
    return head, next_event


@njit(cache=True, nogil=True, inline="always")
def _find_root(parent: Ints, span: int) -> int:
    while parent[span] != span:
        parent[span] = parent[parent[span]]
        span = parent[span]
    return span


@njit(cache=True, nogil=True, inline="always")
def _extend_bounds(bounds: Ints, span: int, x0: int, y0: int, x1: int, y1: int) -> None:
    bounds[span, 0], bounds[span, 1] = min(bounds[span, 0], x0), min(bounds[span, 1], y0)
    bounds[span, 2], bounds[span, 3] = max(bounds[span, 2], x1), max(bounds[span, 3], y1)


@njit(cache=True, nogil=True)
def _trace_area(levels: Levels, threshold: int, y: int, x: int) -> int:
    """Return twice `cv2.contourArea` of the component whose first run contains (x, y)."""
    height, width = levels.shape
    while x > 0 and levels[y, x - 1] > threshold:
        x -= 1
    start_x, start_y, first_direction, direction, area = x, y, -1, 1, 0
    while True:
        for turn in range(6, 14):
            step = (direction + turn) & 7
            next_x, next_y = x + _STEP_X[step], y + _STEP_Y[step]
            if 0 <= next_x < width and 0 <= next_y < height and levels[next_y, next_x] > threshold:
                break
        else:
            return 0
        if x == start_x and y == start_y and step == first_direction:
            return area
        if first_direction < 0:
            first_direction = step
        area += x * next_y - next_x * y
        x, y, direction = next_x, next_y, step


@njit(cache=True, nogil=True)
def _find_largest(
    levels: Levels, threshold: int, roots: Ints, spans: Ints, bounds: Ints, area: Ints
) -> int:
    """Return the root with the largest contour area, tracing only those whose bound allows it.

    `area` has the last traced values. Components only grow, so these are lower bounds.
    """
    best = roots[0]
    for root in roots:
        if area[root] > area[best]:
            best = root
    traced = False
    for root in roots:
        max_area = 2 * (bounds[root, 2] - bounds[root, 0]) * (bounds[root, 3] - bounds[root, 1])
        if root == best or max_area < area[best]:
            continue
        if not traced:
            area[best] = _trace_area(levels, threshold, spans[best, 0], spans[best, 3])
            traced = True
            if max_area < area[best]:
                continue
        area[root] = _trace_area(levels, threshold, spans[root, 0], spans[root, 3])
        # OpenCV lists contours in reverse order, and the reference takes the first of a tie.
        if area[root] > area[best] or (area[root] == area[best] and root > best):
            best = root
    return int(best)


@njit(cache=True, nogil=True)
def _find_components(levels: Levels, diagonal: bool) -> Ints:
    """Return inclusive (threshold, x0, y0, x1, y1, is_largest) for each foreground component."""
    spans, row_start = _split_rows(levels)
    events = _find_events(levels, spans, row_start, diagonal)
    head, next_event = _link_by_level(events)
    parent = np.full(len(spans), -1, np.int32)
    bounds = np.empty((len(spans), 4), np.int32)
    area = np.zeros(len(spans), np.int32)
    roots = np.empty(len(spans), np.int32)
    boxes = np.empty((4 * THRESHOLD_COUNT, 6), np.int32)
    root_count = count = 0
    for threshold in range(THRESHOLD_COUNT - 1, -1, -1):
        index = head[threshold + 1]
        while index >= 0:
            span, other, x = events[index, 1], events[index, 2], events[index, 3]
            index = next_event[index]
            y = spans[span, 0]
            if parent[span] < 0:
                parent[span] = roots[root_count] = span
                bounds[span, 0], bounds[span, 1], bounds[span, 2], bounds[span, 3] = x, y, x, y
                root_count += 1
            elif other == _PEAK:
                _extend_bounds(bounds, _find_root(parent, span), x, y, x, y)
            else:
                # The root is the first span in raster order, where contour tracing starts.
                root_a, root_b = _find_root(parent, span), _find_root(parent, other)
                keep, drop = min(root_a, root_b), max(root_a, root_b)
                parent[drop], area[keep] = keep, max(area[keep], area[drop])
                x0, y0, x1, y1 = bounds[drop, 0], bounds[drop, 1], bounds[drop, 2], bounds[drop, 3]
                _extend_bounds(bounds, keep, x0, y0, x1, y1)
        old_root_count, root_count = root_count, 0
        for root in roots[:old_root_count]:
            if parent[root] == root:
                roots[root_count] = root
                root_count += 1
        if root_count == 0:
            continue
        active = roots[:root_count]
        best = _find_largest(levels, threshold, active, spans, bounds, area) if diagonal else -1
        while count + root_count > len(boxes):
            boxes = np.concatenate((boxes, boxes))
        for root in active:
            boxes[count, 0], boxes[count, 5] = threshold, root == best
            for side in range(4):
                boxes[count, 1 + side] = bounds[root, side]
            count += 1
    return boxes[:count]


def find_contour_boxes(levels: Levels) -> Ints:
    """Return (threshold, x0, y0, x1, y1, is_largest) for each contour of `levels > threshold`.

    Thresholds are 0 to 254. As in the protocol, (x1, y1) is exclusive but clipped to the last
    pixel, the contours of holes count, and a threshold without foreground has the box (0, 0, 0, 0).
    """
    last = np.array(levels.shape[::-1], np.int32) - 1
    outer = _find_components(np.ascontiguousarray(levels), True)
    # A hole is a 4-connected background component that does not touch the border.
    holes = _find_components(np.ascontiguousarray(THRESHOLD_COUNT - levels), False)
    holes = holes[(holes[:, 1:3] > 0).all(1) & (holes[:, 3:5] < last).all(1)]
    holes[:, 0] = THRESHOLD_COUNT - 1 - holes[:, 0]
    holes[:, 1:5] += (-1, -1, 1, 1)
    empty_thresholds = np.arange(outer[0, 0] + 1 if len(outer) else 0, THRESHOLD_COUNT)
    empty = np.full((len(empty_thresholds), 6), (0, 0, 0, -1, -1, 1), np.int32)
    empty[:, 0] = empty_thresholds
    boxes = np.concatenate((outer, holes, empty))
    np.minimum(boxes[:, 3:5] + 1, last, out=boxes[:, 3:5])
    return boxes


@njit(cache=True, nogil=True)
def compute_iou_per_threshold(boxes: Ints, true_boxes: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the `(2, 255)` best IoU with `true_boxes`: of the largest contour, and of any.

    As in the protocol, both corners of every box are inclusive.
    """
    best = np.zeros((2, THRESHOLD_COUNT))
    for row in range(len(boxes)):
        threshold, x0, y0, x1, y1, is_largest = boxes[row]
        for index in range(len(true_boxes)):
            u0, v0, u1, v1 = true_boxes[index]
            overlap = max(0, min(x1, u1) - max(x0, u0) + 1) * max(0, min(y1, v1) - max(y0, v0) + 1)
            if overlap:
                union = (x1 - x0 + 1) * (y1 - y0 + 1) + (u1 - u0 + 1) * (v1 - v0 + 1) - overlap
                best[1, threshold] = max(best[1, threshold], overlap / union)
                if is_largest:
                    best[0, threshold] = max(best[0, threshold], overlap / union)
    return best
