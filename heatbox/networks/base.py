"""Base classes: the interface that data loading, checkpoints and inference use."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import isabstract, signature
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from heatbox.errors import HeatboxError
from heatbox.io.images import Preprocessing
from heatbox.maps import PAPER_RULE
from heatbox.networks.backbone import Backbone
from heatbox.ops.postprocessing import Postprocessor
from heatbox.records import Batch, Classes, MapFunction, Prediction

if TYPE_CHECKING:
    from heatbox.proposals import SelectiveSearch


class SerializableModule(nn.Module):
    """A module that a checkpoint rebuilds from its class name and its `settings`.

    `settings` must be plain data, and building from it must need no download. Defining a subclass
    with the name of one from another module raises `HeatboxError`.
    """

    by_name: ClassVar[dict[str, type[Any]]] = {}
    settings: dict[str, Any]

    def __init_subclass__(cls) -> None:
        if isabstract(cls):
            return
        registered = SerializableModule.by_name.get(cls.__name__, cls)
        if _get_source_file(registered) != _get_source_file(cls):
            raise HeatboxError(
                f"network class names must be unique, because checkpoints store them: got "
                f"{cls.__name__} in both {registered.__module__} and {cls.__module__}"
            )
        SerializableModule.by_name[cls.__name__] = cls

    def get_config(self) -> dict[str, Any]:
        return {"network": type(self).__name__, "settings": self.settings}

    @staticmethod
    def from_config(config: Mapping[str, Any], *arguments: Any) -> Any:
        """Build an untrained module from `get_config`'s result, with positional `arguments`."""
        if (name := config["network"]) not in SerializableModule.by_name:
            raise HeatboxError(
                f"the checkpoint's network is {name}, which is not heatbox's: in Python, import "
                "its module and then call heatbox.load"
            )
        module_class = SerializableModule.by_name[name]
        # A checkpoint must not cause a download or a file read, whatever its `pretrained` is.
        settings = config["settings"] | {"pretrained": False}
        if "pretrained" not in signature(module_class).parameters:
            del settings["pretrained"]  # 0.4.0 stored it for every network
        return module_class(*arguments, **settings)


def _get_source_file(module_class: type) -> str:
    """Not the module's name, because a script may also be imported, as a second module."""
    name = module_class.__module__
    return getattr(sys.modules.get(name), "__file__", None) or name


class FrozenModule(nn.Module):
    """Wraps a module with fixed weights, in evaluation mode."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = module.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)


class Network(SerializableModule, ABC):
    """An encoder, whose output can be cached when it is frozen, and a decoder.

    It is rebuilt as `cls(classes, **settings)`.
    """

    preprocessing: Preprocessing
    needs_pixels = False  # whether `predict` reads the images even when their features are cached
    trains_on_pixels = True  # with `needs_pixels`: whether training does too
    locates = True  # False if it only classifies
    has_threshold = True  # False if `rule` has no effect, so that `predict` can reject --threshold
    postprocessor_class = Postprocessor
    search: SelectiveSearch | None = None  # see `DetectionNetwork`

    def __init__(self, classes: Classes) -> None:
        super().__init__()
        self.classes = classes
        self.rule = PAPER_RULE
        self.class_threshold = 0.5  # multi-label: a class that scores above it is present

    @classmethod
    def get_setting_names(cls) -> list[str]:
        """Return the names of the constructor's parameters after `classes`."""
        return list(signature(cls).parameters)[1:]

    def keep_settings(self, arguments: Mapping[str, Any]) -> None:
        """Set `settings` from the constructor's `locals()`."""
        self.settings = {name: arguments[name] for name in self.get_setting_names()}
        if "pretrained" in self.settings:
            self.settings["pretrained"] = False

    def freeze_classifier(self, classifier: SerializableModule | Mapping[str, Any]) -> FrozenModule:
        """Freeze `classifier`, or one built from that config, and record it in `settings`."""
        module: Any = classifier
        if isinstance(classifier, Mapping):
            module = SerializableModule.from_config(classifier, self.classes)
        module.classes.validate_match(self.classes, "the classifier")
        self.classes = replace(self.classes, has_negatives=module.classes.has_negatives)
        module.backbone.freeze()
        self.settings["classifier"] = module.get_config()
        return FrozenModule(module)

    @abstractmethod
    def encode(self, images: Tensor, for_training: bool = False) -> Tensor:
        """Encode (B, 3, H, W) `images`; if `for_training`, only as much as the loss needs."""

    def decode(self, features: Tensor) -> Prediction:
        raise NotImplementedError

    def predict(self, features: Tensor, images: Tensor | None) -> Prediction:
        """A network that `needs_pixels` overrides this instead of `decode`."""
        return self.decode(features)

    def encoder_key(self, for_training: bool) -> object | None:
        """Return what determines `encode`'s result besides the image; None if trainable."""
        return None

    def freeze(self) -> None:
        """Disable gradients and switch to evaluation mode, for inference."""
        self.requires_grad_(False).eval()
        for backbone in self.modules():
            if isinstance(backbone, Backbone):
                backbone.freeze()

    def forward(self, images: Tensor) -> Prediction:
        """Predict from RGB `images`: uint8, of shape (B, 3, H, W).

        Raises:
            HeatboxError: `images` has another type, dtype or layout.
        """
        validate_images(images)
        return self.predict_pixels(images)

    def predict_pixels(self, pixels: Tensor) -> Prediction:
        """Predict without validation, from (B, 3, H, W) `pixels` of any dtype in [0, 255]."""
        return self.predict(self.encode(pixels), pixels)

    def predict_batch(self, batch: Batch) -> Prediction:
        """Predict for evaluation or inference, from the cached features if `batch` has them."""
        return self.predict(self.get_features(batch), batch.images)

    def get_features(self, batch: Batch) -> Tensor:
        if batch.features is not None:
            return batch.features
        assert batch.images is not None
        return self.encode(batch.images)

    def create_postprocessor(self) -> Postprocessor:
        """Return the default postprocessing, with the current `rule` and `class_threshold`."""
        return self.postprocessor_class(self.classes, self.rule, self.class_threshold, self.locates)


