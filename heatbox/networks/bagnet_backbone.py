"""The BagNet backbone (Brendel and Bethge 2019), with the released weights' parameter names."""

from collections.abc import Sequence
from typing import Literal, cast

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, pad

from heatbox.errors import HeatboxError

PatchSize = Literal[9, 17, 33]

STRIDE = 8
_STRIDES = (2, 2, 2, 1)
_STAGES_WITH_3X3 = {9: 2, 17: 3, 33: 4}


class Bottleneck(nn.Module):
    def __init__(
        self, in_channels: int, width: int, out_channels: int, kernel: int, stride: int
    ) -> None:
        super().__init__()
        # Strided 1x1 convolutions subsample instead: oneDNN crashes on few channels in NHWC format.
        self.stride = stride
        self.conv1, self.bn1 = _create_conv_bn(in_channels, width)
        self.conv2, self.bn2 = _create_conv_bn(width, width, kernel, stride if kernel > 1 else 1)
        self.conv3, self.bn3 = _create_conv_bn(width, out_channels)
        self.act1, self.act2, self.act3 = (nn.ReLU(inplace=True) for _ in range(3))
        self.downsample: nn.Module = nn.Identity()
        if in_channels != out_channels or stride > 1:
            self.downsample = nn.Sequential(*_create_conv_bn(in_channels, out_channels))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.act1(self.bn1(self.conv1(inputs)))
        if self.stride > 1:
            # Pooling and padding, unlike slicing, preserve the memory format of the gradients.
            inputs = avg_pool2d(inputs, 1, self.stride)
            hidden = avg_pool2d(hidden, 1, self.stride) if self.conv2.stride[0] == 1 else hidden
        hidden = self.bn3(self.conv3(self.act2(self.bn2(self.conv2(hidden)))))
        # Without padding the shortcut is larger. The released weights expect its top left crop.
        shortcut = self.downsample(inputs)
        if shortcut.shape != hidden.shape:
            rows, columns = (hidden.shape[axis] - shortcut.shape[axis] for axis in (2, 3))
            shortcut = pad(shortcut, (0, columns, 0, rows))
        return cast(Tensor, self.act3(hidden.add_(shortcut)))


class BagNetBackbone(nn.Module):
    """Output cell (i, j) has the `patch`-pixel square at y = 8i, x = 8j as its receptive field.

    It implements the part of timm's model interface that `Backbone` uses.
    """

    def __init__(
        self, patch: PatchSize, widths: Sequence[int], depths: Sequence[int], expansion: int
    ) -> None:
        super().__init__()
        for name, values in {"widths": widths, "depths": depths, "expansion": [expansion]}.items():
            if min(values) < 1:
                raise HeatboxError(f"{name} must be at least 1, got {min(values)}")
        self.patch, channels = patch, widths[0]
        self.pretrained_cfg = {
            "architecture": f"bagnet{patch}",
            "mean": IMAGENET_DEFAULT_MEAN,
            "std": IMAGENET_DEFAULT_STD,
            "interpolation": "bilinear",
        }
        self.conv1 = _create_conv_bn(3, channels)[0]
        self.conv2, self.bn1 = _create_conv_bn(channels, channels, kernel=3)
        self.act1 = nn.ReLU(inplace=True)
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            kernel, out_channels = 3 if stage < _STAGES_WITH_3X3[patch] else 1, width * expansion
            blocks = [Bottleneck(channels, width, out_channels, kernel, _STRIDES[stage])]
            channels = out_channels
            blocks += [Bottleneck(channels, width, channels, 1, 1) for _ in range(depth - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))

    def blocks(self) -> list[Bottleneck]:
        return [module for module in self.modules() if isinstance(module, Bottleneck)]

    def forward_features(self, pixels: Tensor) -> Tensor:
        validate_patch_size(self.patch, pixels.shape[-1], pixels.shape[-2])
        if self.training and len(pixels) == 1 and max(pixels.shape[-2:]) < self.patch + STRIDE:
            raise HeatboxError(
                "batch norm cannot train on a single patch: increase batch_size or image_size"
            )
        # No nonlinearity separates the first two convolutions, so they compose into one.
        stem = torch.einsum("omyx,mi->oiyx", self.conv2.weight, self.conv1.weight[:, :, 0, 0])
        hidden: Tensor = self.act1(self.bn1(conv2d(pixels, stem)))
        for block in self.blocks():
            hidden = block(hidden)
        return hidden

    forward = forward_features

    def dilate(self) -> None:
        """Replace strides by dilation, so that the output has one cell per pixel."""
        dilation = 1
        for block in self.blocks():
            block.conv2.dilation = (dilation, dilation)
            dilation *= block.stride
            block.stride, block.conv2.stride = 1, (1, 1)


def validate_patch_size(patch: int, width: int, height: int) -> None:
    if min(width, height) < patch:
        raise HeatboxError(f"image size must be at least {patch}x{patch}, got {width}x{height}")


def _create_conv_bn(
    in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return convolution, nn.BatchNorm2d(out_channels)
