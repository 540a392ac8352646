"""Normalizes the position, scale and contrast of a handwritten character."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageStat

from heatbox.io.images import Pixels, Preprocessing

_NOISE_FRACTION = 0.25  # of the maximum contrast; fainter pixels are background
_BACKGROUND_GRID_SIZE = 48  # along each side
_CROP_RADIUS = 2.2  # in standard deviations of the foreground
_ASPECT_EXPONENT = 0.25  # partly widens a narrow character toward a square


@dataclass(frozen=True)
class GlyphPreprocessing(Preprocessing):
    """Crops by the foreground's mean and variance, and returns dark strokes on white."""

    @property
    def min_decode_size(self) -> int:
        return 16 * self.size  # the character may be a small part of the page

    def resize(self, image: Image.Image) -> Pixels:
        gray = image.convert("L")
        ink = np.abs(np.asarray(gray, np.float32) - _estimate_background(gray))
        if ink.max() < 1:
            return np.full((self.size, self.size, 3), 255, np.uint8)
        ink *= (ink >= _NOISE_FRACTION * ink.max()) * (255 / ink.max())
        moments = cv2.moments(ink)
        x, y = (moments[key] / moments["m00"] + 0.5 for key in ("m10", "m01"))
        variances = [moments[key] / moments["m00"] + 1 for key in ("mu20", "mu02")]
        max_variance = max(variances)
        radius_x, radius_y = (
            _CROP_RADIUS
            * math.sqrt(max_variance * (variance / max_variance + 0.1) ** _ASPECT_EXPONENT)
            for variance in variances
        )
        left, top = math.floor(x - radius_x), math.floor(y - radius_y)
        # `crop` pads with background where the box leaves the image; `resize` cannot.
        padded = Image.fromarray(ink).crop(
            (left, top, math.ceil(x + radius_x), math.ceil(y + radius_y))
        )
        crop_box = (
            x - radius_x - left,
            y - radius_y - top,
            x + radius_x - left,
            y + radius_y - top,
        )
        resized = padded.resize((self.size, self.size), Image.Resampling.BILINEAR, crop_box)
        return np.repeat(255 - np.asarray(resized).round().astype(np.uint8)[..., None], 3, axis=2)


def _estimate_background(gray: Image.Image) -> NDArray[np.float32]:
    """Return a constant background level, or a robust polynomial fit under uneven light."""
    statistics = ImageStat.Stat(gray)
    median = statistics.median[0]
    if 2 * statistics.h[median] > statistics.count[0]:
        return np.array(median, np.float32)
    levels = np.asarray(
        gray.resize((_BACKGROUND_GRID_SIZE,) * 2, Image.Resampling.NEAREST), float
    ).ravel()
    y, x = np.indices((_BACKGROUND_GRID_SIZE,) * 2).reshape(2, -1) / _BACKGROUND_GRID_SIZE
    terms, surface = np.polynomial.polynomial.polyvander2d(x, y, [2, 2]), np.array(median, float)
    for _ in range(3):
        residuals = np.abs(levels - surface)
        is_background = residuals <= np.quantile(residuals, 0.7)
        surface = terms @ np.linalg.lstsq(terms[is_background], levels[is_background])[0]
    coarse = Image.fromarray(surface.reshape(_BACKGROUND_GRID_SIZE, -1).astype(np.float32))
    return np.asarray(coarse.resize(gray.size, Image.Resampling.BILINEAR))
