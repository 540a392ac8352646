"""Random shapes for training a mask generator, sampled as in the GC-Net paper."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from heatbox.data.loading.samplers import BatchRequest
from heatbox.records import Split
from heatbox.shapes import ShapeKind, compute_half_extents
from heatbox.utils.hashing import compute_fingerprint

_SIDE_RANGE = (0.05, 0.95)


def sample_shapes(kind: ShapeKind, count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return (count, 5) coefficients `(cx, cy, width, height, angle)` inside the unit square."""
    is_axis_aligned = kind == "rectangle"
    length = rng.normal(0.5, 0.25, count).clip(*_SIDE_RANGE)
    ratio = rng.normal(1, 0.5 if is_axis_aligned else 0.9, count).clip(0.2, 1.8)
    shapes = np.zeros((count, 5))
    shapes[:, 2:4] = rng.permuted(np.stack([length, length * ratio], 1).clip(*_SIDE_RANGE), axis=1)
    shapes[:, 4] = 0 if is_axis_aligned else rng.uniform(-np.pi / 2, np.pi / 2, count)
    shapes[:, 2:4] /= np.maximum(1, 2 * compute_half_extents(kind, shapes).max(1, keepdims=True))
    half_extents = compute_half_extents(kind, shapes)
    shapes[:, :2] = half_extents + rng.random((count, 2)) * (1 - 2 * half_extents)
    return shapes.astype(np.float32)


# Its repr seeds the shapes, so these names are fixed.
_SeedKey = namedtuple("Draw", ["positions", "epoch"])  # type: ignore[name-match]


@dataclass
class ShapeDataset(Dataset[Tensor]):
    """A dataset whose item is a batch, determined by `split`, `seed` and the `BatchRequest`."""

    kind: ShapeKind
    split: Split
    seed: int

    def __getitem__(self, request: BatchRequest) -> Tensor:
        rng = np.random.default_rng(compute_fingerprint(self.split, self.seed, _SeedKey(*request)))
        return torch.from_numpy(sample_shapes(self.kind, len(request.indices), rng))
