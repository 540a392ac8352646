"""A workaround for depthwise convolutions, whose bf16 backward pass is up to 60x slower on CPU."""

from functools import partial
from typing import cast

import torch
from torch import Tensor, nn


def is_slow_in_bf16(layer: nn.Module) -> bool:
    return (
        isinstance(layer, nn.Conv2d)
        and layer.groups == layer.in_channels > 1
        and (max(layer.stride) > 1 or max(layer.kernel_size) > 3)
    )


def force_fp32_gradients(model: nn.Module) -> None:
    """Make the layers that are slow in bf16 run in fp32 on a CPU when gradients are required."""
    for layer in filter(is_slow_in_bf16, model.modules()):
        layer.forward = partial(_forward, cast(nn.Conv2d, layer))  # unlike a closure, deep-copyable


def _forward(layer: nn.Conv2d, features: Tensor) -> Tensor:
    if not (features.is_cpu and features.requires_grad and torch.is_autocast_enabled("cpu")):
        return type(layer).forward(layer, features)
    with torch.autocast("cpu", enabled=False):
        return type(layer).forward(layer, features.float()).to(torch.get_autocast_dtype("cpu"))
