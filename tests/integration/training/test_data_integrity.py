"""Unreadable images, changed inputs, and evaluation on a checkpoint's own training images."""

import os
import shutil

import pytest
import timm
import torch

from heatbox.io import integrity
from heatbox.networks.backbone import Backbone
from tests.helpers import fakes
from tests.helpers.commands import MINIMAL, read_metrics, run_command, run_expecting_error

FIT = ("fit", "--config", "cam/folder", *MINIMAL, "--trainer.logger", "false")
FIT += ("--data.epoch_images", 0, "--data.val_fraction", 0.2, "--data.test_fraction", 0.2)


def write_photos(root, first_seed=0):
    for index in range(30):
        fakes.write_random_image(
            root / ("cat", "dog")[index % 2] / f"{index}.jpg", seed=first_seed + index
        )
    return root


def truncate(path):
    os.truncate(path, path.stat().st_size - 200)  # the header stays valid


def remove_recorded_digests(checkpoint_path):
    """Make a checkpoint like 0.4.0's."""
    checkpoint = torch.load(checkpoint_path, weights_only=True)
    del checkpoint["Folder"][integrity.IMAGE_DIGESTS]
    torch.save(checkpoint, checkpoint_path)


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


def test_every_unreadable_image_is_named_before_the_run_directory_exists(photos, tmp_path):
    arguments = (*FIT, "--data.root", photos, "--run_dir", tmp_path / "run")
    damaged_paths = [
        fakes.write_random_image(photos / "cat" / f"x{n}.jpg", seed=50 + n) for n in range(15)
    ]
    for path in damaged_paths[1:]:
        truncate(path)
    damaged_paths[0].write_text("not an image")
    with pytest.raises(SystemExit) as error:
        run_command(*arguments)
    assert [error.value.code.count(f"{path}:") for path in damaged_paths] == [1] * 15
    assert not (tmp_path / "run").exists()
    for path in damaged_paths:
        path.unlink()
    run_command(*arguments)
    assert (tmp_path / "run/checkpoints/best.ckpt").exists()


def test_unreadable_validation_mask_is_named_before_training(tmp_path):
    mask_path = fakes.write_voc(tmp_path) / "SegmentationClass/000011.png"
    mask_path.write_text("not an image")
    arguments = ("--config", "cam/voc_quick", *MINIMAL, "--data.root", tmp_path)
    assert "000011.png" in run_expecting_error("fit", *arguments, "--run_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_removing_and_adding_images_recomputes_only_the_new_features(
    photos, tmp_path, cache, monkeypatch
):
    for split, first_index in (("train", 0), ("val", 24)):
        for path in (photos / f"{('cat', 'dog')[n % 2]}/{n}.jpg" for n in range(first_index, 30)):
            if (int(path.stem) < 24) == (split == "train"):
                os.renames(path, tmp_path / "data" / split / path.parent.name / path.name)
    arguments = (*FIT, "--data.root", tmp_path / "data", "--data.test_fraction", 0)
    arguments += ("--trainer.max_epochs", 2)
    encoded_counts, forward = [], Backbone.forward

    def count_images(self, images):
        encoded_counts[-1] += int(images.flatten(1).any(1).sum())  # blank images only probe shapes
        return forward(self, images)

    def fit():
        encoded_counts.append(0)
        run_command(*arguments, "--run_dir", tmp_path / f"run{len(encoded_counts)}")

    monkeypatch.setattr(Backbone, "forward", count_images)
    fit()
    (tmp_path / "data/train/cat/0.jpg").unlink()
    (tmp_path / "data/val/cat/24.jpg").unlink()
    fit()
    fakes.write_random_image(tmp_path / "data/train/cat/00.jpg", seed=99)
    fit()
    assert encoded_counts == [2 * 24 + 6, 0, 2]  # two views of each training image


