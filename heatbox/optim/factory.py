"""Factories for the optimizer and the learning rate scheduler."""

import math
from collections import defaultdict
from typing import Literal

from torch import nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from heatbox.errors import HeatboxError

OptimizerName = Literal["sgd", "adamw"]


def create_optimizer(
    network: nn.Module,
    name: OptimizerName,
    lr: float,
    backbone_lr: float | None,
    weight_decay: float,
) -> Optimizer:
    """Create an optimizer without weight decay on biases and normalization parameters.

    Parameters under `backbone` use `backbone_lr`, which is `lr / 10` if it is `None`.
    """
    backbone_lr = lr / 10 if backbone_lr is None else backbone_lr
    for option, value in ("lr", lr), ("backbone_lr", backbone_lr), ("weight_decay", weight_decay):
        if value < 0:
            raise HeatboxError(f"{option} cannot be negative, got {value}")
    grouped = defaultdict(list)
    for key, parameter in network.named_parameters():
        if parameter.requires_grad:
            in_backbone = key.removeprefix("network.").startswith("backbone.")
            grouped[in_backbone, parameter.ndim < 2].append(parameter)
    groups = [
        {
            "params": parameters,
            "lr": backbone_lr if in_backbone else lr,
            "weight_decay": 0.0 if no_decay else weight_decay,
        }
        for (in_backbone, no_decay), parameters in sorted(grouped.items())
    ]
    return AdamW(groups) if name == "adamw" else SGD(groups, momentum=0.9, nesterov=True)


def create_cosine_scheduler(optimizer: Optimizer, steps: float, warmup: float) -> LambdaLR:
    """Create a cosine decay over `steps`, with a linear warmup over the fraction `warmup`."""

    def compute_lr_factor(step: int) -> float:
        ramp = min(1.0, (step + 1) / max(1.0, warmup * steps)) if math.isfinite(steps) else 1.0
        return ramp * (1 + math.cos(math.pi * min(1.0, step / max(1.0, steps)))) / 2

    return LambdaLR(optimizer, compute_lr_factor)
