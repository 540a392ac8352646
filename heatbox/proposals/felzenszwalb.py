"""The graph segmentation of Felzenszwalb and Huttenlocher (2004), over 4-connected pixels."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

_WEIGHT_STEPS = 8  # per intensity level: edge weights are quantized for a counting sort


@njit(cache=True, nogil=True, fastmath=True)
def sort_edges(image: Floats) -> tuple[Ints, Floats]:
    """Return the edges of an `(H, W, C)` image and their weights, in ascending order of weight.

    Edge 2p joins pixel p to the one on its right, and edge 2p + 1 to the one below.
    """
    height, width, channels = image.shape
    levels = np.full(2 * height * width, -1, np.int32)
    for y in range(height):
        for x in range(width):
            for down in range(2):
                if y + down < height and x + 1 - down < width:
                    squared_norm = np.float32(0)
                    for c in range(channels):
                        squared_norm += (image[y, x, c] - image[y + down, x + 1 - down, c]) ** 2
                    levels[2 * (y * width + x) + down] = int(np.sqrt(squared_norm) * _WEIGHT_STEPS)
    starts = np.zeros(levels.max() + 2, np.int32)
    for level in levels:
        starts[level + 1] += level >= 0
    starts = np.cumsum(starts).astype(np.int32)
    edges, weights = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
    for edge, level in enumerate(levels):
        if level >= 0:
            edges[starts[level]], weights[starts[level]] = edge, level / _WEIGHT_STEPS
            starts[level] += 1
    return edges, weights


@njit(cache=True, nogil=True, inline="always")
def find_root(parents: Ints, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@njit(cache=True, nogil=True)
def segment_image(edges: Ints, weights: Floats, height: int, width: int, scale: int) -> Ints:
    """Return `(height, width)` labels from 0. `scale` is the paper's k and the minimum area."""
    parents = np.arange(height * width, dtype=np.int32)
    sizes = np.ones(height * width, np.int32)
    thresholds = np.full(height * width, scale, np.float32)
    rejected, rejected_count = np.empty_like(edges), 0
    for index, edge in enumerate(edges):
        a, b = _find_edge_roots(parents, edge, width)
        if a != b and weights[index] <= min(thresholds[a], thresholds[b]):
            merged = _union(parents, sizes, a, b)
            thresholds[merged] = weights[index] + scale / sizes[merged]
        elif a != b:
            rejected[rejected_count] = edge
            rejected_count += 1
    for edge in rejected[:rejected_count]:
        a, b = _find_edge_roots(parents, edge, width)
        if a != b and min(sizes[a], sizes[b]) < scale:
            _union(parents, sizes, a, b)
    labels, count = np.full(height * width, -1, np.int32), 0
    for pixel in range(height * width):
        root = find_root(parents, pixel)
        if labels[root] < 0:
            labels[root] = count
            count += 1
        labels[pixel] = labels[root]
    return labels.reshape(height, width)


@njit(cache=True, nogil=True, inline="always")
def _find_edge_roots(parents: Ints, edge: int, width: int) -> tuple[int, int]:
    pixel = edge >> 1
    return find_root(parents, pixel), find_root(parents, pixel + (width if edge & 1 else 1))


@njit(cache=True, nogil=True, inline="always")
def _union(parents: Ints, sizes: Ints, a: int, b: int) -> int:
    large, small = (a, b) if sizes[a] >= sizes[b] else (b, a)
    parents[small] = large
    sizes[large] += sizes[small]
    return large
