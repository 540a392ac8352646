"""BagNet: a linear classifier on the average of local patch features."""

from pathlib import Path
from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from heatbox.errors import HeatboxError
from heatbox.networks.backbone import Backbone
from heatbox.networks.bagnet_backbone import STRIDE, BagNetBackbone, PatchSize, validate_patch_size
from heatbox.networks.bagnet_weights import NAMES, download_weights, read_released_weights
from heatbox.networks.patch_classifier import PatchClassifier
from heatbox.networks.timm_classifier import get_imagenet_classes, match_imagenet_indices
from heatbox.records import Classes

Head = Literal["linear", "stock"]
StageValues = tuple[int, int, int, int]

WIDTHS, DEPTHS, EXPANSION = (64, 128, 256, 512), (3, 4, 6, 3), 4  # of the released models
_CLASS_SOURCE = "resnet50.a1_in1k"  # a timm model with the same ImageNet classes


class BagNetwork(PatchClassifier):
    """The network of `lightning_modules.BagNet`, which documents the arguments."""

    stride = STRIDE

    def __init__(
        self,
        classes: Classes,
        patch: PatchSize = 33,
        *,
        pretrained: bool | str = False,
        frozen: bool = False,
        image_size: int = 224,
        widths: StageValues = WIDTHS,
        depths: StageValues = DEPTHS,
        expansion: int = EXPANSION,
        head: Head = "linear",
    ) -> None:
        super().__init__(classes)
        self.keep_settings(locals())
        validate_patch_size(patch, image_size, image_size)
        self.patch, model = patch, BagNetBackbone(patch, widths, depths, expansion)
        self.classifier = nn.Linear(widths[-1] * expansion, len(classes))
        if pretrained:
            if (actual := (tuple(widths), tuple(depths), expansion)) != (WIDTHS, DEPTHS, EXPANSION):
                raise HeatboxError(
                    f"pretrained requires the default widths, depths and expansion, got {actual}"
                )
            path = pretrained if isinstance(pretrained, str) else download_weights(patch)
            self._load_weights(model, Path(path))
        self.backbone = Backbone(model, image_size, frozen)
        self.preprocessing = self.backbone.preprocessing

    @classmethod
    def from_released(cls, name: str) -> BagNetwork:
        """Return a pretrained ImageNet BagNet, by name or from the path of the authors' file."""
        patch = NAMES.get(name) or read_released_weights(Path(name))[1]
        classes = get_imagenet_classes(_CLASS_SOURCE)
        return cls(classes, patch, pretrained=name in NAMES or name, head="stock")

    def _load_weights(self, model: BagNetBackbone, path: Path) -> None:
        state, patch = read_released_weights(path)
        if patch != self.patch:
            raise HeatboxError(f"patch must be {patch} to load {path}, got {self.patch}")
        head = {name: state.pop(f"fc.{name}") for name in ("weight", "bias")}
        try:
            model.load_state_dict(state)
            if self.settings["head"] == "stock":
                rows = match_imagenet_indices(_CLASS_SOURCE, self.classes, f"BagNet-{patch}")
                self.classifier.load_state_dict({name: part[rows] for name, part in head.items()})
        except (RuntimeError, IndexError) as error:
            raise HeatboxError(f"{path} does not match BagNet-{patch}: {error}"[:400]) from error

    def encode(self, images: Tensor, for_training: bool = False) -> Tensor:
        features: Tensor = self.backbone(images)
        if for_training and self.backbone.frozen:  # training needs to cache only the average
            return features.mean((2, 3), keepdim=True, dtype=torch.float32)
        return features

    def encoder_key(self, for_training: bool) -> object | None:
        return self.backbone.key(self.backbone.name, for_training)

    def logits(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return cast(Tensor, self.classifier(features.mean((2, 3), dtype=torch.float32)))

    def compute_patch_logits(
        self, features: Tensor, labels: Tensor | slice = slice(None)
    ) -> Tensor:
        weight, bias = self.classifier.weight[labels], self.classifier.bias[labels]
        with torch.autocast(features.device.type, enabled=False):
            return conv2d(features.float(), weight[..., None, None], bias)
