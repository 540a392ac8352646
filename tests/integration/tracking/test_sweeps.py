import json
import math
import os
from types import SimpleNamespace

import pytest
import yaml

from callbacks import CheckpointWriter
from heatbox import HeatboxError
from heatbox_cli.config.recipes import find_configs, list_shipped_configs
from heatbox_cli.runs.run_directory import RunDirectory, flatten_config
from heatbox_cli.sweeps.config import read_sweep_config
from heatbox_cli.sweeps.search import Search
from heatbox_cli.sweeps.worker import list_free_gpus
from heatbox_cli.training.lightning_cli import HeatboxCLI
from tests.helpers.commands import (
    MINIMAL_SCENES,
    read_metrics,
    run_expecting_error,
    run_subprocess,
    start_process,
    wait_until,
)
from tests.helpers.fakes import write_lines


def write_sweep_file(directory, parameters, **changes):
    spec = {
        "method": "grid",
        "metric": {"name": "val/pxap", "goal": "maximize"},
        "parameters": parameters,
        "command": ["heatbox", "fit", *MINIMAL_SCENES, "--config", "${args_json_file}"],
    }
    return write_lines(directory / "sweep.yaml", yaml.safe_dump(spec | changes))


def read_trials(directory):
    path = directory / "sweep.json"
    return json.loads(path.read_text())["trials"] if path.exists() else []


def run_search(config, count, objective, previous_trials=()):
    trials, search = list(previous_trials), Search(config, list(previous_trials))
    while len(trials) < count:
        trial = search.sample_trial(len(trials))
        trial.state, trial.value = "finished", objective(config.get_values(trial.params))
        search.finish_trial(trial)
        trials.append(trial)
    return trials


