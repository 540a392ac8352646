"""Rectangles and ellipses, with their bounding boxes and outlines.

The coefficients are center x, center y, width, height and angle. Lengths are fractions of the image
resized to a square. The angle, in radians, rotates the width axis from x toward y.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

ShapeKind = Literal["rectangle", "rotated_rectangle", "rotated_ellipse"]

_CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64).view(np.float64).reshape(-1, 2)


def compute_half_extents(kind: ShapeKind, coefficients: ArrayLike) -> NDArray[np.float64]:
    """Return the `(..., 2)` half size of the axis-aligned box of `(..., 5)` `coefficients`."""
    _, _, width, height, angle = np.moveaxis(np.asarray(coefficients, np.float64), -1, 0)
    cos, sin = abs(np.cos(angle)), abs(np.sin(angle))
    combine = np.hypot if kind == "rotated_ellipse" else np.add
    extents = combine(width * cos, height * sin), combine(width * sin, height * cos)
    return np.stack([extent / 2 for extent in extents], -1)


class Shape(NamedTuple):
    kind: ShapeKind
    x: float
    y: float
    width: float
    height: float
    angle: float

    def box(self, size: tuple[int, int]) -> tuple[float, float, float, float]:
        """Return the XYXY bounding box, clipped to an image of `size` (width, height)."""
        center, half = np.array(self[1:3]), compute_half_extents(self.kind, self[1:])
        corners = np.clip([center - half, center + half], 0, 1) * size
        x0, y0, x1, y1 = corners.ravel().tolist()
        return x0, y0, x1, y1

    def compute_outline(self, size: tuple[int, int]) -> NDArray[np.float64]:
        """Return the `(N, 2)` vertices, unclipped, in an image of `size` (width, height)."""
        unit = _CIRCLE if self.kind == "rotated_ellipse" else _CORNERS
        cos, sin = np.cos(self.angle), np.sin(self.angle)
        rotated = unit * (self.width / 2, self.height / 2) @ [[cos, sin], [-sin, cos]]
        return (rotated + self[1:3]) * size

    def as_dict(self, size: tuple[int, int]) -> dict[str, Any]:
        coefficients = {name: round(getattr(self, name), 6) for name in self._fields[1:]}
        return {
            "kind": self.kind,
            **coefficients,
            "outline": self.compute_outline(size).round(2).tolist(),
        }
