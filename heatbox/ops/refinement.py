"""Refines coarse scores on a ViT's patches into maps that follow an object's extent and edges.

Patch features are (..., patches, channels), and values on patches are (..., patches, maps).
"""

import math
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, normalize, pad, unfold

from heatbox.maps import GRID_SIZE

REFINED_SIZE = GRID_SIZE // 2
_TEMPERATURE = 0.1
_RIDGE_PER_PATCH = 0.012
_COLOR_SIGMA = 0.1  # as a fraction of the full range
_SPATIAL_SIGMA = 0.7  # in patches


def min_max_normalize(values: Tensor) -> Tensor:
    """Scale each map to [0, 1]."""
    low, high = values.aminmax(dim=-2, keepdim=True)
    return (values - low) / (high - low + 1e-8)


def apply_soft_threshold(values: Tensor, level: float | Tensor) -> Tensor:
    return (10 * (values - level)).sigmoid()


def compute_affinities(patches: Tensor) -> Tensor:
    """Return the transition matrix of a random walk between similar patches. Rows sum to 1."""
    unit = normalize(patches, dim=-1)
    return (unit @ unit.mT / _TEMPERATURE).softmax(-1)


def compute_saliency(patches: Tensor, attention: Tensor) -> Tensor:
    """Propagate the class token's `attention`, which is sparse, to similar patches."""
    transitions = compute_affinities(patches - patches.mean(-2, keepdim=True))
    return min_max_normalize(transitions @ (transitions @ min_max_normalize(attention).sqrt()))


def apply_closing(maps: Tensor, gap: float) -> Tensor:
    """Apply morphological closing to (..., side, side) `maps`, over `gap` x side pixels.

    This joins the parts of an object that a thin occluder separates.
    """
    radius = math.ceil(gap * maps.shape[-1] / 2 - 0.5)
    return -_dilate(-_dilate(maps, radius), radius)


def _dilate(maps: Tensor, radius: int) -> Tensor:
    """Equivalent to `max_pool2d` with stride 1, which is many times slower on a CPU."""
    side, maps = maps.shape[-1], pad(maps, (radius,) * 4, value=-math.inf)
    for dim in (-2, -1):
        maps = reduce(torch.maximum, (maps.narrow(dim, i, side) for i in range(2 * radius + 1)))
    return maps


class Refiner:
    """Refines the same number of maps for each image, independently of the other images.

    Args:
        patches: (B, patches, channels), from a square grid.
        images: (B, 3, size, size) uint8.
    """

    def __init__(self, patches: Tensor, images: Tensor) -> None:
        self.patches, self.images = patches, images
        self.side = math.isqrt(patches.shape[1])
        pixels = torch.arange(REFINED_SIZE, device=patches.device)
        self._pixel_centers = (pixels + 0.5) * self.side / REFINED_SIZE  # in patches

    def propagate(self, values: Tensor, steps: int = 1) -> Tensor:
        for _ in range(steps):
            values = self._transitions @ values
        return values

    def expand_to_objects(self, coarse_maps: Tensor, saliency: Tensor) -> Tensor:
        """Expand a classifier's (B, maps, H, W) `coarse_maps` to whole objects, on the patches.

        Patches where a map agrees with the (B, patches, 1) `saliency` are seeds. A ridge regression
        on the image's own patches then finds those that are similar to the seeds.
        """
        resized = interpolate(coarse_maps.float(), self.side, mode="bicubic").flatten(2).mT
        propagated = min_max_normalize(self.propagate(min_max_normalize(resized), 2))
        seeds = apply_soft_threshold(min_max_normalize((propagated * saliency).sqrt()), 0.4)
        unit = normalize(self.patches - self.patches.mean(1, keepdim=True), dim=2)
        ridge = _RIDGE_PER_PATCH * unit.shape[1] * torch.eye(unit.shape[2], device=unit.device)
        factor, mean = torch.linalg.cholesky(unit.mT @ unit + ridge), seeds.mean(1, keepdim=True)
        return (unit @ torch.cholesky_solve(unit.mT @ (seeds - mean), factor) + mean).clamp(0, 1)

    def upsample_bilateral(self, values: Tensor) -> Tensor:
        """Return (B, maps, REFINED_SIZE, REFINED_SIZE), by joint bilateral upsampling."""
        colors = adaptive_avg_pool2d(self.images / 255, REFINED_SIZE)
        patch_colors = self._gather_neighbors(adaptive_avg_pool2d(colors, self.side))
        color_distance = (patch_colors - colors[:, :, None]).square().sum(1) / _COLOR_SIGMA**2
        patch_centers = torch.arange(3, device=values.device)[:, None] - 0.5
        axis_distance = ((self._pixel_centers.frac() - patch_centers) / _SPATIAL_SIGMA).square()
        spatial_distance = (axis_distance[:, None, :, None] + axis_distance[:, None]).flatten(0, 1)
        weights = (-(color_distance + spatial_distance) / 2).softmax(1)
        neighbors = self._gather_neighbors(values.mT.unflatten(2, (self.side, self.side)))
        return (weights[:, None] * neighbors).sum(2)

    @cached_property
    def _transitions(self) -> Tensor:
        return compute_affinities(self.patches)

    def _gather_neighbors(self, cells: Tensor) -> Tensor:
        """From (B, C, side, side) to each output pixel's 3x3 patches: (B, C, 9, size, size)."""
        neighbors = unfold(pad(cells, (1, 1, 1, 1), mode="replicate"), 3)
        neighbors = neighbors.view(*cells.shape[:2], 9, self.side, self.side)
        indices = self._pixel_centers.long()
        return neighbors[..., indices].index_select(3, indices)
