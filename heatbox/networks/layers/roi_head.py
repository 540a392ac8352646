"""R-CNN's RoI head, which supplies the fc6 and fc7 layers that timm backbones lack."""

from typing import Literal, cast

import torch
from torch import Tensor, nn

from heatbox.networks.layers.roi_extractors import RoIInputs, roi_average_pool
from heatbox.ops.boxes import expand_boxes

Layer = Literal["backbone", "pool", "fc6", "fc7"]

_BACKBONE_GRID = 3  # this layer has no channel reduction, so a finer grid would be very wide
_DELTA_SCALE = 0.2


class RoIHead(nn.Module):
    """`pool` concatenates pooled reduced channels, the box's mean feature and its geometry."""

    is_tuned: Tensor

    def __init__(
        self, in_channels: int, classes: int, channels: int, grid: int, width: int, dropout: float
    ) -> None:
        super().__init__()
        self.grid = grid
        self.widths: dict[Layer, int] = {
            "backbone": _BACKBONE_GRID**2 * in_channels,
            "pool": grid**2 * channels + in_channels + 4,
            "fc6": width,
            "fc7": width,
        }
        self.channel_reduction = nn.Linear(in_channels, channels)
        self.fc6, self.fc7 = nn.Linear(self.widths["pool"], width), nn.Linear(width, width)
        self.classifier = nn.Linear(width, classes + 1)  # the background is last
        self.regressor = nn.Linear(width, 4)  # shared by the classes
        for layer in (self.classifier, self.regressor):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
        self.dropout, self.channel_dropout = nn.Dropout(dropout), nn.Dropout(dropout / 2)
        self.register_buffer("is_tuned", torch.tensor(False))

    def forward(
        self, rois: RoIInputs, boxes: Tensor, context: float, *layers: Layer
    ) -> list[Tensor]:
        """Return the `(B * N, width)` features of `(B, N, 4)` `boxes` at each of `layers`."""
        maps, expanded = rois.maps, expand_boxes(rois.boxes, context)
        features = {}
        if "backbone" in layers:
            features["backbone"] = roi_average_pool(maps, expanded, _BACKBONE_GRID).flatten(0, 1)
        if set(layers) - {"backbone"}:
            if self.training:
                maps = maps * self.channel_dropout(torch.ones_like(maps[:, :1, :1]))
            start, end = boxes[..., :2], boxes[..., 2:]
            geometry = 3 * torch.cat([(end - start).clamp(min=0.01).log() + 1, start + end - 1], -1)
            parts = (
                roi_average_pool(self.channel_reduction(maps), expanded, self.grid),
                roi_average_pool(maps, rois.boxes, 1),
                geometry,
            )
            features["pool"] = torch.cat([part.flatten(0, 1) for part in parts], 1)
        if set(layers) - {"backbone", "pool"}:
            features["fc6"] = self.dropout(self.fc6(features["pool"]).relu())
            features["fc7"] = self.dropout(self.fc7(features["fc6"]).relu())
        return [features[layer] for layer in layers]

    def predict_deltas(self, fc7: Tensor) -> Tensor:
        return cast(Tensor, self.regressor(fc7)).float() * _DELTA_SCALE
