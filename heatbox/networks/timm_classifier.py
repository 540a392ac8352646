"""A timm classifier's pretrained head and its classes."""

from copy import deepcopy
from typing import Any

import torch
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from heatbox.errors import HeatboxError
from heatbox.networks.backbone import Backbone, create_timm_model, get_pretrained_config
from heatbox.networks.base import SerializableModule
from heatbox.records import Classes


def get_imagenet_classes(name: str) -> Classes:
    """Return the ImageNet classes of a timm classifier, in the order of its outputs."""
    subset = infer_imagenet_subset(get_pretrained_config(name))
    if subset is None:
        raise HeatboxError(f"{name} has no ImageNet classifier; train a head on it with `fit`")
    info = ImageNetInfo(subset)
    names = (description.split(",")[0] for description in info.label_descriptions())
    return Classes(tuple(info.label_names()), tuple(names))


def get_input_size(name: str) -> int:
    return int(get_pretrained_config(name)["input_size"][-1])


def match_class_indices(
    model_classes: Classes, data_classes: Classes, source: str, advice: str = ""
) -> list[int]:
    """Return the model's output index for each of `data_classes`, matched by id."""
    indices = {class_id: index for index, class_id in enumerate(model_classes.ids)}
    if unknown := [class_id for class_id in data_classes.ids if class_id not in indices]:
        raise HeatboxError(f"{source} does not know the class {unknown[0]!r}{advice}")
    return [indices[class_id] for class_id in data_classes.ids]


def match_imagenet_indices(name: str, classes: Classes, title: str | None = None) -> list[int]:
    source = f"the pretrained head of {title or name}"
    advice = ", because it goes by WordNet ids; train a new head with --model.head linear"
    return match_class_indices(get_imagenet_classes(name), classes, source, advice)


class TimmClassifier(SerializableModule):
    """Any timm ImageNet classifier, frozen, restricted to the data's classes. It has no maps."""

    def __init__(self, classes: Classes, backbone: str, pretrained: bool = True) -> None:
        super().__init__()
        self.classes, self.settings = classes, {"backbone": backbone, "pretrained": False}
        self._class_indices, size = (
            match_imagenet_indices(backbone, classes),
            get_input_size(backbone),
        )
        model = create_timm_model(backbone, size, pretrained)
        self.backbone = Backbone(model, size, frozen=True, keep_head=True)
        self.preprocessing = self.backbone.preprocessing

    def classify(self, pixels: Tensor) -> Tensor:
        return self.backbone(pixels)[:, self._class_indices, 0, 0]


class PretrainedHead:
    """The classifier as one linear layer, with a layer norm before it (ConvNeXt) fused in.

    The norm's division by each image's standard deviation remains, and uses `epsilon`.
    """

    def __init__(self, model: Any) -> None:
        self._model = deepcopy(model).eval()
        norm = getattr(getattr(model, "head", None), "norm", getattr(model, "fc_norm", None))
        self._norm = norm if isinstance(norm, nn.LayerNorm) else None
        self.epsilon = self._norm.eps if self._norm else None

    @torch.no_grad()
    def to_linear(self, pooled: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return weight and bias, if on `pooled` they reproduce the model's logits for `pixels`."""
        layer = self._model.get_classifier()
        if not isinstance(layer, nn.Linear | nn.Conv2d):
            return None
        if layer.weight[0].numel() != pooled.shape[1]:
            return None
        weight = layer.weight.flatten(1)
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias
        if self._norm:
            bias = bias + weight @ self._norm.bias
            weight = weight * self._norm.weight
            weight = weight - weight.mean(1, keepdim=True)
        logits = self._model(pixels)
        is_exact = (pooled @ weight.T + bias - logits).norm() <= 1e-3 * logits.norm()
        return (weight, bias) if is_exact else None
