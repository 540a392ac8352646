"""BagNet's architecture, released weights and evidence, and the bag of features."""

import json
import shutil
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from heatbox import evidence as evidence_module
from heatbox import load
from heatbox.errors import HeatboxError
from heatbox.evidence import Evidence, signed_overlay
from heatbox.networks import BagNetwork, BagOfFeaturesNetwork, bagnet_weights
from heatbox.networks.bagnet_backbone import BagNetBackbone
from heatbox.records import Classes
from tests.helpers import fakes
from tests.helpers.commands import (
    SHARED_DIRECTORY,
    read_metrics,
    requires_shared_data,
    run_command,
    run_expecting_error,
)

CLASSES = Classes(*[("a", "b", "c")] * 2)
PATCHES = pytest.mark.parametrize("patch", [9, 17, 33])


def create_small_bagnet(patch, size=64):
    """Return a small BagNet with random batch norm parameters, since defaults could mask errors."""
    torch.manual_seed(patch)
    network = BagNetwork(
        CLASSES, patch, image_size=size, widths=(4, 6, 8, 8), depths=(2, 1, 2, 2), expansion=2
    )
    for name, tensor in network.state_dict().items():
        if "bn" in name and tensor.is_floating_point():
            tensor.add_(0.3 * torch.rand_like(tensor))
    return network.eval()


