"""Loads a trained network from a run directory, a checkpoint file or a model name."""

import os
from pathlib import Path

import timm

from heatbox.checkpoint.serialization import ForeignCheckpointError, load_module
from heatbox.errors import HeatboxError, format_suggestion
from heatbox.networks import BagNetwork, CamNetwork, Network
from heatbox.networks.bagnet_weights import NAMES as BAGNETS
from heatbox.networks.gcnet import Classifier
from heatbox.networks.timm_classifier import TimmClassifier, get_imagenet_classes, get_input_size
from heatbox.records import Classes


def is_timm_name(model: str) -> bool:
    """Return whether `model` is a timm name. Raises `HeatboxError` if it is no known model."""
    if Path(model).expanduser().exists() or model in BAGNETS:
        return False
    if not timm.is_model(model):
        hint = format_suggestion(model, [*timm.list_pretrained(), *BAGNETS])
        raise HeatboxError(f"{model} is not a run directory, a checkpoint or a timm model.{hint}")
    return True


def load_network(model: str | os.PathLike[str]) -> Network:
    name, path = os.fspath(model), Path(model).expanduser()
    if is_timm_name(name):
        return CamNetwork(
            get_imagenet_classes(name), name, head="stock", image_size=get_input_size(name)
        )
    if not path.exists():
        return BagNetwork.from_released(name)
    try:
        return load_module(path, Network, "a network that reads images")  # type: ignore[type-abstract]
    except ForeignCheckpointError:
        return BagNetwork.from_released(str(path))


def load_classifier(model: str, classes: Classes) -> Classifier:
    """Return a CAM run's network or a pretrained timm classifier, for the data's `classes`."""
    if is_timm_name(model):
        return TimmClassifier(classes, model)
    return load_cam_classifier(model, classes)


def load_cam_classifier(model: str, classes: Classes) -> CamNetwork:
    """Like `load_classifier`, but the result also computes maps."""
    if is_timm_name(model):
        size = get_input_size(model)
        return CamNetwork(classes, model, head="stock", image_size=size, positive_weights=True)
    network = load_module(Path(model).expanduser(), CamNetwork, "a CAM classifier")
    network.classes.validate_match(classes, f"the classifier {model}")
    return network
