"""Region of interest (RoI) feature extraction, by pooling a feature map or by warping crops.

Feature maps and images are `(B, H, W, C)` here, and boxes are `(B, N, 4)` normalized XYXY.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from heatbox.networks.backbone import Backbone
from heatbox.ops.boxes import expand_boxes

WARP_MARGIN = 16  # pixels of context on each side of a warped region


class RoIInputs(NamedTuple):
    """Feature maps, and the boxes of the RoIs in them."""

    maps: Tensor
    boxes: Tensor


class RoIPoolExtractor:
    """Runs the backbone once per image, and pools every RoI from its feature map."""

    roi_chunk_size = 500

    def __init__(self, backbone: Backbone, context: float) -> None:
        self.backbone, self.context = backbone, context

    def encode_images(self, images: Tensor) -> Tensor:
        """Return the tensor that RoIs are extracted from, for `(B, 3, H, W)` `images`."""
        maps: Tensor = self.backbone(images).permute(0, 2, 3, 1)
        return maps.half() if self.backbone.frozen else maps  # halves the size of the cache

    def get_roi_inputs(self, source: Tensor, boxes: Tensor) -> RoIInputs:
        return RoIInputs(source.float(), boxes)

    def erase_pixels(self, source: Tensor, keep_mask: Tensor) -> Tensor:
        """Replace `source` by a neutral value where `keep_mask`, in [0, 1], is 0."""
        return source * keep_mask


class RoIWarpExtractor(RoIPoolExtractor):
    """Runs the backbone on each RoI, warped to a square with context, as in the R-CNN paper."""

    roi_chunk_size = 64

    def encode_images(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1)

    def get_roi_inputs(self, source: Tensor, boxes: Tensor) -> RoIInputs:
        maps = self.backbone(self.warp_rois(source, boxes)).permute(0, 2, 3, 1)
        full_boxes = boxes.new_tensor([0, 0, 1, 1]).expand(len(maps), 1, 4)
        return RoIInputs(maps.float(), expand_boxes(full_boxes, 1 / self.context))

    def warp_rois(self, source: Tensor, boxes: Tensor) -> Tensor:
        """Return `(B * N, 3, side, side)` crops, padded with the mean color."""
        side, mean = self.backbone.preprocessing.size, self.backbone.mean
        steps = (torch.arange(side, device=boxes.device) + 0.5) / side
        x0, y0, x1, y1 = (2 * expand_boxes(boxes, self.context) - 1)[..., None, None].unbind(2)
        xs, ys = torch.broadcast_tensors(x0 + (x1 - x0) * steps, y0 + (y1 - y0) * steps[:, None])
        sampling_grid = torch.stack([xs, ys], -1).flatten(1, 2)
        crops = grid_sample(source.permute(0, 3, 1, 2) - mean, sampling_grid, align_corners=False)
        return torch.unflatten(crops, 2, (-1, side)).transpose(1, 2).flatten(0, 1) + mean

    def erase_pixels(self, source: Tensor, keep_mask: Tensor) -> Tensor:
        return torch.lerp(self.backbone.mean.flatten(), source.float(), keep_mask)


def roi_average_pool(maps: Tensor, boxes: Tensor, grid: int) -> Tensor:
    """Return the mean of each grid cell of each box, with shape `(B, N, grid * grid * C)`.

    This is Precise RoI Pooling (Jiang et al. 2018): the exact integral of the zero-padded bilinear
    interpolant. It separates into two matrix products, much faster on a CPU than point sampling.
    """
    batch_size, height, width, channels = maps.shape
    y_weights = _compute_cell_weights(boxes[..., 1], boxes[..., 3], grid, height)
    x_weights = _compute_cell_weights(boxes[..., 0], boxes[..., 2], grid, width)
    if grid == 1:
        return (y_weights.mT * x_weights).flatten(2) @ maps.flatten(1, 2)
    rows = (y_weights.flatten(1, 2) @ maps.flatten(2)).view(batch_size, -1, grid, width, channels)
    return (x_weights[:, :, None] @ rows).flatten(2)


def _compute_cell_weights(start: Tensor, end: Tensor, cells: int, size: int) -> Tensor:
    """Return the `(..., cells, size)` weight of each position along one axis in each cell."""
    length = ((end - start) * size).clamp(min=0.01)[..., None]
    edges = start[..., None] * size + length * torch.linspace(0, 1, cells + 1, device=end.device)
    distances = (edges[..., None] - torch.arange(size, device=end.device) - 0.5).clamp(-1, 1)
    integrals = distances - distances * distances.abs() / 2
    return integrals.diff(dim=-2) * (cells / length[..., None])
