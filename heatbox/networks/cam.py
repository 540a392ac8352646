"""Class activation maps (Zhou et al. 2016): a classifier's weights, applied before its pooling."""

from dataclasses import replace
from typing import Literal, cast

import torch
from torch import Tensor, nn

from heatbox.errors import HeatboxError
from heatbox.networks.backbone import Backbone, create_timm_model
from heatbox.networks.base import Network, validate_dropout, validate_minimum
from heatbox.networks.gradient_maps import create_gradient_map_function, validate_map_layers
from heatbox.networks.timm_classifier import PretrainedHead, match_imagenet_indices
from heatbox.records import Classes, Prediction

Head = Literal["conv", "linear", "stock"]
MapSource = Literal["cam", "gradcam", "layercam"]
Pooling = Literal["avg", "max"]


def _average_pool(features: Tensor) -> Tensor:
    return features.mean((2, 3), dtype=torch.float32)


def _max_pool(features: Tensor) -> Tensor:
    return features.amax((2, 3)).float()


_POOLS = {"avg": _average_pool, "max": _max_pool}


class CamNetwork(Network):
    """Backbone, the paper's added convolution if any, global pooling and a linear classifier.

    `lightning_modules.CAM` describes the arguments.
    """

    trains_on_pixels = False

    def __init__(
        self,
        classes: Classes,
        backbone: str,
        *,
        pretrained: bool | str = True,
        frozen: bool = True,
        image_size: int = 224,
        output_stride: int | None = None,
        cut: int = 0,
        head: Head = "linear",
        head_channels: int = 1024,
        pooling: Pooling = "avg",
        dropout: float = 0.0,
        positive_weights: bool = False,
        map_source: MapSource = "cam",
        map_layers: list[str] | None = None,
    ) -> None:
        super().__init__(classes)
        if head == "stock" and (cut or pooling != "avg" or classes.multilabel):
            raise HeatboxError(
                "head 'stock' requires cut 0, avg pooling and single-label data, got "
                f"cut={cut}, pooling={pooling!r} and multilabel={classes.multilabel}"
            )
        validate_dropout(dropout)
        validate_minimum(1, image_size=image_size, head_channels=head_channels)
        self.keep_settings(locals())
        self.pooling, self.positive_weights = pooling, positive_weights
        self._pool = _POOLS[pooling]
        model = create_timm_model(backbone, image_size, pretrained, output_stride, cut)
        pretrained_head = PretrainedHead(model) if head == "stock" else None
        self._epsilon = pretrained_head.epsilon if pretrained_head else None
        self.backbone = Backbone(model, image_size, frozen=False)
        self.preprocessing = self.backbone.preprocessing
        channels = self.backbone.channels
        self.head_conv: nn.Module | None = None
        if head == "conv":
            groups = 1 if channels % 2 or head_channels % 2 else 2  # two in the paper's models
            convolution = nn.Conv2d(channels, head_channels, 3, padding=1, groups=groups)
            self.head_conv = nn.Sequential(convolution, nn.ReLU(inplace=True))
            channels = head_channels
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(channels, len(classes))
        if pretrained_head and pretrained:
            self._load_pretrained_head(pretrained_head, backbone)
        elif frozen and head == "linear":
            # Random weights would remain as noise in the maps after short training.
            nn.init.zeros_(self.classifier.weight)
        if frozen:
            self.backbone.freeze()
        self.needs_pixels = bool(map_layers)
        validate_map_layers(self.backbone, map_source, map_layers or [])

    def encode(self, images: Tensor, for_training: bool = False) -> Tensor:
        features = self.backbone(images)
        if for_training and self.head_conv is None:
            # Both poolings, so that runs which differ in it share their cache.
            return torch.stack([pool(features) for pool in _POOLS.values()], dim=1)
        return features

    def encoder_key(self, for_training: bool) -> object | None:
        key = self.backbone.key(*(self.settings[n] for n in ("backbone", "output_stride", "cut")))
        return key and (*key, for_training and self.head_conv is None)

    def classify(self, pixels: Tensor) -> Tensor:
        """Return (B, classes) logits without maps, differentiable with respect to `pixels`."""
        return self.logits(self.encode(pixels, for_training=True))

    def logits(self, features: Tensor) -> Tensor:
        """Return (B, classes) logits from `encode(images, for_training=True)`."""
        pooled = self.pool_training_features(features)
        return cast(Tensor, self.classifier(self.dropout(pooled * self._compute_gain(pooled))))

    def pool_training_features(self, features: Tensor) -> Tensor:
        if self.head_conv is None:
            return features[:, list(_POOLS).index(self.pooling)]
        return self.pool_features(features)

    def pool_features(self, features: Tensor) -> Tensor:
        return self._pool(self.compute_feature_map(features))

    def compute_feature_map(self, features: Tensor) -> Tensor:
        return (features if self.head_conv is None else self.head_conv(features)).float()

    def predict(self, features: Tensor, images: Tensor | None) -> Prediction:
        prediction, source = self.decode(features), self.settings["map_source"]
        if source == "cam":
            return prediction
        layers = self.settings["map_layers"] or []
        inputs = images if layers else features
        assert inputs is not None
        return replace(prediction, maps=create_gradient_map_function(self, inputs, source, layers))

    def classify_feature_map(self, feature_map: Tensor) -> Tensor:
        """Return (B, classes) logits from the (B, channels, H, W) input of the pooling."""
        pooled = self._pool(feature_map)
        return cast(Tensor, self.classifier(pooled * self._compute_gain(pooled)))

    def decode(self, features: Tensor) -> Prediction:
        feature_map = self.compute_feature_map(features)
        with torch.autocast(
            feature_map.device.type, enabled=False
        ):  # half precision would quantize the maps
            pooled, weight = self._pool(feature_map), self.classifier.weight
            weight = weight.clamp(min=0) if self.positive_weights else weight
            gain = self._compute_gain(pooled)
            maps = (weight @ feature_map.flatten(2) * gain[..., None]).unflatten(
                2, feature_map.shape[2:]
            )
            logits = self.classifier(pooled * gain)
        return Prediction(logits, maps, self.rule, self.classes.multilabel)

    def _compute_gain(self, pooled: Tensor) -> Tensor:
        """Return (B, 1) factors: the unfused part of a pretrained head's layer norm, or 1."""
        if self._epsilon is None:
            return torch.ones_like(pooled[:, :1])
        return (pooled.var(1, correction=0, keepdim=True) + self._epsilon).rsqrt()

    @torch.no_grad()
    def _load_pretrained_head(self, pretrained_head: PretrainedHead, name: str) -> None:
        class_indices, image = (
            match_imagenet_indices(name, self.classes),
            self.backbone.create_probe_image(),
        )
        pooled = self._pool(self.backbone.eval()(image))
        self.backbone.train()
        linear = pretrained_head.to_linear(
            pooled * self._compute_gain(pooled), self.backbone.normalize(image)
        )
        if linear is None:
            raise HeatboxError(
                f"the head of {name} is not a linear layer on average-pooled features, so it has "
                "no exact CAM; train a new one with `fit` and --model.head linear or conv"
            )
        self.classifier.weight.copy_(linear[0][class_indices])
        self.classifier.bias.copy_(linear[1][class_indices])
