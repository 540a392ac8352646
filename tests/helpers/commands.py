"""Runs heatbox commands as a user does, and reads their outputs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from wandb.util import get_core_path

from heatbox_cli.config.recipes import list_recipes
from heatbox_cli.main import main
from tests.helpers.fork_server import ForkedProcess

ROOT = Path(__file__).resolve().parents[2]
SHARED_DIRECTORY = ROOT.parent / "shared"
TRAIN_COMMAND = [sys.executable, str(ROOT / "train.py")]
DINO = "vit_small_patch14_reg4_dinov2.lvd142m"
MOBILENET = "mobilenetv3_large_100.ra_in1k"
TINY = "overlays/tiny"
SYNTHETIC_RECIPES = [name for name in list_recipes() if name.endswith(("/scenes", "/glyphs"))]
# Options for a fit that takes under a second and learns nothing.
MINIMAL = (
    "--model.backbone", "test_resnet", "--model.pretrained", "false", "--model.image_size", "32",
    "--model.output_stride", "null", "--model.cut", "1", "--data.batch_size", "4",
    "--trainer.max_epochs", "1", "--trainer.accelerator", "cpu", "--pictures.count", "2",
)  # fmt: skip
FEW_SCENES = ("--data.train_images", "16", "--data.val_images", "6", "--data.test_images", "5")
FEW_GLYPHS = (
    "--data.train_characters", "60", "--data.val_characters", "8", "--data.test_characters", "10",
    "--data.drawings", "10", "--data.epoch_episodes", "40", "--data.val_episodes", "11",
    "--data.test_episodes", "21", "--data.batch_size", "64", "--pictures.count", "4",
)  # fmt: skip
MINIMAL_SCENES = ("--config", "cam/scenes", *MINIMAL, *FEW_SCENES)

requires_shared_data = pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason="needs the samples in ../shared"
)


def require_download(name):
    """Skip only if the hub is unreachable. Any other failure to load `name` fails the test."""
    repository = timm.get_pretrained_cfg(name).hf_hub_id
    try:
        hf_hub_download(repository, "model.safetensors")
    except LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, httpx2.TransportError | OfflineModeIsEnabled):
            raise
        pytest.skip(f"{name} is not cached, and the hub is unreachable: {error.__cause__}")


def run_command(*arguments):
    try:
        main([str(argument) for argument in arguments])
    finally:
        os.environ.pop("WANDB_SERVICE", None)  # or subprocesses would share this one's W&B service


def run_expecting_error(*arguments):
    """Return the error message of a command that must fail."""
    with pytest.raises(SystemExit) as stop:
        run_command(*arguments)
    message = stop.value.code
    assert isinstance(message, str)
    assert "Traceback" not in message
    assert max(map(len, message.splitlines())) < 900
    return message


def _create_process(arguments, program, stdout, options):
    command = [*map(str, program or TRAIN_COMMAND), *map(str, arguments)]
    if program is None and sys.platform == "linux":
        return ForkedProcess(command, stdout, **options)
    return subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True, **options)


def start_process(*arguments, program=None, **options):
    """Start a process whose stderr is a pipe, and whose stdout is discarded.

    Args:
        program: The command prefix. By default, heatbox is forked from a preloaded server. Pass
            the command itself for a new interpreter, if the test depends on import-time effects.
        options: `cwd` and `env`, as for `subprocess.Popen`.
    """
    return _create_process(arguments, program, subprocess.DEVNULL, options)


def run_subprocess(*arguments, program=None, **options):
    """Run a process as `start_process` does, assert that it succeeds, and return its stdout."""
    process = _create_process(arguments, program, subprocess.PIPE, options)
    try:
        stdout, stderr = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, stderr[-3000:]
    return stdout


def read_metrics(run):
    return json.loads((run / "metrics.json").read_text())


def run_analysis(name, run, *options):
    run_command("analyze", name, "--run_dir", run, *options)
    return json.loads((run / f"analyses/{name}.json").read_text())


def snapshot_directory(directory):
    """Map each file below `directory`, except W&B's, to its bytes."""
    paths = (path for path in directory.rglob("*") if path.is_file() and "wandb" not in path.parts)
    return {path: path.read_bytes() for path in paths}


def read_wandb_records(run, kind):
    """Return the records of type `kind` in a run's offline W&B logs, oldest first."""
    # What `wandb leet inspect` runs, without the second that W&B's Python CLI takes to start.
    inspector = [get_core_path(), "leet", "inspect", "--no-observability", "--json"]
    records = []
    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        output = run_subprocess("--run-file", path, path.parents[1], program=inspector)
        records += map(json.loads, output.splitlines())
    return [record[kind] for record in records if record["type"] == kind]


def read_weights(run, name="last"):
    return torch.load(run / f"checkpoints/{name}.ckpt", weights_only=True)["state_dict"]


def assert_same_weights(run, expected_run):
    for name in ("last", "best"):
        actual, expected = read_weights(run, name), read_weights(expected_run, name)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate(timeout=60)[1][-3000:]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def interrupt_fit(arguments, run, signal):
    """Signal a `fit` once it has saved its first epoch, and return its exit status and stderr."""
    process = start_process(*arguments)
    wait_until((run / "checkpoints/last.ckpt").exists, process)
    process.send_signal(signal)
    stderr = process.communicate(timeout=120)[1]
    assert not (run / "metrics.json").exists()
    return process.returncode, stderr
