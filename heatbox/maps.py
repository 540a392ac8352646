"""Converts raw class maps to heatmaps, masks and bounding boxes on the protocol's grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from heatbox.errors import HeatboxError
from heatbox.shapes import Shape

GRID_SIZE = 224
THRESHOLDS = np.arange(0, 1, 0.001)
_MIN_AREA_FRACTION = 0.1  # of the largest instance's area
_MIN_INSTANCE_PEAK = 0.7  # of the map's range

Scale = Literal["range", "peak"]


@dataclass(frozen=True)
class BoxRule:
    """Selects the largest component above `threshold` x a map's range or peak."""

    threshold: float
    relative_to: Scale = "range"

    def __post_init__(self) -> None:
        if not 0 <= self.threshold < 1:
            raise HeatboxError(f"threshold must be at least 0 and below 1, got {self.threshold}")

    @staticmethod
    def parse(setting: str | float) -> BoxRule:
        """Parse "paper", or a fraction of the range. Raises `HeatboxError` otherwise."""
        try:
            return PAPER_RULE if setting == "paper" else BoxRule(float(setting))
        except ValueError:
            raise HeatboxError(f"threshold must be 'paper' or a number, got {setting!r}") from None

    @property
    def step(self) -> int:
        """The index of the nearest of `THRESHOLDS`."""
        return min(round(self.threshold * len(THRESHOLDS)), len(THRESHOLDS) - 1)


PAPER_RULE = BoxRule(0.2, "peak")

# The CAM paper's five candidate boxes, as (rank of the class, tightness of the box).
Tightness = Literal["plain", "tight", "loose"]
TIGHT_LOOSE_CANDIDATES: tuple[tuple[int, Tightness], ...] = (
    (0, "tight"),
    (0, "loose"),
    (1, "tight"),
    (1, "loose"),
    (2, "loose"),
)
# The paper's 0.2 becomes 0.4 and 0.1, about what its authors' evaluation used.
_THRESHOLDS = {"plain": THRESHOLDS, "tight": 0.25 + 0.75 * THRESHOLDS, "loose": THRESHOLDS / 2}


class Heatmap:
    """One map as float64 scores from 0 to 1 on the grid. `zero` is the score of a raw 0."""

    def __init__(self, scores: NDArray[np.float64], zero: float = 0.0) -> None:
        self.scores = scores
        self.zero = zero

    @classmethod
    def from_raw(cls, raw: ArrayLike) -> Heatmap:
        """Resize and min-max normalize. A constant or non-finite map becomes zeros."""
        values = np.ascontiguousarray(np.asarray(raw), np.float64)
        if not np.isfinite(values).all() or values.min() == values.max():
            return cls(np.zeros((GRID_SIZE, GRID_SIZE)))
        scores: Any = cv2.resize(values, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_CUBIC)
        low, high = scores.min(), scores.max()
        value_range = high - low or 1.0
        scores -= low
        scores /= value_range
        # Without a positive peak, a threshold is relative to the range.
        return cls(scores, -low / value_range if high > 0 else 0.0)

    @cached_property
    def levels(self) -> NDArray[np.uint8]:
        return (self.scores * 255).astype(np.uint8)

    def compute_cutoff_levels(
        self, relative_to: Scale, tightness: Tightness = "plain"
    ) -> NDArray[np.intp]:
        """Return the level that foreground must exceed, for each of `THRESHOLDS`."""
        fractions = _THRESHOLDS[tightness]
        if relative_to == "peak":
            fractions = (self.zero + fractions * (1 - self.zero)).clip(0)
        return np.asarray((fractions * int(self.levels.max())).astype(np.intp).clip(max=254))

    def mask(self, rule: BoxRule, tightness: Tightness = "plain") -> NDArray[np.bool_]:
        return np.asarray(
            self.levels > self.compute_cutoff_levels(rule.relative_to, tightness)[rule.step]
        )

    def box(
        self,
        rule: BoxRule,
        size: tuple[int, int] = (GRID_SIZE, GRID_SIZE),
        tightness: Tightness = "plain",
    ) -> tuple[float, float, float, float]:
        """Return the largest component's box in an image of `size`; if none, the whole image."""
        return find_largest_box(self.mask(rule, tightness), size)

    def split_instances(self, rule: BoxRule) -> list[NDArray[np.bool_]]:
        """Return the masks of the largest component and of others with enough area and peak."""
        mask = self.mask(rule).view(np.uint8)
        contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        components = cv2.connectedComponents(mask)[1]
        sorted_contours = sorted(contours, key=cv2.contourArea, reverse=True)
        masks: list[NDArray[np.bool_]] = []
        for contour in sorted_contours:
            if cv2.contourArea(contour) < _MIN_AREA_FRACTION * cv2.contourArea(sorted_contours[0]):
                break
            x, y = contour[0, 0]
            inside = components == components[y, x]
            if not masks or self.scores[inside].max() >= _MIN_INSTANCE_PEAK:
                masks.append(inside)
        return masks or [mask.view(np.bool_)]


class ShapeMap(Heatmap):
    """A predicted shape, 1 inside and 0 outside. Its box is exact, and needs no threshold."""

    def __init__(self, shape: Shape) -> None:
        # OpenCV fills every pixel that the outline touches, so it draws on a finer grid.
        inside = np.zeros((5 * GRID_SIZE, 5 * GRID_SIZE), np.uint8)
        cv2.fillConvexPoly(
            inside,
            np.floor(shape.compute_outline((5 * GRID_SIZE, 5 * GRID_SIZE))).astype(np.int32),
            1,
        )
        super().__init__(inside[2::5, 2::5].astype(np.float64))
        self.shape = shape

    def box(
        self,
        rule: BoxRule,
        size: tuple[int, int] = (GRID_SIZE, GRID_SIZE),
        tightness: Tightness = "plain",
    ) -> tuple[float, float, float, float]:
        return self.shape.box(size)


def find_largest_box(
    mask: NDArray[np.bool_], size: tuple[int, int]
) -> tuple[float, float, float, float]:
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    x, y, width, height = (
        cv2.boundingRect(max(contours, key=cv2.contourArea))
        if contours
        else (0, 0, GRID_SIZE, GRID_SIZE)
    )
    x0, y0, x1, y1 = scale_boxes([(x, y, x + width, y + height)], (GRID_SIZE, GRID_SIZE), size)[
        0
    ].tolist()
    return x0, y0, x1, y1


def to_heatmap(evidence: ArrayLike | Shape) -> Heatmap:
    return ShapeMap(evidence) if isinstance(evidence, Shape) else Heatmap.from_raw(evidence)


def scale_boxes(
    boxes: ArrayLike, size: Sequence[int], target_size: Sequence[int] = (GRID_SIZE, GRID_SIZE)
) -> NDArray[np.float64]:
    """Scale boxes from an image of `size` to one of `target_size`, both (width, height)."""
    # Multiplying first is the protocol's order, and decides where truncation falls.
    return (
        np.array(boxes, np.float64).reshape(-1, 4) * (*target_size, *target_size) / (*size, *size)
    )


def resize_mask_to_grid(mask: NDArray[Any]) -> NDArray[Any]:
    mask = mask.astype(np.uint8) if mask.dtype == bool else mask
    return cv2.resize(mask, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_NEAREST)


def create_center_heatmap() -> Heatmap:
    """Return the baseline that ignores the image: a centered Gaussian."""
    profile = np.exp(-(np.linspace(-1, 1, GRID_SIZE) ** 2) / 2)
    return Heatmap.from_raw(np.outer(profile, profile))
