"""Pixel average precision (PxAP), from score histograms of background and foreground pixels."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from heatbox.maps import THRESHOLDS, Heatmap

_EDGES = np.append(THRESHOLDS, [1.0, 2.0])
_BINS = len(_EDGES) - 1
HISTOGRAMS_SHAPE = (2, _BINS)

Masks = Sequence[NDArray[np.bool_]]


@lru_cache(maxsize=8)  # the center baseline uses one heatmap for every image
def _compute_bin_indices(heatmap: Heatmap) -> NDArray[np.intp]:
    bins = (heatmap.scores * len(THRESHOLDS)).astype(np.intp)
    # The edges are not exact thousandths, so a score near an edge can be off by one bin.
    bins -= heatmap.scores < _EDGES[bins]
    bins += heatmap.scores >= _EDGES[bins + 1]
    return bins


def count_pixels(
    heatmaps: Sequence[Heatmap], foregrounds: Masks, ignored: Masks
) -> NDArray[np.int64]:
    """Return `(2, bins)` background and foreground histograms. Foreground is never ignored."""
    counts = np.zeros(2 * _BINS, np.int64)
    for heatmap, foreground, ignore in zip(heatmaps, foregrounds, ignored, strict=True):
        bins = _compute_bin_indices(heatmap) + _BINS * foreground
        counts += np.bincount(bins[foreground | ~ignore], minlength=2 * _BINS)
    return counts.reshape(HISTOGRAMS_SHAPE)


def compute_pixel_ap(histograms: NDArray[np.int64]) -> float:
    """Return PxAP, or NaN if there is no foreground pixel."""
    background, foreground = histograms[:, ::-1]
    precision = foreground.cumsum() / (foreground + background).cumsum().clip(1)
    return float((precision * foreground).sum() / foreground.sum()) if foreground.any() else np.nan
