"""Selective search, against naive implementations of its steps."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from heatbox.data.synthetic.scenes import draw_scene
from heatbox.proposals import SelectiveSearch
from heatbox.proposals.felzenszwalb import segment_image, sort_edges
from heatbox.proposals.grouping import compute_segment_features, merge_segments
from heatbox.protocol.voc_ap import compute_box_iou


def segment_naively(image, scale):
    """Run Felzenszwalb and Huttenlocher's algorithm naively, on a label image."""
    height, width, _ = image.shape
    labels, internal_differences = np.arange(height * width).reshape(height, width), {}
    ends = [((y, x), (y + d, x + 1 - d)) for y, x, d in np.ndindex(height, width, 2)]
    edges = [
        (int(np.linalg.norm(image[a] - image[b]) * 8) / 8, a, b)
        for a, b in ends
        if b[0] < height and b[1] < width
    ]
    for by_size in (False, True):
        for weight, *pixels in sorted(edges, key=lambda edge: edge[0]):
            a, b = (labels[pixel] for pixel in pixels)
            sizes = {n: (labels == n).sum() for n in (a, b)}
            is_similar = all(
                weight <= internal_differences.get(n, 0) + scale / sizes[n] for n in sizes
            )
            if a != b and (min(sizes.values()) < scale if by_size else is_similar):
                labels[labels == b], internal_differences[a] = a, weight
    return labels


@pytest.mark.parametrize("seed", range(4))
def test_segmentation_and_grouping_match_naive_implementation(seed):
    rng = np.random.default_rng(seed)
    image = (rng.random((13, 17, 3)) * 12).astype(np.float32)
    labels = segment_image(*sort_edges(image), 13, 17, 5)
    expected = segment_naively(image, 5)
    assert len({*zip(labels.flat, expected.flat, strict=True)}) == len(np.unique(expected))
    assert labels.max() + 1 == len(np.unique(expected)) > 8
    bins = rng.integers(0, 7, (13, 17, 1)).astype(np.uint16)
    corners, parents = merge_segments(
        compute_segment_features(labels, bins, np.ones(7, np.float32)), 0, 7
    )
    regions = {n: labels == n for n in range(labels.max() + 1)}

    def box(mask):
        return Image.fromarray(mask).getbbox()

    def compute_similarity(pair):
        a, b = (regions[n] for n in pair)
        color = np.minimum(*(np.bincount(bins[m, 0], minlength=7) / m.sum() for m in (a, b))).sum()
        x0, y0, x1, y1 = box(a | b)
        size = 1 - (a.sum() + b.sum()) / a.size
        return color + size + 1 - ((x1 - x0) * (y1 - y0) - a.sum() - b.sum()) / a.size

    for parent in range(len(regions), len(parents)):
        dilated = {n: ndimage.binary_dilation(mask) for n, mask in regions.items()}
        pairs = [
            (a, b) for a in regions for b in regions if a < b and (dilated[a] & regions[b]).any()
        ]
        merged = tuple(np.flatnonzero(parents[:parent] == parent))
        assert merged in pairs
        assert compute_similarity(merged) == pytest.approx(
            max(map(compute_similarity, pairs)), abs=1e-5
        )
        regions[parent] = regions.pop(merged[0]) | regions.pop(merged[1])
        assert tuple(corners[parent]) == box(regions[parent])


def test_selective_search_is_deterministic_and_recalls_objects():
    first, last, best = [], [], []
    for seed in range(6):
        image, mask = draw_scene(np.random.default_rng(seed), [seed])
        regions = SelectiveSearch(count=300)(image)
        best.append(compute_box_iou([Image.fromarray(mask).getbbox()], regions.boxes).max())
        areas = np.prod(regions.boxes[:, 2:] - regions.boxes[:, :2], 1)
        first.append(areas[:10].mean())
        last.append(areas[-100:].mean())
    assert np.mean(best) > 0.75
    assert np.array_equal(regions.boxes, SelectiveSearch(count=300)(image).boxes)
    assert not np.array_equal(regions.boxes, SelectiveSearch(count=300, seed=1)(image).boxes)
    assert np.mean(first) > 1.5 * np.mean(last)
    for index in (0, 7, 50):
        assert Image.fromarray(regions.mask(index)).getbbox() == pytest.approx(regions.boxes[index])


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (700, 2), (40, 40)])
def test_selective_search_proposes_whole_blank_image(shape):
    regions = SelectiveSearch()(np.zeros((*shape, 3), np.uint8))
    assert [0, 0, 1, 1] in regions.fractions.tolist()
