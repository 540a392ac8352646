"""`heatbox predict` and `heatbox.load` with a trained model."""

import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from heatbox import HeatboxError, load
from heatbox.data.synthetic.scenes import ScenesCatalog
from heatbox.io.images import decode_image
from tests.helpers import oracles
from tests.helpers.commands import (
    SHARED_DIRECTORY,
    require_download,
    requires_shared_data,
    run_command,
    run_expecting_error,
    run_subprocess,
    snapshot_directory,
)
from tests.helpers.fakes import write_lines, write_random_image
from tests.helpers.predicting import read_predictions


@pytest.fixture(scope="module")
def scenes():
    return ScenesCatalog({"test": 12}, seed=5).samples("test")


def test_boxes_use_original_pixels_after_exif_rotation(trained, scenes, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for sample in scenes:
        rotated = Image.open(sample.path).resize((480, 256)).rotate(90, expand=True)
        rotated.save(tmp_path / f"{sample.id}.jpg", exif=exif, quality=95)
    run_command(
        "predict", trained, tmp_path, "--out", tmp_path / "out", "--save", "pictures,maps,masks"
    )
    hit_count = 0
    for sample, entry in zip(scenes, read_predictions(tmp_path / "out"), strict=True):
        assert (entry["image"], entry["width"], entry["height"]) == (
            str(tmp_path / f"{sample.id}.jpg"),
            480,
            256,
        )
        expected_box = np.multiply(sample.instances[0].box, (3, 2, 3, 2))
        hit_count += oracles.compute_iou(entry["objects"][0]["box"], expected_box) >= 0.5
    assert hit_count >= 8
    name = f"{scenes[0].id}.jpg"
    assert Image.open(tmp_path / "out/pictures" / f"{name}.overlay.jpg").size == (480, 256)
    assert Image.open(tmp_path / "out/masks" / f"{name}.0.mask.png").size == (480, 256)
    assert np.load(tmp_path / "out/maps" / f"{name}.0.npy").max() == 1


def test_predictor_accepts_paths_images_and_arrays(trained, scenes):
    predictor, image = load(trained / "checkpoints/best.ckpt"), Image.open(scenes[0].path)
    expected = predictor(scenes[0].path).objects[0]
    results = predictor([scenes[1].path, image, np.asarray(image), np.asarray(image) / 255])[1:]
    for result in results:
        (item,) = result.objects
        assert item.label == expected.label
        assert (item.score, *item.box) == pytest.approx(
            (expected.score, *expected.box), abs=0.01, rel=0.03
        )
    with pytest.raises(HeatboxError, match=r"nowhere\.jpg"):
        predictor("nowhere.jpg")


def test_top_and_tight_loose_return_multiple_objects(trained, scenes, tmp_path):
    run_command("predict", trained, scenes[0].path, "--out", tmp_path, "--top", 9, "--save", "none")
    scores = [item["score"] for item in read_predictions(tmp_path)[0]["objects"]]
    assert (len(scores), scores) == (6, sorted(scores, reverse=True))
    assert not (tmp_path / "pictures").exists()
    run_command("predict", trained, scenes[0].path, "--out", tmp_path, "--tight_loose")
    tight, loose, *rest = read_predictions(tmp_path)[0]["objects"]
    assert (tight["label"], len(rest)) == (loose["label"], 3)
    assert loose["box"][2] - loose["box"][0] > tight["box"][2] - tight["box"][0]


def test_directory_input_keeps_duplicate_names_and_skips_non_images(trained, tmp_path):
    names = ["a/x.JPG", "a/x.png", "b/größe [1].webp", "b/x.JPG"]
    for name in names:
        write_random_image(tmp_path / name)
    write_lines(tmp_path / "a/._x.jpg", "")
    write_lines(tmp_path / "notes.txt", "")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    for _ in range(2):
        run_command("predict", trained, tmp_path, tmp_path / names[0], "--out", tmp_path / "out")
        assert [entry["image"] for entry in read_predictions(tmp_path / "out")] == [
            str(tmp_path / n) for n in names
        ]
    assert len(list((tmp_path / "out/pictures").rglob("*.jpg"))) == 4


def test_corrupt_image_preserves_other_and_earlier_results(trained, tmp_path):
    valid_image = write_random_image(tmp_path / "good.png")
    corrupt_image = write_lines(tmp_path / "bad.png", "text")
    output_directory = tmp_path / "out"
    assert "bad.png" in run_expecting_error(
        "predict", trained, corrupt_image, valid_image, "--out", output_directory
    )
    assert [entry["image"] for entry in read_predictions(output_directory)] == [str(valid_image)]
    before = snapshot_directory(output_directory)
    assert "gone.png does not exist" in run_expecting_error(
        "predict", trained, tmp_path / "gone.png", "--out", output_directory
    )
    assert "bad.png" in run_expecting_error(
        "predict", trained, corrupt_image, "--out", output_directory
    )
    assert snapshot_directory(output_directory) == before
    run_expecting_error(
        "predict",
        trained,
        corrupt_image,
        write_random_image(tmp_path / "other.png"),
        "--out",
        output_directory,
    )
    assert before.items() <= snapshot_directory(output_directory).items()
    assert "other.png" in (output_directory / "predictions.partial.json").read_text()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_load_rejects_invalid_model(trained, tmp_path):
    path = shutil.copy(trained / "checkpoints/best.ckpt", tmp_path / "model.ckpt")
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["heatbox"]["format_version"] += 1
    for content, expected_message in [
        (checkpoint, "newer heatbox"),
        ({}, "not a heatbox"),
        (Payload(tmp_path / "ran"), "more than weights"),
    ]:
        torch.save(content, path)
        with pytest.raises(HeatboxError, match=expected_message):
            load(path)
    assert not (tmp_path / "ran").exists()
    for model, expected_message in [
        (tmp_path, "no checkpoint"),
        ("runs/none", "not a run"),
        ("vit_small_patch14_dinov2", "no ImageNet"),
    ]:
        with pytest.raises(HeatboxError, match=expected_message):
            load(model)


def test_inference_imports_neither_lightning_nor_numba(trained, scenes):
    script = (
        "import sys, heatbox; heatbox.load(sys.argv[1])(sys.argv[2]).picture();"
        "print({'pytorch_lightning', 'callbacks', 'numba'} & set(sys.modules))"
    )
    assert (
        run_subprocess("-c", script, trained, scenes[0].path, program=[sys.executable]) == "set()\n"
    )


@requires_shared_data
def test_pretrained_classifier_handles_unusual_image_files(tmp_path):
    require_download("resnet18.a1_in1k")
    run_command(
        "predict", "resnet18.a1_in1k", SHARED_DIRECTORY / "data/user/oddities", "--out", tmp_path
    )
    entries = read_predictions(tmp_path)
    landscapes = [entry for entry in entries if "Landscape" in entry["image"]]
    assert (len(entries), len(landscapes)) == (19, 9)
    upright = np.asarray(Image.open(landscapes[1]["image"]), float)
    for entry in landscapes:
        assert (entry["width"], entry["height"]) == (1800, 1200)
        pixels = np.asarray(decode_image(entry["image"]).image)
        assert np.abs(pixels - upright).mean() < 6  # JPEG noise
    labels = {entry["image"].rpartition("/")[2]: entry["objects"][0]["label"] for entry in entries}
    assert labels["pil123p.png"] == labels["pil123rgba.png"] == "toucan"
