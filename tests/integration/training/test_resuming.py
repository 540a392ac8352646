"""Checkpoint selection, and resuming `fit` after signals and a full disk."""

import json
import os
import signal

import pytest
import torch

from heatbox.io.locks import lock_directory
from heatbox_cli.runs.run_directory import RunDirectory
from tests.helpers import fakes
from tests.helpers.commands import (
    MINIMAL,
    MINIMAL_SCENES,
    ROOT,
    assert_same_weights,
    read_metrics,
    read_wandb_records,
    read_weights,
    run_command,
    run_expecting_error,
    start_process,
)

# Workers, dropout and random crops each have RNG state that a checkpoint does not store.
FIT = (
    "fit", *MINIMAL_SCENES, "--trainer.max_epochs", 4, "--model.dropout", 0.3, "--data.zoom", 1.2,
    "--data.workers", 1, "--trainer.callbacks+=tests.helpers.spies.FaultInjector",
)  # fmt: skip


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted")
    run_command(*FIT, "--run_dir", run)
    return run


@pytest.mark.parametrize(
    ("fault", "expected_status"),
    [
        ("SIGTERM step 0", -signal.SIGTERM),
        ("SIGTERM validation 2", -signal.SIGTERM),
        ("SIGINT step 2", 128 + signal.SIGINT),
        ("SIGKILL between_best_and_last 1", -signal.SIGKILL),
        ("SIGKILL final_validation 4", -signal.SIGKILL),
        ("disk step 1", 1),
    ],
)
def test_resumed_fit_equals_uninterrupted_fit(uninterrupted_run, tmp_path, fault, expected_status):
    process = start_process(
        *FIT, "--run_dir", tmp_path, cwd=ROOT, env=os.environ | {"INJECTED_FAULT": f"{fault} 0"}
    )
    stderr = process.communicate(timeout=200)[1]
    assert process.returncode == expected_status, stderr
    assert "Traceback" not in stderr
    if fault.startswith("disk"):
        assert ".ckpt" in stderr
        assert torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["epoch"] == 0
    wandb_id = RunDirectory(tmp_path).state["wandb_id"]
    run_command(*FIT, "--run_dir", tmp_path)
    assert_same_weights(tmp_path, uninterrupted_run)
    assert read_metrics(tmp_path) == read_metrics(uninterrupted_run)
    assert RunDirectory(tmp_path).curves == RunDirectory(uninterrupted_run).curves
    # The names are offline-run-TIME-ID, with a further suffix if two start in the same second.
    assert {path.name.split("-")[3] for path in tmp_path.glob("wandb/offline-run-*")} == {wandb_id}
    assert not list(tmp_path.rglob("*.part"))


def test_last_checkpoint_advances_when_metric_worsens(tmp_path):
    spy = "--trainer.callbacks+=tests.helpers.spies.MetricDegrader"
    run_command("fit", *MINIMAL_SCENES, "--trainer.max_epochs", 3, spy, "--run_dir", tmp_path)
    paths = (tmp_path / f"checkpoints/{name}.ckpt" for name in ("best", "last"))
    assert [torch.load(path, weights_only=True)["global_step"] for path in paths] == [4, 12]


@pytest.mark.parametrize(
    ("option", "value", "expected_step"),
    [("check_val_every_n_epoch", 2, 12), ("max_steps", 7, 7), ("val_check_interval", 3, 12)],
)
def test_final_weights_are_validated_under_any_schedule(tmp_path, option, value, expected_step):
    # The latest checkpoint wins a tie.
    constant_monitor = ("--model.threshold", 0.5, "--checkpoints.monitor", "val/threshold")
    schedule = ("--trainer.max_epochs", 3, f"--trainer.{option}", value)
    run_command("fit", *MINIMAL_SCENES, *constant_monitor, *schedule, "--run_dir", tmp_path)
    assert (
        torch.load(tmp_path / "checkpoints/best.ckpt", weights_only=True)["global_step"]
        == expected_step
    )
    torch.testing.assert_close(
        read_weights(tmp_path, "best"), read_weights(tmp_path), atol=0, rtol=0
    )


def test_early_stopped_run_does_not_resume_training(tmp_path):
    early_stopping = {"monitor": "val/loss", "patience": 1, "min_delta": 99}
    callback = json.dumps({"class_path": "EarlyStopping", "init_args": early_stopping})
    fit = (*FIT, f"--trainer.callbacks+={callback}")
    process = start_process(
        *fit,
        "--run_dir",
        tmp_path,
        cwd=ROOT,
        env=os.environ | {"INJECTED_FAULT": "SIGKILL final_validation 2 0"},
    )
    process.communicate(timeout=200)
    assert process.returncode == -signal.SIGKILL
    run_command(*fit, "--run_dir", tmp_path)
    assert torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 8


def test_run_accepts_moved_data_and_rejects_changed_data(tmp_path, capsys):
    fit = ("fit", "--config", "cam/cub", *MINIMAL, "--run_dir", tmp_path / "run", "--data.root")
    run_command(*fit, fakes.write_cub(tmp_path / "original"))
    moved_root = fakes.write_cub(tmp_path / "moved")
    run_command(*fit, moved_root)
    assert "already finished" in capsys.readouterr().out
    for path in moved_root.glob("images/*/*"):
        fakes.write_random_image(path, seed=1000)
    assert "different run" in run_expecting_error(*fit, moved_root)


def test_diverged_run_reports_cause(tmp_path):
    options = ("--model.optimizer", "sgd", "--model.lr", 1e30)
    message = run_expecting_error("fit", *MINIMAL_SCENES, *options, "--run_dir", tmp_path)
    assert "the loss became" in message
    assert "--model.lr" in message
    assert not (tmp_path / "checkpoints").exists()
    assert [record["exit_code"] for record in read_wandb_records(tmp_path, "exit")] == [1]


def test_fit_rejects_locked_run_directory(tmp_path):
    with lock_directory(tmp_path):
        process = start_process("fit", *MINIMAL_SCENES, "--run_dir", tmp_path)
        assert "in use by another process" in process.communicate(timeout=200)[1]
    assert process.returncode == 1
    assert not (tmp_path / "config.yaml").exists()
