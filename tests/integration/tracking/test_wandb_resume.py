"""Every command on a run directory continues one W&B run, as the server sees it."""

import os
import re
import shutil
import signal

import pytest
import wandb

from heatbox_cli.runs.run_directory import RunDirectory
from heatbox_cli.signals import Terminated
from heatbox_cli.tracking.log import read_records
from tests.helpers.commands import MINIMAL_SCENES, ROOT, read_metrics, start_process
from tests.helpers.wandb_fixtures import run_heatbox, run_shell

FIT = (
    "fit", *MINIMAL_SCENES, "--trainer.max_epochs", 3, "--report.pictured", 1,
    "--trainer.callbacks+=tests.helpers.spies.FaultInjector",
)  # fmt: skip
FINAL_STEP = 12


def run_printed_sync_command(capsys):
    run_shell(re.findall("run: (wandb sync .*)", capsys.readouterr().err)[-1])


def assert_run_is_complete(server, directory):
    """Assert that the server has one run, with all that `fit` and `test` have logged."""
    (run,) = server.runs.values()
    assert [row["_step"] for row in run.history] == list(range(len(run.history)))
    curves, summary = RunDirectory(directory).curves, run.summary
    assert {row["trainer/global_step"] for row in run.history if "val/pxap" in row} == {4, 8, 12}
    assert [row["trainer/global_step"] for row in run.history if "test/pxap" in row] == [FINAL_STEP]
    assert (summary["trainer/global_step"], summary["epoch"]) == (FINAL_STEP, 2)
    assert summary["best/pxap"] == pytest.approx(max(row["val/pxap"] for row in curves))
    assert summary["train/loss"] == pytest.approx(curves[-1]["train/loss"])
    assert {key: summary[key] for key in read_metrics(directory)} == pytest.approx(
        read_metrics(directory)
    )
    for key in ("val/pictures", "val/best_pictures", "test/pictures"):
        assert summary[key]["_type"] == "images/separated"
        assert set(summary[key]["filenames"]) <= run.files.keys()
    assert summary["val/predictions"]["path"] in run.files
    assert run.exit_code == 0
    return run


@pytest.mark.parametrize(
    "modes",
    [
        ("online", "online", "online"),
        ("online", "offline", "offline"),
        ("offline", "offline", "online"),
    ],
    ids="-".join,
)
def test_evaluation_continues_run(server, tmp_path, capsys, modes):
    directory = tmp_path / "a run"
    run_heatbox(*FIT, "--run_dir", directory, WANDB_MODE=modes[0], WANDB_PROJECT="birds")
    run_heatbox("validate", "--run_dir", directory, WANDB_MODE=modes[1])
    run_heatbox("test", "--run_dir", directory, WANDB_MODE=modes[2])
    if modes[0] == "offline":
        assert not any(key.startswith("val/") for r in server.runs.values() for key in r.summary)
    if "offline" in modes:
        run_printed_sync_command(capsys)
    assert assert_run_is_complete(server, directory).project == "birds"


def test_fit_continues_run_after_sigterm(server, tmp_path):
    with pytest.raises(Terminated):
        run_heatbox(*FIT, "--run_dir", tmp_path, INJECTED_FAULT="SIGTERM step 1 0")
    assert [run.exit_code for run in server.runs.values()] == [255]
    run_heatbox(*FIT, "--run_dir", tmp_path)
    run_heatbox("test", "--run_dir", tmp_path)
    assert_run_is_complete(server, tmp_path)


def test_offline_fit_continues_run_after_sigkill(server, tmp_path, capsys):
    environment = {"WANDB_MODE": "offline"}
    fault = {"INJECTED_FAULT": "SIGKILL between_best_and_last 0 0"}
    process = start_process(
        *FIT, "--run_dir", tmp_path, cwd=ROOT, env=os.environ | environment | fault
    )
    process.communicate(timeout=200)
    assert process.returncode == -signal.SIGKILL
    # The log that SIGKILL leaves depends on timing, so create both corrupt forms explicitly.
    with pytest.raises(Terminated):
        run_heatbox(*FIT, "--run_dir", tmp_path, INJECTED_FAULT="SIGTERM step 1 0", **environment)
    log = max(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    record_count = len(list(read_records(log)))
    os.truncate(log, log.stat().st_size - 3)
    assert len(list(read_records(log))) == record_count - 1
    empty_log = shutil.copytree(log.parent, log.parent.with_name("offline-run-0")) / log.name
    os.truncate(empty_log, 7)
    run_heatbox(*FIT, "--run_dir", tmp_path, **environment)
    run_heatbox("test", "--run_dir", tmp_path, "--trainer.logger.project", "birds", **environment)
    run_printed_sync_command(capsys)
    assert assert_run_is_complete(server, tmp_path).project == "birds"


def test_summary_persists_after_logs_are_deleted(server, tmp_path, capsys):
    run_heatbox(*FIT, "--run_dir", tmp_path)
    for segment in tmp_path.glob("wandb/run-*"):
        shutil.rmtree(segment)
    run_heatbox("test", "--run_dir", tmp_path, WANDB_MODE="offline")
    run_printed_sync_command(capsys)
    assert_run_is_complete(server, tmp_path)


def test_evaluation_restores_summary_that_earlier_release_replaced(server, tmp_path):
    run_heatbox(*FIT, "--run_dir", tmp_path)
    (tmp_path / "wandb/heatbox-state.json").unlink()
    run_id = RunDirectory(tmp_path).state["wandb_id"]
    wandb.init(id=run_id, project="heatbox", dir=tmp_path).finish()  # as 0.4.0 reopens a run
    (run,) = server.runs.values()
    assert "best/pxap" not in run.summary
    run_heatbox("test", "--run_dir", tmp_path)
    assert_run_is_complete(server, tmp_path)
