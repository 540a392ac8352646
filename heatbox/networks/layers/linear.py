"""A linear layer whose weights are buffers, which a solver sets."""

import torch
from torch import Tensor, nn


class ClosedFormLinear(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(out_features, in_features))
        self.register_buffer("bias", torch.zeros(out_features))

    def set_weights(self, weight: Tensor, bias: Tensor) -> None:
        self.weight.copy_(weight)
        self.bias.copy_(bias)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):  # SVM margins require fp32
            return nn.functional.linear(features.float(), self.weight, self.bias)
