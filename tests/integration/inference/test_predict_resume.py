"""An interrupted `predict` continues, with the output of an uninterrupted command."""

import errno
import os
import shutil
import signal
from itertools import count
from pathlib import Path

import pytest

from heatbox.inference.predictor import Predictor
from tests.helpers.commands import run_command, run_expecting_error, start_process, wait_until
from tests.helpers.fakes import write_lines, write_random_image
from tests.helpers.predicting import ALL_OUTPUTS, read_tree, write_images, write_model


class BatchSpy:
    """Records the predicted images' names, and interrupts the batch after `image_limit` images."""

    def __init__(self):
        self.names, self.image_limit = [], None

    def interrupt_command(self, arguments, image_limit=4):
        self.names, self.image_limit = [], image_limit
        with pytest.raises(SystemExit) as stop:
            run_command(*arguments)
        assert stop.value.code == 128 + signal.SIGINT
        self.names, self.image_limit = [], None


@pytest.fixture
def spy(monkeypatch):
    spy, predict_batch = BatchSpy(), Predictor._predict

    def record_batch(self, prepared):
        if len(spy.names) == spy.image_limit:
            raise KeyboardInterrupt
        spy.names += [image.source.stem for image in prepared]
        return predict_batch(self, prepared)

    monkeypatch.setattr(Predictor, "_predict", record_batch)
    for module in ("heatbox.inference.predictor", "heatbox.export.batches"):
        monkeypatch.setattr(f"{module}.select_inference_batch_size", lambda _: 2)
    return spy


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Arguments without `--out`, for five images in the working directory."""
    monkeypatch.chdir(tmp_path)
    write_images(Path("images"), 5)
    return ("predict", write_model(Path("model.ckpt")), "images", *ALL_OUTPUTS)


def assert_output_is_uninterrupted(command):
    run_command(*command, "--out", "expected")
    assert read_tree(Path("out")) == read_tree(Path("expected"))


@pytest.mark.parametrize("has_earlier_results", [False, True])
def test_resume_predicts_only_remaining_images(command, spy, has_earlier_results):
    if has_earlier_results:
        run_command(*command, "--top", 2, "--out", "out")
    before = read_tree(Path("out"))
    spy.interrupt_command((*command, "--out", "out"))
    assert before.items() <= read_tree(Path("out")).items()
    run_command(*command, "--out", "out")
    assert spy.names == ["04"]
    assert_output_is_uninterrupted(command)


def truncate_journal():
    journal = Path("out/.predict/journal")
    journal.write_bytes(journal.read_bytes()[:-9])


def corrupt_journal():
    journal = Path("out/.predict/journal")
    journal.write_bytes(journal.read_bytes().replace(b'"width": 60', b'"width": 61', 1))


def replace_image():
    """Change the pixels and keep the modification time."""
    times = os.stat("images/01.png")
    write_random_image(Path("images/01.png"), seed=99)
    os.utime("images/01.png", ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "options", "expected_names"),
    [
        (truncate_journal, (), "02 03 04"),
        (corrupt_journal, (), "00 01 04"),
        (replace_image, (), "00 01 04"),
        (lambda: os.remove("out/masks/02.png.0.mask.png"), (), "02 03 04"),
        (lambda: os.remove("images/03.png"), (), "02 04"),
        (lambda: write_model(Path("model.ckpt"), seed=1), (), "00 01 02 03 04"),
        (lambda: None, ("--threshold", 0.6), "00 01 02 03 04"),
        (lambda: None, ("--min_score", 1), "00 01 02 03 04"),
        (lambda: None, ("--label", "cat"), "00 01 02 03 04"),
        (lambda: None, ("--save", "maps"), "00 01 02 03 04"),
        (lambda: None, ("--no_scores",), "04"),
    ],
)
def test_resume_recomputes_invalid_batches(command, spy, change, options, expected_names):
    spy.interrupt_command((*command, "--out", "out"))
    change()
    run_command(*command, *options, "--out", "out")
    assert spy.names == expected_names.split()
    assert_output_is_uninterrupted((*command, *options))


def test_resume_reports_earlier_failures(command, spy):
    write_lines(Path("images/00.png"), "text")
    spy.interrupt_command((*command, "--out", "out"), image_limit=3)
    message = run_expecting_error(*command, "--out", "out")
    assert spy.names == ["04"]
    assert message == run_expecting_error(*command, "--out", "expected")
    assert read_tree(Path("out")) == read_tree(Path("expected"))


def test_resume_preserves_mask_edited_after_interruption(command, spy):
    spy.interrupt_command((*command, "--out", "out"))
    mask = write_lines(Path("out/masks/00.png.0.mask.png"), "edited")
    assert str(mask) in run_expecting_error(*command, "--out", "out")
    assert (spy.names, mask.read_text()) == ([], "edited\n")


def test_resume_recovers_from_full_disk(command, spy, monkeypatch):
    write_bytes = Path.write_bytes

    def write_until_full(path, content):
        if path.name.startswith("03"):
            write_bytes(path, content[:20])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        assert "No space left" in run_expecting_error(*command, "--out", "out")
    spy.names.clear()
    run_command(*command, "--out", "out")
    assert spy.names == ["02", "03", "04"]
    assert_output_is_uninterrupted(command)


def test_resume_recovers_from_kill_at_every_rename(command, spy, monkeypatch):
    command = ("predict", "model.ckpt", "images/00.png", "--save", "masks", "--format", "voc")
    run_command(*command, "--top", 2, "--out", "earlier")
    run_command(*command, "--out", "expected")
    remaining_calls = 0

    def limit_calls(function):
        def call(path, *arguments, **options):
            nonlocal remaining_calls
            if ".lock" not in str(path) and (remaining_calls := remaining_calls - 1) < 0:
                raise KeyboardInterrupt  # also in cleanup code, which a kill would not run
            return function(path, *arguments, **options)

        return call

    for call_count in count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("earlier", "out")
        remaining_calls = call_count
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, limit_calls(getattr(os, name)))
            try:
                run_command(*command, "--out", "out")
                break
            except SystemExit:
                spy.names.clear()
        run_command(*command, "--out", "out")
        assert spy.names == []
        assert read_tree(Path("out")) == read_tree(Path("expected"))
    assert call_count >= 7


def test_resume_recovers_from_sigkill(command, capsys):
    write_images(Path("images"), 64)
    process = start_process(*command, "--out", "out")
    wait_until(Path("out/masks").exists, process)
    process.kill()
    process.communicate()
    assert not Path("out/predictions.json").exists()
    run_command(*command, "--out", "out")
    assert "Reused" in capsys.readouterr().out
    assert_output_is_uninterrupted(command)
