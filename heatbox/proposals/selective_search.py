"""Selective search: ranks the regions of several segmentation hierarchies as proposals."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from heatbox.errors import HeatboxError
from heatbox.io.images import ImageSource, Pixels, decode_image
from heatbox.ops.nms import apply_nms
from heatbox.proposals import histograms
from heatbox.proposals.felzenszwalb import Floats, Ints, segment_image, sort_edges
from heatbox.proposals.grouping import compute_segment_features, find_descendants, merge_segments

MAX_COUNT, MAX_SIZE = 20_000, 2048
_SCALES = (50, 100, 200)
# The histogram bins in each similarity measure: color and texture, texture only, and none.
_STRATEGIES = ((0, histograms.BINS), (histograms.TEXTURE_START, histograms.BINS), (0, 0))
_MIN_SIDE_FRACTION = 14 / 500  # of the longer side, up to 14 pixels: a larger `size` is finer
_MAX_ASPECT_RATIO = 8
_DUPLICATE_IOU = 0.88
_JITTER_EXPONENT = 1.5  # of the ranking's random factor; higher values favor small regions


class _Hierarchy(NamedTuple):
    segments: Ints
    boxes: Floats
    parents: Ints


@dataclass(frozen=True)
class Regions:
    """The region proposals of one image, in rank order."""

    size: tuple[int, int]  # width and height of the original, after EXIF orientation
    fractions: Floats  # (N, 4): XYXY boxes, normalized to [0, 1]
    _hierarchies: list[_Hierarchy]
    _sources: NDArray[np.int64]  # (N, 2): hierarchy index and region index

    @property
    def boxes(self) -> NDArray[np.float64]:
        """`(N, 4)` XYXY bounding boxes, in pixels of the original."""
        return self.fractions.astype(np.float64) * (*self.size, *self.size)

    def mask(self, index: int, size: tuple[int, int] | None = None) -> NDArray[np.bool_]:
        """Return the `(H, W)` mask of region `index`, at the original's or another `size`."""
        hierarchy, region = self._sources[index]
        segments, _, parents = self._hierarchies[hierarchy]
        scaled = cv2.resize(segments, size or self.size, interpolation=cv2.INTER_NEAREST_EXACT)
        return cast(NDArray[np.bool_], find_descendants(parents, region)[scaled])


@dataclass(frozen=True)
class SelectiveSearch:
    """A region proposal generator. Call it with a path, a PIL image or an RGB array.

    Args:
        count: The maximum number of proposals per image.
        size: The maximum length of the longer side. A larger image is downscaled first.
        seed: The seed of the randomized ranking.
    """

    count: int = 2000
    size: int = 500
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MAX_COUNT:
            raise HeatboxError(f"proposal count must be in [1, {MAX_COUNT}], got {self.count}")
        if not 32 <= self.size <= MAX_SIZE:
            raise HeatboxError(f"search size must be in [32, {MAX_SIZE}], got {self.size}")
        if self.seed < 0:
            raise HeatboxError(f"selective search seed must be at least 0, got {self.seed}")

    def __call__(self, source: ImageSource) -> Regions:
        image, size = decode_image(source, self.size)
        scale = min(1, self.size / max(image.size))
        width, height = (max(1, round(side * scale)) for side in image.size)
        resized = image.resize((width, height), Image.Resampling.BOX)
        hierarchies = _build_hierarchies(np.asarray(resized))
        boxes = np.concatenate([hierarchy.boxes for hierarchy in hierarchies])
        counts = np.array([len(hierarchy.boxes) for hierarchy in hierarchies])
        hierarchy_ids = np.repeat(np.arange(len(counts)), counts)
        regions = np.concatenate([np.arange(count) for count in counts])
        jitter = np.random.default_rng(self.seed).random(len(boxes)) ** _JITTER_EXPONENT
        order = np.argsort((counts[hierarchy_ids] - regions) * jitter, kind="stable")
        sides = np.sort(boxes[order, 2:] - boxes[order, :2])
        min_side = _MIN_SIDE_FRACTION * min(500, max(width, height))
        is_valid = (sides[:, 0] >= min_side) & (sides[:, 1] <= _MAX_ASPECT_RATIO * sides[:, 0])
        order = order[is_valid | (sides.prod(1) == width * height)]
        order = order[apply_nms(boxes[order], np.zeros_like(order), _DUPLICATE_IOU, self.count)]
        fractions = boxes[order] / np.array([width, height] * 2, np.float32)
        return Regions(size, fractions, hierarchies, np.stack([hierarchy_ids, regions], 1)[order])

    def propose_padded(self, source: ImageSource) -> Floats:
        """Return `(count, 4)` normalized boxes, padded with zeros."""
        fractions = self(source).fractions
        return np.pad(fractions, ((0, self.count - len(fractions)), (0, 0)))


def _build_hierarchies(rgb: Pixels) -> list[_Hierarchy]:
    hierarchies = []
    for image in histograms.convert_color_spaces(rgb):
        blurred = cast(Floats, cv2.GaussianBlur(image.astype(np.float32), (0, 0), 0.8))
        bins, (edges, weights) = histograms.compute_pixel_bins(image, blurred), sort_edges(blurred)
        for scale in _SCALES:
            segments = segment_image(edges, weights, image.shape[0], image.shape[1], scale)
            leaves = compute_segment_features(segments, bins, histograms.BIN_WEIGHTS)
            for bin_range in _STRATEGIES:
                hierarchies.append(_Hierarchy(segments, *merge_segments(leaves, *bin_range)))
    return hierarchies
