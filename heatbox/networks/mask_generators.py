"""GC-Net's mask generators: (B, 5) coefficients of `heatbox.shapes` in, (B, 1, n, n) masks out."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import conv_transpose2d, interpolate, pad

from heatbox.errors import HeatboxError
from heatbox.networks.base import SerializableModule
from heatbox.shapes import ShapeKind
from heatbox.utils.device import MEMORY_FORMAT

_MIN_EXTENT = 1e-3  # as a fraction of the image side: the smallest divisor
_SEED_SIDE = 12
_LENGTH_SCALE = 4  # brings lengths to the scale of the sine and cosine
_WEIGHT_SCALE = 10  # divides Adam's step on the linear layer, so its cells stay consistent
LEARNED_MASK_SIZE = 224


def _compute_local_coordinates(
    coefficients: Tensor, side: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return pixel centers along each shape's own two axes, and its half width and half height."""
    x, y, width, height, angle = coefficients.float()[:, :, None, None, None].unbind(1)
    centers = (torch.arange(side, device=coefficients.device) + 0.5) / side
    dx, dy, cos, sin = centers - x, centers[:, None] - y, angle.cos(), angle.sin()
    half_width, half_height = width.clamp(min=_MIN_EXTENT) / 2, height.clamp(min=_MIN_EXTENT) / 2
    return dx * cos + dy * sin, dy * cos - dx * sin, half_width, half_height


def compute_level_set(kind: ShapeKind, coefficients: Tensor, side: int) -> Tensor:
    """The paper's implicit function: -1 at a shape's center, 0 on its edge, positive outside."""
    along, across, half_width, half_height = _compute_local_coordinates(coefficients, side)
    along, across = along / half_width, across / half_height
    if kind == "rotated_ellipse":
        return along.square() + across.square() - 1
    return torch.maximum(along.abs(), across.abs()) - 1


class ArctanGenerator(nn.Module):
    """The paper's model-driven mask. Its sharpness is learned, and its tails are heavy."""

    def __init__(self, kind: ShapeKind) -> None:
        super().__init__()
        self.kind = kind
        self.sharpness = nn.Parameter(torch.tensor(10.0))

    def forward(self, coefficients: Tensor, side: int) -> Tensor:
        level_set = compute_level_set(self.kind, coefficients, side)
        return 0.5 - torch.atan(self.sharpness * level_set) / math.pi


class AnalyticGenerator(nn.Module):
    """A shape whose edge is blurred over a fixed distance, so that a tiny one fades out.

    Args:
        softness: That distance, as a fraction of the image's side.
    """

    def __init__(self, kind: ShapeKind, softness: float) -> None:
        super().__init__()
        self.kind, self.softness = kind, softness

    def forward(self, coefficients: Tensor, side: int) -> Tensor:
        along, across, half_width, half_height = _compute_local_coordinates(coefficients, side)
        if self.kind != "rotated_ellipse":
            return self._compute_soft_interval(along, half_width) * self._compute_soft_interval(
                across, half_height
            )
        along, across = along.square() + _MIN_EXTENT**2, across.square() + _MIN_EXTENT**2
        distance = (along + across).sqrt()
        radius = distance * (along / half_width.square() + across / half_height.square()).rsqrt()
        return self._compute_soft_interval(distance, radius)

    def _compute_soft_interval(self, position: Tensor, radius: Tensor) -> Tensor:
        position, radius = position / self.softness, radius / self.softness
        return (position + radius).sigmoid() - (position - radius).sigmoid()


class LearnedGenerator(SerializableModule):
    """A linear layer to 12x12, then transposed convolutions to 224x224.

    The paper's batch norms are left out: each batch's statistics would move the edges.
    `lightning_modules.MaskGenerator` describes the arguments.
    """

    def __init__(self, kind: ShapeKind, widths: Sequence[int]) -> None:
        super().__init__()
        if len(widths) != 4 or min(widths) < 1:
            raise HeatboxError(f"widths must be four numbers above 0, got {list(widths)}")
        self.kind, self.settings = kind, {"kind": kind, "widths": list(widths)}
        self.linear = _create_edge_linear(widths[0])
        layers: list[nn.Module] = []
        for index, geometry in enumerate([(3, 1, 0), (4, 2, 1), (4, 2, 1)]):
            convolution = nn.ConvTranspose2d(widths[index], widths[index + 1], *geometry)
            layers += [convolution, nn.ReLU(inplace=True)]
        self.body = nn.Sequential(*layers)
        self.last = nn.ConvTranspose2d(widths[-1], 1, 4, 2, 1)
        nn.init.constant_(self.last.bias, -2)  # type: ignore[arg-type]  # most pixels are outside

    def forward(self, coefficients: Tensor, side: int = LEARNED_MASK_SIZE) -> Tensor:
        seed = (self.linear(_encode_coefficients(coefficients)) / _WEIGHT_SCALE).relu()
        seed = seed.unflatten(1, (-1, _SEED_SIDE, _SEED_SIDE))
        features = self.body(seed.contiguous(memory_format=MEMORY_FORMAT))
        # Doubling the features and then applying `last` is one convolution of stride 4, whose
        # kernel is the sum of four shifted copies. That avoids the largest tensor.
        kernel = pad(self.last.weight, (0, 2, 0, 0)) + pad(self.last.weight, (2, 0, 0, 0))
        kernel = pad(kernel, (0, 0, 0, 2)) + pad(kernel, (0, 0, 2, 0))
        masks = conv_transpose2d(features, kernel, self.last.bias, 4, 1).float().sigmoid()
        return masks if side == LEARNED_MASK_SIZE else interpolate(masks, side, mode="bilinear")


def _encode_coefficients(coefficients: Tensor) -> Tensor:
    """Return (B, 8) features in which any point's distance from each side of a shape is linear."""
    x, y, width, height, angle = (coefficients - coefficients.new_tensor([0.5] * 4 + [0])).unbind(1)
    cos, sin = angle.cos(), angle.sin()
    lengths = torch.stack([x, y, width, height, x * cos + y * sin, y * cos - x * sin], 1)
    return torch.cat([lengths * _LENGTH_SCALE, cos[:, None], sin[:, None]], 1)


def _create_edge_linear(channels: int) -> nn.Linear:
    """Initialize each channel as a random mix of a cell's shape coordinates and the shape's size.

    With independent weights each of the 144 cells would have to learn where it is, which is
    many times slower.
    """
    centers = ((torch.arange(_SEED_SIDE) + 1.5) / (_SEED_SIDE + 2) - 0.5) * _LENGTH_SCALE
    x, y = (
        coordinates.flatten() for coordinates in torch.meshgrid(centers, centers, indexing="xy")
    )
    along, across, width, height, offset = torch.randn(5, channels, 1).expand(-1, -1, len(x))
    zeros, rotation_weights = (
        torch.zeros_like(along),
        [along * x + across * y, along * y - across * x],
    )
    weights = torch.stack(
        [zeros, zeros, width / 2, height / 2, -along, -across, *rotation_weights], 2
    )
    linear = nn.Linear(weights.shape[2], channels * len(x))
    linear.weight.data = weights.flatten(0, 1) * _WEIGHT_SCALE
    linear.bias.data = (width + height + offset / 5).flatten() * _WEIGHT_SCALE
    return linear
