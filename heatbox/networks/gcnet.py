"""GC-Net (Lu et al. 2020): a detector that regresses a shape, and a frozen classifier."""

from contextlib import nullcontext
from typing import Any, Literal, cast

import torch
from torch import Tensor

from heatbox.errors import HeatboxError
from heatbox.networks.backbone import Backbone, create_timm_model
from heatbox.networks.base import Network, resize_images
from heatbox.networks.cam import CamNetwork
from heatbox.networks.layers.shape_heads import MomentHead, PooledHead
from heatbox.networks.timm_classifier import TimmClassifier
from heatbox.records import Classes, Prediction
from heatbox.shapes import Shape, ShapeKind

Head = Literal["moments", "pooled"]
Classifier = CamNetwork | TimmClassifier


class GCNetwork(Network):
    """The inference network. `lightning_modules.GCNet` describes the arguments.

    Args:
        classifier: A trained network, or the config of one whose weights are loaded later.
    """

    needs_pixels = True
    has_threshold = False

    def __init__(
        self,
        classes: Classes,
        backbone: str,
        classifier: Classifier | dict[str, Any],
        *,
        pretrained: bool | str = True,
        frozen: bool = True,
        image_size: int = 224,
        output_stride: int | None = None,
        cut: int = 0,
        head: Head = "moments",
        selectivity: float = 1.2,
        shape: ShapeKind = "rectangle",
    ) -> None:
        super().__init__(classes)
        self.keep_settings(locals())
        self.kind = shape
        model = create_timm_model(backbone, image_size, pretrained, output_stride, cut)
        self.backbone = Backbone(model, image_size, frozen)
        self.preprocessing = self.backbone.preprocessing
        channels = self.backbone.channels
        if head == "moments" and self.backbone.side < 2:
            raise HeatboxError(
                "head 'moments' needs a feature map of at least 2x2, got 1x1: "
                "increase image_size or cut"
            )
        self.head = (
            MomentHead(channels, shape, selectivity)
            if head == "moments"
            else PooledHead(channels, shape)
        )
        self.classifier = self.freeze_classifier(classifier)

    def encode(self, images: Tensor, for_training: bool = False) -> Tensor:
        return self.backbone(images)

    def encoder_key(self, for_training: bool) -> object | None:
        return self.backbone.key(*(self.settings[n] for n in ("backbone", "output_stride", "cut")))

    def detect(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):  # bf16 would quantize the shapes
            return cast(Tensor, self.head(features.float()))

    def classify(self, pixels: Tensor) -> Tensor:
        """Return logits; in fp32 if `pixels` needs gradients, which have 40% error in bf16."""
        full_precision = torch.autocast(pixels.device.type, enabled=False)
        with full_precision if pixels.requires_grad else nullcontext():
            return cast(Tensor, self.classifier.module.classify(pixels).float())

    def resize_for_classifier(self, images: Tensor) -> Tensor:
        return resize_images(images, self.classifier.module.preprocessing.size)

    def split(self, pixels: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Return foreground and background images. Masked pixels have the mean color."""
        fill = self.classifier.module.backbone.mean
        inside = (pixels - fill) * masks
        return fill + inside, pixels - inside

    def predict(self, features: Tensor, images: Tensor | None) -> Prediction:
        assert images is not None
        coefficients = self.detect(features)
        if not coefficients.isfinite().all():
            raise HeatboxError("the detector's output is not finite: its weights have diverged")
        shapes = [Shape(self.kind, *row) for row in coefficients.tolist()]
        logits = self.classify(self.resize_for_classifier(images))
        return Prediction(logits, None, self.rule, multilabel=False, shapes=shapes)