def test_verified_file_is_read_again_only_after_it_changes(photos, cache, monkeypatch):
    paths = [str(path) for path in sorted(photos.glob("*/*"))]
    monkeypatch.setattr(integrity, "_TIMESTAMP_RESOLUTION_NS", 0)
    digests, read_paths, read_bytes = integrity.verify_images(paths), [], integrity.read_bytes
    monkeypatch.setattr(integrity, "read_bytes", lambda p: read_paths.append(p) or read_bytes(p))
    stat = os.stat(paths[3])
    shutil.copyfile(paths[4], paths[3])
    os.utime(paths[3], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    digests[3] = digests[4]
    assert integrity.verify_images(paths).tolist() == digests.tolist()
    assert read_paths == [paths[3]]


@pytest.mark.parametrize("changed_input", ["image", "box", "weights"])
def test_finished_run_rejects_a_changed_input(tmp_path, changed_input):
    root, weights_path = fakes.write_cub(tmp_path), tmp_path / "weights.pth"
    torch.save(timm.create_model("test_resnet").state_dict(), weights_path)
    arguments = ("fit", "--config", "cam/cub", *MINIMAL, "--data.root", root, "--trainer.logger")
    arguments += ("false", "--model.weights", weights_path, "--run_dir", tmp_path / "run")
    run_command(*arguments)
    if changed_input == "image":
        fakes.write_random_image(root / "images/002.Blue_Jay/bird 5.jpg", seed=1000)
    elif changed_input == "box":
        path = root / "bounding_boxes.txt"
        path.write_text(path.read_text().replace("30.0", "31.0"))
    else:
        torch.save(timm.create_model("test_resnet").state_dict(), weights_path)
    changed_name = "model.weights" if changed_input == "weights" else "its images or labels"
    assert f"the content of {changed_name} has changed" in run_expecting_error(*arguments)


@pytest.fixture(scope="module")
def fitted_runs(tmp_path_factory):
    """`run` and `same_split` share a split. `other_split` has trained on their test images."""
    directory = tmp_path_factory.mktemp("leakage")
    photos = write_photos(directory / "photos")
    options = {
        "run": (),
        "same_split": ("--model.lr", 0.1),
        "other_split": ("--data.split_seed", 1),
    }
    for name, overrides in options.items():
        run_command(*FIT, "--data.root", photos, *overrides, "--run_dir", directory / name)
    return directory


@pytest.mark.parametrize("records_digests", [True, False])
@pytest.mark.parametrize("is_in_run_directory", [True, False])
def test_checkpoint_that_trained_on_the_test_images_is_rejected(
    fitted_runs, tmp_path, records_digests, is_in_run_directory
):
    run, paths = shutil.copytree(fitted_runs / "run", tmp_path / "run"), {}
    for name in ("same_split", "other_split"):
        paths[name] = shutil.copytree(fitted_runs / name, tmp_path / name) / "checkpoints/best.ckpt"
        if not records_digests:
            remove_recorded_digests(paths[name])
        if not is_in_run_directory:
            paths[name] = paths[name].rename(tmp_path / f"{name}.ckpt")
    is_verifiable = records_digests or is_in_run_directory
    message = run_expecting_error("test", "--run_dir", run, "--ckpt_path", paths["other_split"])
    assert ("was trained on" if is_verifiable else "does not record") in message
    assert "test/top1" not in read_metrics(run)
    if is_verifiable:
        run_command("test", "--run_dir", run, "--ckpt_path", paths["same_split"])
        assert "test/top1" in read_metrics(run)


@pytest.mark.parametrize("records_digests", [True, False])
def test_renamed_training_images_are_rejected_as_a_test_split(
    fitted_runs, tmp_path_factory, tmp_path, records_digests
):
    run = shutil.copytree(fitted_runs / "run", tmp_path_factory.mktemp("copy") / "run")
    if not records_digests:
        remove_recorded_digests(run / "checkpoints/best.ckpt")
    write_photos(tmp_path / "train", first_seed=100)
    for path in fitted_runs.glob("photos/*/*"):
        fakes.write_lines(tmp_path / "test" / path.parent.name / f"copy {path.name}").write_bytes(
            path.read_bytes()
        )
    message = run_expecting_error("test", "--run_dir", run, "--data.root", tmp_path)
    assert "was trained on 18 of these 30 test images" in message


def test_analyzed_checkpoint_is_checked_too(fitted_runs, tmp_path):
    path = shutil.copy(fitted_runs / "other_split/checkpoints/best.ckpt", tmp_path / "other.ckpt")
    arguments = ("analyze", "errors", fitted_runs / "run", path, "--out", tmp_path / "analyses")
    assert "other.ckpt was trained on" in run_expecting_error(*arguments)
