"""Training augmentation, as a pure function of an image and a seed."""

from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np

from heatbox.errors import HeatboxError, format_suggestion
from heatbox.io.images import Pixels

_CONVERSIONS = ("Normalize", "ToFloat", "FromFloat", "ToTensorV2", "ToTensor3D")


@dataclass
class Augmentation:
    """Resizes to `zoom` times `size`, crops `size` at random, and applies `transforms`."""

    size: int
    zoom: float = 1.0
    transforms: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.zoom < 1:
            raise HeatboxError(f"zoom must be at least 1, got {self.zoom}")
        if self.is_random:
            self._pipeline  # noqa: B018  a bad name should fail here, not in a worker

    @property
    def source_size(self) -> int:
        return round(self.size * self.zoom)

    @property
    def is_random(self) -> bool:
        return bool(self.transforms) or self.source_size > self.size

    def __call__(self, image: Pixels, seed: int) -> Pixels:
        if not self.is_random:
            return image
        # Compose has a generator of its own, which every worker and rank would otherwise share.
        self._pipeline.set_random_seed(seed)
        try:
            output: Pixels = self._pipeline(image=image)["image"]
        except Exception as error:  # each transform has its own
            raise HeatboxError(f"augment fails at size {self.size}: {error}") from error
        return np.broadcast_to(
            np.atleast_3d(output), (self.size, self.size, 3)
        )  # ToGray has 1 channel

    @cached_property
    def _pipeline(self) -> Any:
        crop = {"RandomCrop": {"height": self.size, "width": self.size}}
        resize = {"Resize": {"height": self.size, "width": self.size}}
        steps = [
            *_build_transforms(crop),
            *_build_transforms(self.transforms),
            *_build_transforms(resize),
        ]
        return _import_albumentations().Compose(steps)


def has_spatial_transform(transforms: dict[str, Any]) -> bool:
    """Return whether any transform, at any nesting depth, moves pixels."""
    steps = _build_transforms(transforms)
    for step in steps:
        steps += getattr(step, "transforms", [])
    return any(isinstance(step, _import_albumentations().DualTransform) for step in steps)


def _import_albumentations() -> Any:
    import albumentations  # slow to import, and only training needs it

    return albumentations


def _build_transforms(transforms: dict[str, Any]) -> list[Any]:
    albumentations, steps = _import_albumentations(), []
    for name, given_arguments in transforms.items():
        transform_class = _find_transform_class(name)
        try:
            arguments = dict(given_arguments or {})
            # An unknown argument would only warn, and not every transform takes `strict`.
            parameters = signature(transform_class).parameters
            if unknown := [argument for argument in arguments if argument not in parameters]:
                hint = format_suggestion(unknown[0], parameters)
                raise ValueError(f"it has no argument {unknown[0]}.{hint}")
            if issubclass(transform_class, albumentations.BaseCompose):
                arguments["transforms"] = _build_transforms(dict(arguments.get("transforms") or {}))
            step = transform_class(**arguments)
            _validate_inputs(step)
        except (TypeError, ValueError) as error:
            raise HeatboxError(f"augment: {name}: {' '.join(str(error).split())}") from error
        steps.append(step)
    return steps


def _find_transform_class(name: str) -> Any:
    albumentations = _import_albumentations()
    base_classes = (albumentations.BasicTransform, albumentations.BaseCompose)
    classes = {
        class_name: value
        for class_name, value in vars(albumentations).items()
        if isinstance(value, type) and issubclass(value, base_classes)
    }
    if name not in classes:
        raise HeatboxError(
            f"albumentations has no transform {name}.{format_suggestion(name, classes)}"
        )
    if name in _CONVERSIONS:
        raise HeatboxError(f"leave {name} out of augment: the network normalizes uint8 images")
    return classes[name]


def _validate_inputs(step: Any) -> None:
    """Reject a transform that would fail, or do nothing, when it gets an image alone."""
    inputs = set(getattr(step, "targets_as_params", ())) - {"image"}
    if isinstance(step, _import_albumentations().Transform3D):
        inputs = {"a volume"}
    elif isinstance(
        step,
        _import_albumentations().BBoxSafeRandomCrop
        | _import_albumentations().ConstrainedCoarseDropout,
    ):
        inputs = {"bboxes"}
    if inputs:
        raise ValueError(f"it needs {', '.join(sorted(inputs))}, and training has only the image")
