from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from heatbox.maps import PAPER_RULE
from heatbox.networks import (
    AffinityNetwork,
    BagOfFeaturesNetwork,
    CamNetwork,
    RefinedClassifier,
    VQANetwork,
)
from heatbox.ops.refinement import apply_closing
from heatbox.records import Batch, Classes, Prediction

CLASSES = Classes(("a", "b", "c"), ("a", "b", "c"))
VIT = {"backbone": "test_vit", "pretrained": False, "image_size": 128}
CNN = {"backbone": "test_resnet", "pretrained": False, "image_size": 128}
NETWORK_FACTORIES = {
    "affinity": lambda: AffinityNetwork(CLASSES, **VIT),
    "multilabel": lambda: AffinityNetwork(replace(CLASSES, multilabel=True), **VIT),
    "refined": lambda: RefinedClassifier(CLASSES, classifier=CamNetwork(CLASSES, **CNN), **VIT),
    "patches": lambda: BagOfFeaturesNetwork(CLASSES, words=8),
    "vqa": lambda: VQANetwork(CLASSES, words=["what"], **CNN),
    "gradcam": lambda: CamNetwork(CLASSES, map_source="gradcam", **CNN),
    "layercam": lambda: CamNetwork(
        CLASSES, map_source="layercam", map_layers=["layer1", "layer2"], **CNN
    ),
}


@pytest.mark.parametrize("name", NETWORK_FACTORIES)
def test_batched_maps_equal_single_image_maps(name):
    torch.manual_seed(0)
    network, images = NETWORK_FACTORIES[name](), torch.randint(256, (4, 3, 128, 128)).byte()
    network.freeze()
    for key, tensor in network.state_dict().items():
        if key.endswith(("classifier.weight", "vocabulary")):  # initially zero
            tensor.normal_()

    def predict(images):
        targets = torch.zeros(len(images), len(CLASSES))
        return network.predict_batch(Batch(targets, images, questions=["what"] * len(images)))

    image_indices, class_indices = [3, 0, 2, 3, 1, 3], [2, 1, 0, 0, 1, 1]
    actual = torch.stack(predict(images).get_evidence(image_indices, class_indices))
    pairs = zip(image_indices, class_indices, strict=True)
    expected = torch.stack([predict(images[i, None]).evidence(0, label) for i, label in pairs])
    tolerance = 2e-3 * float(expected.abs().max())  # ViT features are rounded to fp16
    assert (expected[0] - expected[3]).abs().max() > tolerance
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("count", "expected_sizes"), [(0, []), (5, [5]), (300, [256, 44])])
def test_get_evidence_calls_map_function_once_per_chunk(count, expected_sizes):
    sizes = []

    def compute_maps(image_indices, class_indices):
        sizes.append(len(image_indices))
        return (image_indices + 1000 * class_indices).view(-1, 1, 1)

    prediction = Prediction(torch.zeros(count, 2), compute_maps, PAPER_RULE, multilabel=False)
    maps = prediction.get_evidence(range(count), [1] * count)
    assert [int(class_map) for class_map in maps] == list(range(1000, 1000 + count))
    assert sizes == expected_sizes


@pytest.mark.parametrize(("gap", "kernel_size"), [(0, 1), (0.1, 5), (1, 41)])
def test_closing_matches_opencv(gap, kernel_size):
    maps = torch.randn(2, 40, 40, generator=torch.Generator().manual_seed(0))
    kernel = np.ones((kernel_size, kernel_size))
    expected = [cv2.morphologyEx(values, cv2.MORPH_CLOSE, kernel) for values in maps.numpy()]
    np.testing.assert_array_equal(apply_closing(maps, gap), expected)
