"""Untrained models and helpers for the tests of `predict`."""

import json

import torch

from heatbox.checkpoint.serialization import write_network
from heatbox.networks import CamNetwork
from heatbox.records import Classes
from tests.helpers.fakes import write_random_image

ALL_OUTPUTS = ("--save", "pictures,maps,masks", "--format", "coco,voc,yolo")
TINY_BACKBONE = {"backbone": "test_resnet", "pretrained": False, "image_size": 64}


def write_model(path, names=("cat", "dog"), scores=None, seed=0, **class_options):
    """Write a seeded CAM checkpoint. With `scores`, a multi-label one that always returns them."""
    torch.manual_seed(seed)
    classes = Classes(names, names, scores is not None, **class_options)
    network = CamNetwork(classes, cut=1, **TINY_BACKBONE)
    with torch.no_grad():
        if scores is None:
            network.classifier.weight.normal_()
        else:
            network.classifier.bias.copy_(torch.tensor(scores).logit())
    write_network(network, path)
    return path


def write_images(directory, count):
    return [write_random_image(directory / f"{index:02}.png", seed=index) for index in range(count)]


def read_predictions(output_directory, name="predictions.json"):
    return json.loads((output_directory / name).read_text())


def read_labels(output_directory):
    entries = read_predictions(output_directory)
    return [[item["label"] for item in entry["objects"]] for entry in entries]


def read_tree(directory):
    """Map each path below `directory`, hidden ones included, to its bytes (None: a directory)."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
        if not path.name.startswith(".lock")
    }
