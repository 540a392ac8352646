"""Similarity of queries and classes: a relation module (Sung et al. 2018) or a fixed metric."""

from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, max_pool2d, normalize, relu

from heatbox.utils.device import MEMORY_FORMAT

Metric = Literal["relation", "euclidean", "cosine"]

_COSINE_SCALE = 20
_EUCLIDEAN_SCALE = 64  # scales the mean square to the Prototypical Network's sum over 64 features
_MIN_UNPADDED_SIDE = 8  # as in the paper: a 5x5 feature map is padded, and 8x8 and 19x19 are not


def compute_cosine_logits(classes: Tensor, queries: Tensor) -> Tensor:
    return _COSINE_SCALE * normalize(queries.flatten(1)) @ normalize(classes.flatten(1)).T


def compute_euclidean_logits(classes: Tensor, queries: Tensor) -> Tensor:
    classes, queries = classes.flatten(1), queries.flatten(1)
    return torch.cdist(queries, classes).square() * (-_EUCLIDEAN_SCALE / classes.shape[1])


class RelationModule(nn.Module):
    """Two convolutional blocks and two linear layers on concatenated (class, query) features.

    The concatenation is never materialized. The first convolution and its batch norm are linear,
    so they run once per image, and the result for a pair is the sum of two terms.
    """

    gain = 4  # lets the head reach confident scores in few steps

    def __init__(self, channels: int, side: int, width: int, hidden: int) -> None:
        super().__init__()
        self.first, side = _create_conv(2 * channels, width, side)
        self.first_norm = nn.BatchNorm2d(width)
        self.second, side = _create_conv(width, width, side)
        self.second_norm = nn.BatchNorm2d(width)
        inner, outer = nn.Linear(width * side * side, hidden), nn.Linear(hidden, 1)
        self.head = nn.Sequential(inner, nn.ReLU(), outer)
        self._init_as_distance(inner, outer)

    @torch.no_grad()
    def _init_as_distance(self, inner: nn.Linear, outer: nn.Linear) -> None:
        """Initialize the score to the negative distance of a pair, so that few classes suffice."""
        class_weight, query_weight = self.first.weight.chunk(2, 1)
        query_weight.copy_(-class_weight)
        half = len(class_weight) // 2
        self.first.weight[half : 2 * half] = -self.first.weight[:half]
        self.second.weight.mul_(0.1).add_(nn.init.dirac_(torch.empty_like(self.second.weight)))
        inner.weight.uniform_(0, 2 / inner.in_features)
        inner.bias.uniform_(0, 0.1)
        outer.weight.fill_(-1 / outer.in_features)

    def forward(self, classes: Tensor, queries: Tensor) -> Tensor:
        """Return `(Q, N)` logits for `(N, C, H, W)` `classes` and `(Q, C, H, W)` `queries`."""
        class_weight, query_weight = self.first.weight.chunk(2, 1)
        class_term = conv2d(classes, class_weight, padding=self.first.padding)
        query_term = conv2d(queries, query_weight, padding=self.first.padding)
        side = max(1, class_term.shape[-1] // 2 * 2)  # pooling drops an odd row and column
        class_term, query_term = (
            term[..., :side, :side].permute(0, 2, 3, 1).contiguous()
            for term in self._normalize_terms(class_term, query_term)
        )
        pairs = (query_term[:, None] + class_term).flatten(0, 1).permute(0, 3, 1, 2)
        pairs = self.second_norm(self._apply_second_conv(apply_relu_pooling(pairs)))
        scores: Tensor = self.head(apply_relu_pooling(pairs).flatten(1))
        return self.gain * scores.view(len(queries), len(classes))

    def _normalize_terms(self, classes: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Apply batch norm to all sums of a class term and a query term, without computing them."""
        norm, dtype = self.first_norm, classes.dtype
        classes, queries = classes.to(norm.weight.dtype), queries.to(norm.weight.dtype)
        mean, variance = cast(Tensor, norm.running_mean), cast(Tensor, norm.running_var)
        if norm.training:
            # At each position the two terms are independent, so their variances add.
            means = classes.mean(0), queries.mean(0)
            within = (classes - means[0]).square().mean((0, 2, 3))
            within = within + (queries - means[1]).square().mean((0, 2, 3))
            between, batch_mean = torch.var_mean(means[0] + means[1], (1, 2), correction=0)
            count, momentum = len(queries) * classes[:, 0].numel(), cast(float, norm.momentum)
            with torch.no_grad():
                mean.lerp_(batch_mean, momentum)
                variance.lerp_((within + between) * count / (count - 1), momentum)
            mean, variance = batch_mean, within + between
        scale = (norm.weight * (variance + norm.eps).rsqrt())[:, None, None]
        shift = norm.bias[:, None, None] - mean[:, None, None] * scale
        return (classes * scale + shift).to(dtype), (queries * scale).to(dtype)

    def _apply_second_conv(self, pairs: Tensor) -> Tensor:
        if pairs.shape[-1] != 2:
            return cast(Tensor, self.second(pairs))
        # On a 2x2 input, five of the nine taps read only padding. The others form one matrix.
        taps = self.second.weight.unfold(2, 2, 1).unfold(3, 2, 1).flip(2, 3)
        matrix = taps.permute(2, 3, 0, 4, 5, 1).flatten(3).flatten(0, 2)
        output = linear(pairs.permute(0, 2, 3, 1).flatten(1), matrix)
        return cast(Tensor, output.unflatten(1, (2, 2, -1)).permute(0, 3, 1, 2))


def apply_relu_pooling(features: Tensor) -> Tensor:
    """Apply ReLU and max pooling. They commute, and pooling first is cheaper."""
    return relu(max_pool2d(features, 2) if features.shape[-1] > 1 else features)


def _create_conv(in_channels: int, out_channels: int, side: int) -> tuple[nn.Conv2d, int]:
    """Return the convolution of a block, and the side length of the block's output."""
    kernel, padding = (1, 0) if side == 1 else (3, int(side < _MIN_UNPADDED_SIDE))
    layer = nn.Conv2d(in_channels, out_channels, kernel, padding=padding, bias=False)
    side = max(1, (side + 2 * padding - kernel + 1) // 2)
    return layer.to(memory_format=MEMORY_FORMAT), side
