"""Sweeps under the real `wandb sweep` and `wandb agent`."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from heatbox_cli.runs.run_directory import RunDirectory, flatten_config
from heatbox_cli.sweeps.agent import adapt_agent_arguments
from tests.helpers.commands import MINIMAL_SCENES, ROOT, run_expecting_error, start_process
from tests.helpers.fakes import write_lines
from tests.helpers.wandb_fixtures import run_heatbox, run_shell
from tests.helpers.wandb_server import SWEEP_ID

# The agent's own command, with a shorter poll interval than its fixed 5 seconds.
AGENT_SCRIPT = (
    "from wandb import wandb_agent; from wandb.cli.cli import cli; "
    "wandb_agent.Agent.POLL_INTERVAL = 0.1; cli()"
)
AGENT_ENVIRONMENT = {"WANDB_SWEEP_ID": SWEEP_ID, "WANDB_PROJECT": "mine", "WANDB_ENTITY": "tester"}


def create_sweep(directory, parameters, metric):
    command = ["${env}", "${interpreter}", "-m", "${program}", "fit", *MINIMAL_SCENES, "${args}"]
    spec = {"method": "grid", "project": "mine", "program": "heatbox_cli", "command": command}
    spec |= {"parameters": parameters, "metric": metric}
    write_lines(directory / "sweep.yaml", yaml.safe_dump(spec))
    run_shell("wandb sweep sweep.yaml", cwd=directory)


def test_agent_continues_after_pruned_trial_and_selects_by_metric(server, tmp_path):
    parameters = {
        "trainer.max_epochs": {"values": [10000, 3]},
        "model.backbone_lr": {"values": [None]},
        "model.lr": {"values": [0.3]},
        "model.warmup": {"values": [0.9]},  # the learning rate keeps rising, and so does the loss
    }
    create_sweep(tmp_path, parameters, {"name": "val/loss", "goal": "minimize"})
    server.should_prune = lambda run: (
        run.name == "trial0" and any(tmp_path.glob("runs/*/curves.json"))
    )
    agent = subprocess.run(
        [sys.executable, "-c", AGENT_SCRIPT, "agent", f"tester/mine/{SWEEP_ID}"],
        cwd=tmp_path,
        env=os.environ | {"WANDB_AGENT_MAX_INITIAL_FAILURES": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert [run.exit_code for run in server.runs.values()] == [0, 0], agent.stderr[-3000:]
    assert "Traceback" not in agent.stderr
    runs = {run.state["wandb_id"]: run for run in map(RunDirectory, tmp_path.glob("runs/*"))}
    assert (runs["trial0"].finished, runs["trial1"].finished) == (False, True)
    run, server_run = runs["trial1"], server.runs["tester/mine/trial1"]
    assert flatten_config(run.config)["model.backbone_lr"] is None
    assert flatten_config(run.config)["checkpoints.monitor"] == "val/loss"
    best_row = min(run.curves, key=lambda row: row["val/loss"])
    assert torch.load(run.best, weights_only=True)["global_step"] == best_row["step"] < 12
    assert server_run.summary["val/loss"] == pytest.approx(best_row["val/loss"])
    run_heatbox("test", "--run_dir", run.path)
    assert {"test/pxap", "best/pxap"} <= server_run.summary.keys()


def test_agent_arguments_take_types_and_monitor_from_sweep(server, tmp_path, monkeypatch):
    parameters = {
        "data.batch_size": {"distribution": "q_uniform", "min": 4, "max": 16, "q": 4},
        "trainer.limit_val_batches": {"values": [0.5, 1.0]},
        "trainer.val_check_interval": {"min": 0.5, "max": 1.0},
        "trainer.logger.notes": {"value": "None"},
        "model": {"parameters": {"backbone_lr": {"value": None}}},
    }
    create_sweep(tmp_path, parameters, {"name": "val/threshold"})
    values = dict(zip(parameters, [8.0, 1, 1.0, "None", {"backbone_lr": None}], strict=True))
    entries = {name: {"value": value} for name, value in values.items()}
    values_path = write_lines(
        tmp_path / "values.yaml", yaml.safe_dump(entries | {"wandb_version": 1})
    )
    for name, value in (AGENT_ENVIRONMENT | {"WANDB_SWEEP_PARAM_PATH": values_path}).items():
        monkeypatch.setenv(name, str(value))
    macros = create_sweep_command_args({"args": entries})
    expected = {
        "--data.batch_size=8",
        "--trainer.limit_val_batches=1.0",
        "--trainer.val_check_interval=1.0",
        "--trainer.logger.notes=None",
        "--model.backbone_lr=null",
        "--checkpoints.monitor=min:val/threshold",
    }
    for arguments in (
        macros["args"],
        macros["args_no_equals"],
        ["--config", json.dumps(values)],
        ["--config", str(tmp_path / "values.json")],
    ):
        assert sorted(adapt_agent_arguments(arguments)) == sorted(expected)
    explicit_monitor = ["--checkpoints.monitor", "val/top1"]
    assert adapt_agent_arguments(explicit_monitor) == explicit_monitor


def test_interrupted_trial_exits_by_sigint(tmp_path):
    """W&B's Stop button raises SIGINT in the trial, which the agent must not count as a failure."""
    arguments = ("fit", *MINIMAL_SCENES, "--trainer.callbacks+=tests.helpers.spies.FaultInjector")
    environment = os.environ | AGENT_ENVIRONMENT | {"INJECTED_FAULT": "SIGINT step 0 0"}
    process = start_process(*arguments, "--run_dir", tmp_path, cwd=ROOT, env=environment)
    stderr = process.communicate(timeout=200)[1]
    assert process.returncode == -signal.SIGINT, stderr
    assert "Traceback" not in stderr


def test_unknown_sweep_is_reported(server, monkeypatch):
    for name, value in AGENT_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    assert f"cannot read the sweep {SWEEP_ID}" in run_expecting_error("fit", *MINIMAL_SCENES)