def make_noise_image(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


def to_batch(*images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def released_path(tmp_path_factory):
    """Return the path of random weights in the format of the authors' BagNet-17 file."""
    state = BagNetBackbone(17, (64, 128, 256, 512), (3, 4, 6, 3), 4).state_dict()
    state |= {"fc.weight": torch.randn(1000, 2048) / 1e4, "fc.bias": torch.eye(1000)[217] * 1e3}
    path = tmp_path_factory.mktemp("released") / "bagnet16-105524de.pth.tar"
    state = {name: value for name, value in state.items() if "num_batches" not in name}
    torch.save(state, path, _use_new_zipfile_serialization=False)
    return path


@requires_shared_data
@PATCHES
def test_logits_match_reference_implementation(patch, tmp_path):
    expected = json.loads((SHARED_DIRECTORY / "golden/bagnet/expected.json").read_text())[
        f"bagnet{patch}"
    ]
    state = {}
    for name, shape in expected["shapes"].items():
        u = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        near_one = name.endswith(("weight", "running_var"))
        value = u * (3 / np.prod(shape[1:])) ** 0.5 if len(shape) > 1 else near_one + 0.1 * u
        state[name] = torch.tensor(value).float()
    torch.save(state, tmp_path / "weights.pth.tar")
    network = BagNetwork.from_released(str(tmp_path / "weights.pth.tar")).eval()
    pixels = torch.tensor(np.random.RandomState(0).uniform(-2, 2, (1, 3, 65, 65))).float()
    with torch.no_grad():
        features = network.backbone.model(pixels)
        logits, cells = (
            network.logits(features)[0, :10],
            network.compute_patch_logits(features)[0, 0],
        )
    np.testing.assert_allclose(logits, expected["logits_first_10"], atol=1e-4)
    np.testing.assert_allclose(cells, expected["class_0_patch_logits"], atol=1e-4)


@PATCHES
def test_receptive_field_equals_patch(patch):
    pixels = torch.randn(8, 3, 70, 90, requires_grad=True)
    create_small_bagnet(patch).backbone.model(pixels)[:, :, 2, 3].sum().backward()
    rows, columns = pixels.grad.abs().sum((0, 1)).nonzero().T
    bounds = [int(end) for axis in (rows, columns) for end in (axis.min(), axis.max() + 1)]
    assert bounds == [16, 16 + patch, 24, 24 + patch]


@PATCHES
def test_image_logits_equal_mean_of_patch_logits(patch, monkeypatch):
    monkeypatch.setattr(evidence_module, "_TILE_SHAPE", (12, 16))
    network, image = create_small_bagnet(patch), make_noise_image(60, 91)
    corners = np.ndindex((60 - patch) // 8 + 1, (91 - patch) // 8 + 1)
    crops = [image[8 * i : 8 * i + patch, 8 * j : 8 * j + patch] for i, j in corners]
    with torch.no_grad():
        patch_logits, image_logits = (
            network.classify(to_batch(*crops)),
            network.classify(to_batch(image))[0],
        )
    torch.testing.assert_close(patch_logits.mean(0), image_logits, atol=1e-4, rtol=1e-4)
    cells = Evidence(network, exact=True).patches(image)
    np.testing.assert_allclose(cells.reshape(3, -1).T, patch_logits, atol=1e-4, rtol=1e-4)


@PATCHES
def test_pixel_evidence_matches_sliding_window(patch, monkeypatch):
    monkeypatch.setattr(evidence_module, "_TILE_SHAPE", (16, 20))
    network, image = create_small_bagnet(patch), make_noise_image(35, 45)
    padded = torch.nn.functional.pad(network.backbone.normalize(to_batch(image)), [patch // 2] * 4)
    crops = [padded[0, :, y : y + patch, x : x + patch] for y, x in np.ndindex(35, 45)]
    with torch.no_grad():
        expected = network.logits(network.backbone.model(torch.stack(crops)))[:, 1].view(35, 45)
    assert expected.std() > 0.01
    actual = Evidence(network, exact=True).pixels(image, "b")
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def test_heatmap_cell_maps_to_patch_center():
    cells = torch.zeros(1, 1, 9, 9)
    cells[0, 0, 1, 6] = 1
    heatmap = create_small_bagnet(33, size=100).resample_to_image(cells, 100)[0, 0]
    assert divmod(int(heatmap.argmax()), 100) == (8 + 16, 48 + 16)


def test_signed_overlay_colors_by_sign():
    signs = np.array([[1, 0, -1]], np.float32)
    red, gray, blue = np.asarray(signed_overlay(Image.new("RGB", (3, 1)), signs))[0].tolist()
    assert red[0] > red[2]
    assert len(set(gray)) == 1
    assert blue[2] > blue[0]


def test_input_size_is_validated_against_patch_size():
    network, image = create_small_bagnet(33), to_batch(make_noise_image(33, 33))
    assert network.classify(image).shape == (1, 3)
    with pytest.raises(HeatboxError, match="single patch"):
        network.train().classify(image)
    with pytest.raises(HeatboxError, match="at least 33x33, got 40x32"):
        Evidence(network).pixels(make_noise_image(32, 40), 0)
    options = ("--model.image_size", 16, "--trainer.fast_dev_run", "true")
    options += ("--data.train_images", 4, "--data.val_images", 2)
    assert "at least 17x17" in run_expecting_error("fit", "--config", "bagnet/scenes", *options)


def test_released_weights_load_by_name_and_path(released_path, cache, monkeypatch, tmp_path):
    monkeypatch.setattr(bagnet_weights, "WEIGHTS_URL", f"{released_path.parent.as_uri()}/")
    assert load("bagnet17")(make_noise_image(40, 50)).objects[0].label == "English springer"
    assert load(released_path)(make_noise_image(40, 50)).objects[0].label == "English springer"
    with pytest.raises(HeatboxError, match="If you have bagnet8"):
        load("bagnet9")
    root = fakes.write_imagenet(tmp_path / "imagenet", "sorted", "mapping")
    fit = ("fit", "--config", "bagnet/imagenet_released", "--data.root", root)
    fit += ("--model.image_size", 40, "--model.weights", released_path)
    fit += ("--run_dir", tmp_path / "run", "--trainer.logger", "false")
    assert f"patch must be 17 to load {released_path}, got 33" in run_expecting_error(*fit)
    run_command(*fit, "--model.patch", 17)
    run_command("test", "--run_dir", tmp_path / "run")
    assert read_metrics(tmp_path / "run")["test/top1"] == pytest.approx(1 / 3)


def test_load_distinguishes_released_weights_from_other_files(trained, tmp_path):
    torch.save({"conv1.weight": torch.zeros(1)}, tmp_path / "other.pth")
    with pytest.raises(HeatboxError, match=r"other\.pth is not a heatbox checkpoint or a BagNet"):
        load(tmp_path / "other.pth")
    checkpoint = shutil.copy(trained / "checkpoints/best.ckpt", tmp_path / "own.pth")
    assert len(load(checkpoint).network.classes) == 6


def test_descriptors_encode_orientation_and_ignore_contrast():
    network = BagOfFeaturesNetwork(CLASSES, 32, 16, 2)
    ramp = torch.arange(32.0).expand(1, 3, 32, 32) * 8
    for rotation_count, direction in enumerate((0, 6, 4, 2)):
        cells = network.compute_descriptors(ramp.rot90(rotation_count, (2, 3)))
        assert cells.shape == (1, 5, 5, 128)
        assert set((cells[0, 2, 2] > 0.01).nonzero().flatten().tolist()) == set(
            range(16 * direction, 16 * direction + 16)
        )
    image = to_batch(make_noise_image(32, 32)).float()
    assert (
        torch.cosine_similarity(*map(network.compute_descriptors, (image, image / 2)), -1).min()
        > 0.999
    )


def test_vocabulary_converges_to_cluster_means():
    torch.manual_seed(0)
    network, centers = BagOfFeaturesNetwork(CLASSES, 32, 16, 3), torch.eye(128)[:3]
    points = centers.repeat(200, 1) + 0.02 * torch.randn(600, 128)
    for chunk in points.split(60):
        network.observe(chunk)
    torch.testing.assert_close(network.vocabulary, points.view(200, 3, 128).mean(0))