class DetectionNetwork(Network, ABC):
    """Scores the region proposals from `search`. Its training batches have ground truth boxes."""

    search: SelectiveSearch

    @abstractmethod
    def detect(
        self, features: Tensor, proposals: Tensor, known_labels: Sequence[Sequence[int]] = ()
    ) -> Prediction:
        """Detect among (B, n, 4) `proposals`: an image's `known_labels`, or else all classes."""

    def predict(self, features: Tensor, images: Tensor | None) -> Prediction:
        assert images is not None
        arrays = images.detach().permute(0, 2, 3, 1).byte().cpu().numpy()
        proposals = torch.from_numpy(
            np.stack([self.search.propose_padded(array) for array in arrays])
        )
        return self.detect(features, proposals.to(features.device))

    def predict_batch(self, batch: Batch) -> Prediction:
        assert batch.proposals is not None
        return self.detect(self.get_features(batch), batch.proposals, batch.known_labels)


def select_map_batch_size(device: torch.device) -> int:
    """On a CPU, the intermediate tensors of more maps exceed the processor's cache."""
    return 2 if device.type == "cpu" else 32


def split_map_function(compute_maps: MapFunction, device: torch.device) -> MapFunction:
    """Wrap `compute_maps` so that it receives at most `select_map_batch_size` pairs per call."""
    size = select_map_batch_size(device)
    return lambda image_indices, class_indices: torch.cat(
        list(map(compute_maps, image_indices.split(size), class_indices.split(size), strict=True))
    )


def validate_images(images: object) -> None:
    """Raise `HeatboxError` unless `images` is a uint8 tensor of shape (B, 3, H, W).

    All floating-point input is rejected: checking its range would synchronize the device.
    """
    if not isinstance(images, Tensor):
        received = type(images).__name__
    elif images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3:
        received = f"{images.dtype} of shape {tuple(images.shape)}"
    else:
        return
    raise HeatboxError(
        f"images must be an RGB torch.uint8 tensor of shape (B, 3, H, W), got {received}. "
        "The network scales and normalizes its input itself."
    )


def validate_minimum(minimum: int, **values: int) -> None:
    for name, value in values.items():
        if value < minimum:
            raise HeatboxError(f"{name} must be at least {minimum}, got {value}")


def validate_dropout(dropout: float) -> None:
    if not 0 <= dropout < 1:
        raise HeatboxError(f"dropout must be at least 0 and below 1, got {dropout}")


def resize_images(images: Tensor, size: int, mode: str = "bilinear") -> Tensor:
    """Resize (B, 3, H, W) `images` to `size` x `size`, as floats in [0, 255]."""
    if (size, size) == images.shape[-2:]:
        return images.float()
    return interpolate(images.float(), size, mode=mode, antialias=True).clamp(0, 255)