@pytest.fixture
def two_free_gpus(tmp_path, monkeypatch):
    """Install a fake nvidia-smi. PyTorch finds no such devices, so trials run on the CPU."""
    lines = "0, GPU-a, 300", "1, GPU-b, 40000", "2, GPU-c, 0"
    write_lines(
        tmp_path / "bin/nvidia-smi", "#!/bin/sh", *(f"echo {line}" for line in lines)
    ).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_list_free_gpus_excludes_busy_and_hidden_gpus(two_free_gpus, monkeypatch):
    assert list_free_gpus() == ["GPU-a", "GPU-c"]
    for visible, free in (("1,2", ["GPU-c"]), ("", [])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert list_free_gpus() == free
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(HeatboxError, match="busy"):
        list_free_gpus()


def test_grid_sweep_continues_after_failed_trial_and_sigkill(tmp_path, two_free_gpus):
    parameters = {
        "model.cut": {"values": [9, 1, 2]},
        "model": {"parameters": {"backbone_lr": {"value": None}}},
    }
    directory = tmp_path / "sweep"
    command = (
        "sweep",
        write_sweep_file(tmp_path, parameters),
        "--run_dir",
        directory,
        "--trainer.max_epochs=8",
    )
    process = start_process(*command)
    wait_until((directory / "trial_001/checkpoints/last.ckpt").exists, process)
    process.kill()
    process.communicate(timeout=100)
    assert read_trials(directory)[1]["state"] == "running"
    output = run_subprocess(*command)
    assert [trial["state"] for trial in read_trials(directory)] == [
        "failed",
        "finished",
        "finished",
    ]
    assert [trial["draws"]["model.cut"] for trial in read_trials(directory)] == [0, 1, 2]
    assert "cut 9" in read_trials(directory)[0]["error"]
    best = max(
        (directory / f"trial_00{n}" for n in (1, 2)), key=lambda run: read_metrics(run)["val/pxap"]
    )
    assert f"Best run: {best}" in output
    assert yaml.safe_load((directory / "best.yaml").read_text()) == RunDirectory(best).config
    assert flatten_config(RunDirectory(best).config)["model.backbone_lr"] is None
    assert "different sweep" in run_expecting_error(*command[:-1])


@pytest.mark.parametrize(
    ("metric", "goal", "overrides", "expected"),
    [
        ("val/pxap", "maximize", [], "val/pxap"),
        ("val/loc_err_top1", "minimize", [], "val/loc_err_top1"),
        ("val/threshold", "minimize", [], "min:val/threshold"),
        ("val/loss", "minimize", ["--checkpoints.monitor", "val/top1"], "val/top1"),
        ("val/pxap", "maximize", ["--stages.a.checkpoints.monitor=val/top1"], "val/pxap"),
    ],
)
def test_sweep_metric_sets_monitor(tmp_path, metric, goal, overrides, expected):
    file = write_sweep_file(tmp_path, {"x": {"value": 1}}, metric={"name": metric, "goal": goal})
    config = read_sweep_config(file, overrides)
    assert config.fit_arguments[-1].removeprefix("--checkpoints.monitor=") == expected
    # Existing sweep directories store these arguments.
    stored_monitor = [f"--checkpoints.monitor={metric}"] * (goal == "maximize" and not overrides)
    assert config.identity[3] == [*MINIMAL_SCENES, *overrides, *stored_monitor]


@pytest.mark.parametrize(
    ("monitor", "best_step"),
    [
        ("val/top1_loc", 4),
        ("min:val/top1_loc", 12),
        ("val/loc_err_top1", 4),
        ("max:val/loc_err_top1", 12),
    ],
)
def test_monitor_direction_selects_checkpoint(monitor, best_step):
    saved_steps, checkpoints = [], CheckpointWriter(monitor)
    for step, accuracy in ((4, 0.9), (8, 0.5), (12, 0.1)):
        trainer = SimpleNamespace(
            global_step=step,
            default_root_dir=".",
            save_checkpoint=lambda *_, step=step, **__: saved_steps.append(step),
        )
        checkpoints.save_if_best(
            trainer, {"val/top1_loc": accuracy, "val/loc_err_top1": 1 - accuracy}
        )
    assert saved_steps[-1] == best_step


def test_sweep_prunes_poor_trial(tmp_path, server):
    hyperband = {"type": "hyperband", "min_iter": 1, "eta": 2}
    metric = {"name": "val/threshold", "goal": "minimize"}  # a metric whose value the sweep sets
    parameters = {"model.threshold": {"values": [0.1, 0.5]}}
    file = write_sweep_file(tmp_path, parameters, early_terminate=hyperband, metric=metric)
    process = start_process(
        "sweep", file, "--run_dir", tmp_path / "sweep", "--trainer.max_epochs=12"
    )
    errors = process.communicate(timeout=300)[1]
    assert [(t["state"], t["value"]) for t in read_trials(tmp_path / "sweep")] == [
        ("finished", 0.1),
        ("pruned", 0.5),
    ]
    assert len(RunDirectory(tmp_path / "sweep/trial_001").curves) < 12
    assert errors.count(f"W&B: logging online to {server.url}") == 2
    assert [run.exit_code for run in server.runs.values()] == [0, 255]


def test_sweep_stops_after_identical_failures(tmp_path):
    file = write_sweep_file(tmp_path, {"model.lrr": {"min": 0.0, "max": 1.0}}, method="random")
    process = start_process("sweep", file, "--run_dir", tmp_path / "sweep")
    errors = process.communicate(timeout=200)[1]
    assert (process.returncode, len(read_trials(tmp_path / "sweep"))) == (1, 3)
    assert "lrr" in errors


def test_bayesian_search_converges_and_resumes_deterministically(tmp_path):
    parameters = {"x": {"distribution": "log_uniform_values", "min": "1e-6", "max": 1}}

    def objective(values):
        return -abs(math.log10(values["x"]) + 2)

    results = {}
    for method in ("bayes", "random"):
        config = read_sweep_config(write_sweep_file(tmp_path, parameters, method=method), [])
        results[method] = run_search(config, 30, objective)
        assert run_search(config, 12, objective, results[method][:8]) == results[method][:12]
    late_totals = {
        method: sum(trial.value for trial in trials[15:]) for method, trials in results.items()
    }
    assert late_totals["bayes"] > late_totals["random"] / 2


@pytest.mark.parametrize(
    ("spec", "value_type", "low", "high"),
    [
        ({"min": 1, "max": 3}, int, 1, 3),
        ({"min": 1.0, "max": 3}, float, 1, 3),
        ({"distribution": "q_log_uniform_values", "min": 8, "max": 64, "q": 8}, int, 8, 64),
        ({"distribution": "log_uniform", "min": -2, "max": 0}, float, math.exp(-2), 1),
        ({"distribution": "normal", "mu": 5, "sigma": 0.1}, float, 4.5, 5.5),
        ({"values": [1, 2, 9], "probabilities": [0.5, 0.5, 0]}, int, 1, 2),
    ],
)
def test_distribution_samples_have_expected_type_and_range(tmp_path, spec, value_type, low, high):
    config = read_sweep_config(write_sweep_file(tmp_path, {"x": spec}, method="random"), [])
    values = [config.get_values(trial.params)["x"] for trial in run_search(config, 20, lambda _: 0)]
    assert len(set(values)) > 1
    assert all(type(value) is value_type and low <= value <= high for value in values)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"metric": {"name": "test/top1", "goal": "maximize"}}, "validation metric"),
        ({"method": "anneal"}, "anneal"),
        ({"command": None}, "needs command"),
        ({"parameters": {"x": {"min": 0.0, "max": 1.0}}}, "unweighted values for x"),
        ({"parameters": {"x": {"min": 0.0}}}, "x needs 'max'"),
        ({"parameters": {"x": 3}}, "parameter x"),
        ({"early_terminate": {"type": "hyperband"}}, "min_iter"),
        ({"command": ["fit", "${envvar:NOT_SET}"]}, "NOT_SET"),
    ],
)
def test_invalid_sweep_file_error_names_file_and_cause(tmp_path, changes, expected):
    file = write_sweep_file(tmp_path, **{"parameters": {"x": {"value": 1}}} | changes)
    message = run_expecting_error("sweep", file, "--run_dir", tmp_path / "sweep")
    assert "sweep.yaml" in message
    assert expected in message


@pytest.mark.parametrize(
    "name", [name for name in list_shipped_configs() if name.startswith("sweeps/")]
)
def test_shipped_sweep_sets_existing_options(name, monkeypatch):
    for data in ("CUB", "IMAGENETTE", "OMNIGLOT", "VOC"):
        monkeypatch.setenv(f"{data}_ROOT", "somewhere")
    config = read_sweep_config(list_shipped_configs()[name], [])
    for trial in run_search(config, 2, lambda _: 0):
        resolved = HeatboxCLI(
            "fit", find_configs(config.get_trial_arguments(trial.params))[0]
        ).resolved
        assert config.get_values(trial.params).items() <= flatten_config(resolved).items()
