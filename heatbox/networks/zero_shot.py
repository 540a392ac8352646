"""The zero-shot Relation Network: a class's map is embedded from its attributes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from heatbox.errors import HeatboxError
from heatbox.networks.base import validate_dropout, validate_minimum
from heatbox.networks.layers.relation_module import Metric
from heatbox.networks.relation import CONV4, Objective, RelationNetwork, rms_normalize
from heatbox.records import Classes, Prediction
from heatbox.utils.text import normalize_name


class ZeroShotNetwork(RelationNetwork):
    """Holds every class's attributes. `lightning_modules.ZeroShot` describes the arguments.

    Args:
        columns: The attributes' names, which are empty if the table has no header.
    """

    attributes: Tensor
    seen: Tensor
    attribute_mean: Tensor
    attribute_std: Tensor
    seen_penalty: Tensor  # subtracted from seen classes' logits, which training inflates

    def __init__(
        self,
        classes: Classes,
        backbone: str,
        *,
        columns: Sequence[str],
        pretrained: bool | str = True,
        image_size: int = 224,
        attribute_width: int = 0,
        dropout: float = 0.0,
        metric: Metric = "relation",
        relation_width: int = 256,
        hidden: int = 8,
        objective: Objective = "cross_entropy",
    ) -> None:
        if backbone == CONV4:
            raise HeatboxError(f"backbone must be a timm model for zero-shot, got {CONV4}")
        validate_minimum(0, attribute_width=attribute_width)
        validate_dropout(dropout)
        super().__init__(
            classes, backbone, pretrained=pretrained, frozen=True, image_size=image_size, pool=True,
            metric=metric, relation_width=relation_width, hidden=hidden, objective=objective,
        )  # fmt: skip
        self.keep_settings(locals())
        column_count, channels = len(columns), self.backbone.channels
        hidden_layers = (
            [nn.Linear(column_count, attribute_width), nn.ReLU()] if attribute_width else []
        )
        output_layer = nn.Linear(attribute_width or column_count, channels)
        self.attribute_encoder = nn.Sequential(nn.Dropout(dropout), *hidden_layers, output_layer)
        self.register_buffer("attributes", torch.zeros(len(classes), column_count))
        self.register_buffer("seen", torch.zeros(len(classes), dtype=torch.bool))
        self.register_buffer("attribute_mean", torch.zeros(column_count))
        self.register_buffer("attribute_std", torch.ones(()))
        self.register_buffer("seen_penalty", torch.zeros(()))

    def set_attributes(self, values: Tensor, seen: Sequence[int]) -> None:
        """Store the (classes, columns) `values`, and the statistics of the `seen` classes."""
        self.attributes.copy_(values)
        self.seen[list(seen)] = True
        self.attribute_mean.copy_(values[self.seen].mean(0))
        self.attribute_std.copy_(
            (values[self.seen] - self.attribute_mean).square().mean().sqrt().clamp(min=1e-9)
        )

    def compute_prototypes(self, labels: Tensor | slice) -> Tensor:
        standardized = (self.attributes[labels] - self.attribute_mean) / self.attribute_std
        return rms_normalize(self.attribute_encoder(standardized))[..., None, None]

    def replace_classes(self, names: tuple[str, ...], attributes: Tensor) -> None:
        """Classify into `names`, which the (classes, columns) `attributes` describe."""
        seen_names = self.classes.select(self.seen.nonzero().flatten().tolist()).by_name()
        self.seen = self.seen.new_tensor([normalize_name(name) in seen_names for name in names])
        self.attributes = attributes.to(self.attribute_mean)
        self.classes = Classes(names, names)

    def decode(self, features: Tensor) -> Prediction:
        maps = self.compute_prototypes(slice(None)) if self.prototypes is None else self.prototypes
        return self.build_prediction(self.compare(maps, features) - self.seen_penalty * self.seen)
