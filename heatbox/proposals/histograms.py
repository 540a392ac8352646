"""Per-pixel bin indices for the color and texture histograms of selective search."""

import cv2
import numpy as np
from numba import njit
from numpy.typing import NDArray

from heatbox.io.images import Pixels
from heatbox.proposals.felzenszwalb import Floats

_COLOR_BINS, _GRADIENT_BINS = 25, 20  # a gradient's sign covers two of the paper's 8 orientations
TEXTURE_START = 3 * _COLOR_BINS
BINS = TEXTURE_START + 12 * _GRADIENT_BINS
BIN_WEIGHTS = np.where(np.arange(BINS) < TEXTURE_START, 1 / 3, 1 / 12).astype(np.float32)
_GRADIENTS = np.arange(-512, 512)
# Most gradients are small, so the bin width grows with the magnitude.
_BIN_POSITIONS = np.sign(_GRADIENTS) * np.sqrt(abs(_GRADIENTS)) * 1.2 + 10
_BIN_BY_GRADIENT = _BIN_POSITIONS.clip(0, 19).astype(np.uint16)


def convert_color_spaces(rgb: Pixels) -> list[Pixels]:
    """Return the image in HSV, Lab and rgI (normalized red and green, and intensity)."""
    total = cv2.transform(rgb.astype(np.float32), np.ones((1, 3)))[..., None] + 1
    rgi = np.concatenate([rgb[..., :2] * (255 / total), total / 3], 2).astype(np.uint8)
    converted = (cv2.cvtColor(rgb, code) for code in (cv2.COLOR_RGB2HSV_FULL, cv2.COLOR_RGB2Lab))
    return [*(np.asarray(image, np.uint8) for image in converted), rgi]


@njit(cache=True, nogil=True)
def compute_pixel_bins(image: Pixels, blurred: Floats) -> NDArray[np.uint16]:
    """Return `(H, W, 15)` bin indices: one for color and four for gradients, per channel."""
    height, width, _ = image.shape
    bins = np.empty((height, width, 15), np.uint16)
    for y in range(height):
        for x in range(width):
            for c in range(3):
                dx = blurred[y, min(x + 1, width - 1), c] - blurred[y, max(x - 1, 0), c]
                dy = blurred[min(y + 1, height - 1), x, c] - blurred[max(y - 1, 0), x, c]
                bins[y, x, 5 * c] = (c * 256 + image[y, x, c]) * _COLOR_BINS >> 8
                gradients = dx + 0.0, dy + 0.0, (dx + dy) * 0.7, (dx - dy) * 0.7
                for axis in range(4):
                    first = TEXTURE_START + (4 * c + axis) * _GRADIENT_BINS
                    offset = _BIN_BY_GRADIENT[int(gradients[axis] + 512.5)]
                    bins[y, x, 5 * c + 1 + axis] = first + offset
    return bins
