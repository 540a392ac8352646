"""Operations on `(..., 4)` XYXY bounding boxes."""

import math

import torch
from torch import Tensor

_MIN_SIDE = 1e-6
_MAX_LOG_SCALE = math.log(8)


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] > boxes[..., :2]).all(-1)


def compute_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the `(..., N, M)` IoU of N `boxes` and M `others`. It is 0 for an empty box."""
    first, second = boxes[..., :, None, :], others[..., None, :, :]
    top_left = torch.maximum(first[..., :2], second[..., :2])
    size = torch.minimum(first[..., 2:], second[..., 2:]) - top_left
    intersection = size.clamp(min=0).prod(-1)
    areas = [(part[..., 2:] - part[..., :2]).prod(-1) for part in (first, second)]
    return intersection / (areas[0] + areas[1] - intersection).clamp(min=_MIN_SIDE**2)


def encode_deltas(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return R-CNN's `(dx, dy, dw, dh)` regression deltas from `boxes` to `targets`."""
    center, size = _get_center_and_size(boxes)
    target_center, target_size = _get_center_and_size(targets)
    return torch.cat([(target_center - center) / size, (target_size / size).log()], -1)


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Apply `(dx, dy, dw, dh)` regression `deltas` to normalized `boxes`; clamp to [0, 1]."""
    center, size = _get_center_and_size(boxes)
    center = center + deltas[..., :2] * size
    half_size = size * deltas[..., 2:].clamp(max=_MAX_LOG_SCALE).exp() / 2
    return torch.cat([center - half_size, center + half_size], -1).clamp(0, 1)


def expand_boxes(boxes: Tensor, factor: float) -> Tensor:
    """Scale `boxes` by `factor` about their centers."""
    center, size = _get_center_and_size(boxes)
    return torch.cat([center - size * factor / 2, center + size * factor / 2], -1)


def flip_boxes(boxes: Tensor) -> Tensor:
    x0, y0, x1, y1 = boxes.unbind(-1)
    return torch.stack([1 - x1, y0, 1 - x0, y1], -1)


def _get_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    start, end = boxes[..., :2], boxes[..., 2:]
    return (start + end) / 2, (end - start).clamp(min=_MIN_SIDE)
