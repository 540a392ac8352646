"""GC-Net's detector heads: `(B, C, H, W)` features to `(B, 5)` `heatbox.shapes` coefficients."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, softplus

from heatbox.shapes import ShapeKind

_STEEPNESS = 4
_ROUNDNESS = 0.1  # a region this close to circular has no stable orientation, and is not rotated


class PooledHead(nn.Module):
    """The paper's head: global average pooling, a linear layer and a sigmoid."""

    def __init__(self, channels: int, kind: ShapeKind) -> None:
        super().__init__()
        self.linear = nn.Linear(channels, 4 if kind == "rectangle" else 5)

    def forward(self, features: Tensor) -> Tensor:
        fractions = self.linear(features.mean((2, 3))).sigmoid()
        angle = math.pi * (fractions[:, 4:] - 0.5).sum(1, keepdim=True)  # 0 for a rectangle
        return torch.cat([fractions[:, :4], angle], 1)


class MomentHead(nn.Module):
    """Weights each position, and returns the shape with the same mean and covariance.

    The shape follows the object by construction, so only its appearance has to be learned. The
    initial shape is the whole image.

    Args:
        selectivity: The z-score within its image at which a position gets half the full weight.
            Unstandardized scores could all increase together, and collapse to the whole image.
    """

    def __init__(self, channels: int, kind: ShapeKind, selectivity: float) -> None:
        super().__init__()
        self.kind, self.selectivity = kind, selectivity
        self.linear = nn.Linear(channels, 1, bias=False)
        nn.init.zeros_(self.linear.weight)

    def forward(self, features: Tensor) -> Tensor:
        side, cells = features.shape[-1], features.flatten(2).mT
        scores = self.linear(layer_norm(cells, cells.shape[-1:]))[..., 0]
        logits = _STEEPNESS * (layer_norm(scores, scores.shape[-1:], eps=0.1) - self.selectivity)
        weights = (-softplus(-logits)).softmax(1)  # sigmoids, normalized without underflow
        coordinates = (torch.arange(side, device=features.device) + 0.5) / side
        positions = torch.cartesian_prod(coordinates, coordinates).flip(1)
        center = weights @ positions
        dx, dy = (positions - center[:, None]).unbind(2)
        xx, yy, xy = ((weights * product).sum(1) for product in (dx * dx, dy * dy, dx * dy))
        mean, excess = (xx + yy) / 2 + 1 / (12 * side**2), (xx - yy) / 2  # adds a cell's variance
        angle = torch.zeros_like(mean)
        if self.kind != "rectangle":
            angle = torch.atan2(xy * excess.sign(), excess.abs() + _ROUNDNESS * mean) / 2
        excess = excess * (2 * angle).cos() + xy * (2 * angle).sin()
        variances = torch.stack([mean + excess, mean - excess], 1)
        sides = (variances * (16 if self.kind == "rotated_ellipse" else 12)).sqrt()
        return torch.cat([center, sides, angle[:, None]], 1)
