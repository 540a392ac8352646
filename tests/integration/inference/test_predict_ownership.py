"""`predict` replaces its own earlier outputs, and no other file."""

import json
import os
from pathlib import Path

import pytest

from heatbox.inference.predictor import Predictor
from heatbox.io.locks import lock_directory
from tests.helpers.commands import run_command, run_expecting_error
from tests.helpers.fakes import write_lines
from tests.helpers.predicting import (
    ALL_OUTPUTS,
    read_predictions,
    read_tree,
    write_images,
    write_model,
)

OUTPUT_DIRECTORY = Path("out")
MASK = "masks/00.png.0.mask.png"
OUTPUTS = ["predictions.json", MASK, "maps/00.png.0.npy", "pictures/00.png.overlay.jpg"]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(Path("images"), 2)
    return (
        "predict",
        write_model(Path("model.ckpt")),
        "images",
        "--out",
        OUTPUT_DIRECTORY,
        *ALL_OUTPUTS,
    )


def assert_rejected_before_inference(command, name, monkeypatch):
    before = read_tree(OUTPUT_DIRECTORY)
    with monkeypatch.context() as patch:
        patch.delattr(Predictor, "stream")
        assert f"{OUTPUT_DIRECTORY / name} is not as heatbox wrote it" in run_expecting_error(
            *command
        )
    assert read_tree(OUTPUT_DIRECTORY) == before


def remove_digests():
    """Imitate heatbox 0.4.0, which wrote predictions.json last, and digests only for exports."""
    for path in OUTPUT_DIRECTORY.glob(".predictions.*"):
        path.unlink()
    (OUTPUT_DIRECTORY / "predictions.json").touch()


@pytest.mark.parametrize("name", [*OUTPUTS, "predictions.partial.json", "masks"])
def test_foreign_file_is_rejected(command, name, monkeypatch):
    write_lines(OUTPUT_DIRECTORY / name, "[]")
    assert_rejected_before_inference(command, name, monkeypatch)


@pytest.mark.parametrize("name", OUTPUTS)
def test_edited_file_is_rejected(command, name, monkeypatch):
    run_command(*command)
    (OUTPUT_DIRECTORY / name).write_bytes(
        (OUTPUT_DIRECTORY / name).read_bytes().replace(b"1", b"2")
    )
    assert_rejected_before_inference(command, name, monkeypatch)
    assert_rejected_before_inference((*command, "--save", "none"), name, monkeypatch)


def test_file_edited_during_inference_is_preserved(command, monkeypatch):
    run_command(*command)
    stream = Predictor.stream

    def edit_and_stream(*arguments):
        write_lines(OUTPUT_DIRECTORY / "predictions.json", "edited")
        return stream(*arguments)

    monkeypatch.setattr(Predictor, "stream", edit_and_stream)
    assert "predictions.json is not as" in run_expecting_error(*command)
    assert (OUTPUT_DIRECTORY / "predictions.json").read_text() == "edited\n"


def test_stale_outputs_are_deleted(command):
    run_command(*command, "--top", 2)
    complete = read_tree(OUTPUT_DIRECTORY)
    corrupt_image = write_lines(Path("images/broken.png"), "text")
    run_expecting_error(*command)
    assert complete.items() <= read_tree(OUTPUT_DIRECTORY).items()
    assert (OUTPUT_DIRECTORY / "masks.partial/00.png.0.mask.png").exists()
    corrupt_image.unlink()
    Path("images/01.png").unlink()
    for directory in (OUTPUT_DIRECTORY, Path("expected")):
        write_lines(directory / "masks/notes.txt", "the user's")
        run_command(*command, "--save", "masks", "--out", directory)
    assert read_tree(OUTPUT_DIRECTORY) == read_tree(Path("expected"))
    assert sorted(os.listdir(OUTPUT_DIRECTORY / "masks")) == ["00.png.0.mask.png", "notes.txt"]


def test_locked_directory_is_rejected(command):
    with lock_directory(OUTPUT_DIRECTORY):
        assert "in use" in run_expecting_error(*command)
        assert read_tree(OUTPUT_DIRECTORY) == {}


def test_output_given_as_input_is_preserved(command):
    run_command(*command)
    assert "earlier output" in run_expecting_error(
        "predict", "model.ckpt", OUTPUT_DIRECTORY / MASK, "--out", OUTPUT_DIRECTORY
    )
    assert (OUTPUT_DIRECTORY / MASK).exists()


def test_output_directory_may_be_input_directory(command):
    for _ in range(2):
        run_command(*command, "--out", "images")
        assert len(read_predictions(Path("images"))) == 2


def test_results_without_digests_are_backed_up(command):
    run_command(*command, "--top", 2)
    remove_digests()
    before = read_tree(OUTPUT_DIRECTORY)
    corrupt_image = write_lines(Path("images/broken.png"), "text")
    assert "broken.png" in run_expecting_error(*command, "--threshold", 0.7)
    assert before.items() <= read_tree(OUTPUT_DIRECTORY).items()
    corrupt_image.unlink()
    run_command(*command)
    run_command(*command, "--out", "expected")
    after = read_tree(OUTPUT_DIRECTORY)
    assert all(after[f".backup/{name}"] == before[name] for name in OUTPUTS)
    current = {name: content for name, content in after.items() if ".backup" not in name}
    assert current == read_tree(Path("expected"))


def test_edited_results_without_digests_are_rejected(command, monkeypatch):
    run_command(*command)
    remove_digests()
    edit_time = (OUTPUT_DIRECTORY / "predictions.json").stat().st_mtime + 60
    os.utime(OUTPUT_DIRECTORY / MASK, (edit_time, edit_time))
    assert_rejected_before_inference(command, MASK, monkeypatch)
    write_lines(
        OUTPUT_DIRECTORY / "predictions.json",
        json.dumps(read_predictions(OUTPUT_DIRECTORY), indent=2),
    )
    assert_rejected_before_inference(command, "predictions.json", monkeypatch)
