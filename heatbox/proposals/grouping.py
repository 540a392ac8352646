"""Hierarchical grouping: greedily merges the most similar adjacent regions until one remains."""

import heapq
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from heatbox.proposals.felzenszwalb import Floats, Ints, find_root


class SegmentFeatures(NamedTuple):
    """Features per segment. The arrays have additional rows for the merged regions."""

    sizes: Floats
    boxes: Floats
    histograms: Floats  # color bins, then texture bins; each part sums to 1
    pairs: Ints  # (N, 2): adjacent segments


@njit(cache=True, nogil=True)
def compute_segment_features(
    labels: Ints, pixel_bins: NDArray[np.uint16], bin_weights: Floats
) -> SegmentFeatures:
    """Compute features from `(H, W)` `labels` and each pixel's `(H, W, K)` histogram bins."""
    height, width = labels.shape
    count = labels.max() + 1
    sizes = np.zeros(2 * count - 1, np.float32)
    boxes = np.zeros((2 * count - 1, 4), np.float32)
    boxes[:, 0], boxes[:, 1] = width, height
    histograms = np.zeros((2 * count - 1, len(bin_weights)), np.float32)
    pair_keys = [0][:0]  # Numba infers a list's type from an element
    for y in range(height):
        for x in range(width):
            label = labels[y, x]
            sizes[label] += 1
            boxes[label, 0], boxes[label, 1] = min(boxes[label, 0], x), min(boxes[label, 1], y)
            boxes[label, 2], boxes[label, 3] = max(boxes[label, 2], x + 1), y + 1
            for part in range(pixel_bins.shape[2]):
                histograms[label, pixel_bins[y, x, part]] += 1
            for neighbor in (labels[y, max(x - 1, 0)], labels[max(y - 1, 0), x]):
                key = min(label, neighbor) * count + max(label, neighbor)
                if neighbor != label and (not pair_keys or pair_keys[-1] != key):
                    pair_keys.append(key)
    for leaf in range(count):
        histograms[leaf] *= bin_weights / sizes[leaf]
    keys = np.array(list(set(pair_keys)), np.int64)
    pairs = np.stack((keys // count, keys % count), 1).astype(np.int32)
    return SegmentFeatures(sizes, boxes, histograms, pairs)


@njit(cache=True, nogil=True)
def merge_segments(leaves: SegmentFeatures, first_bin: int, last_bin: int) -> tuple[Floats, Ints]:
    """Return each region's bounding box and parent index. Leaves come first, and the root last.

    Similarity is the sum of size, fill and the histogram intersection over `first_bin:last_bin`.
    """
    sizes, boxes, histograms = leaves.sizes.copy(), leaves.boxes.copy(), leaves.histograms
    count, area, bins = (len(sizes) + 1) // 2, sizes.sum(), slice(first_bin, last_bin)
    parents = np.arange(len(sizes), dtype=np.int32)
    roots, visited_by = parents.copy(), np.full(len(sizes), -1, np.int32)
    neighbors = [[0][:0] for _ in range(len(sizes))]
    queue = [(0.0, np.int64(0), np.int64(0))][:0]
    for a, b in leaves.pairs:
        neighbors[a].append(b)
        neighbors[b].append(a)
        score = _compute_similarity(sizes, boxes, histograms, bins, area, a, b)
        queue.append((-score, np.int64(a), np.int64(b)))
    heapq.heapify(queue)
    for merged in range(count, len(sizes)):
        _, a, b = heapq.heappop(queue)
        while parents[a] != a or parents[b] != b:
            _, a, b = heapq.heappop(queue)
        parents[a] = parents[b] = roots[a] = roots[b] = visited_by[merged] = merged
        sizes[merged] = sizes[a] + sizes[b]
        for side in range(2):
            boxes[merged, side] = min(boxes[a, side], boxes[b, side])
            boxes[merged, side + 2] = max(boxes[a, side + 2], boxes[b, side + 2])
        fraction = sizes[a] / sizes[merged]
        histogram_a, histogram_b, histogram = histograms[a], histograms[b], histograms[merged]
        for index in range(len(histogram)):
            difference = histogram_a[index] - histogram_b[index]
            histogram[index] = histogram_b[index] + fraction * difference
        for neighbor in neighbors[a] + neighbors[b]:
            other = find_root(roots, neighbor)
            if visited_by[other] != merged:
                visited_by[other] = merged
                neighbors[merged].append(other)
                score = _compute_similarity(sizes, boxes, histograms, bins, area, merged, other)
                heapq.heappush(queue, (-score, np.int64(merged), np.int64(other)))
    return boxes, parents


@njit(cache=True, nogil=True, fastmath=True)
def _compute_similarity(
    sizes: Floats, boxes: Floats, histograms: Floats, bins: slice, area: np.float32, a: int, b: int
) -> float:
    """Up to a constant, size plus fill is minus the relative area of the enclosing box."""
    bins_a, bins_b, intersection = histograms[a, bins], histograms[b, bins], np.float32(0)
    for index in range(len(bins_a)):
        intersection += min(bins_a[index], bins_b[index])
    width = max(boxes[a, 2], boxes[b, 2]) - min(boxes[a, 0], boxes[b, 0])
    height = max(boxes[a, 3], boxes[b, 3]) - min(boxes[a, 1], boxes[b, 1])
    return np.float64(intersection - width * height / area)


@njit(cache=True, nogil=True)
def find_descendants(parents: Ints, region: int) -> NDArray[np.bool_]:
    """Return a mask over all regions that is true for `region` and its descendants."""
    inside = np.zeros(len(parents), np.bool_)
    inside[region] = True
    for node in range(region - 1, -1, -1):
        inside[node] = inside[parents[node]]
    return inside
