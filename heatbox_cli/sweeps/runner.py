"""Runs a sweep's trials, one per GPU, and ranks them."""

import sys
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.atomic import read_json, write_json, write_text
from heatbox.io.locks import lock_directory
from heatbox.protocol.metric_names import WANDB_STATUS, format_metric, is_loss
from heatbox_cli.runs.run_directory import RunDirectory
from heatbox_cli.runs.tables import print_table
from heatbox_cli.sweeps.config import SweepConfig
from heatbox_cli.sweeps.monitor import MONITOR_OPTION
from heatbox_cli.sweeps.search import Search, Trial
from heatbox_cli.sweeps.worker import FitCommand, list_free_gpus, start_trial

FORMAT_VERSION = 1
_POLL_SECONDS = 0.2
_STOP_TIMEOUT_SECONDS = 30
_MAX_IDENTICAL_FAILURES = 3  # these indicate an error in the sweep, not in the sampled values


class Sweep:
    """The sweep in `directory`. Each trial calls `fit`, which must be picklable, in a process."""

    def __init__(self, config: SweepConfig, directory: Path, fit: FitCommand) -> None:
        self.config, self.directory, self._fit = config, directory, fit
        self._state_path = directory / "sweep.json"
        self._running: dict[str | None, tuple[Trial, BaseProcess]] = {}  # by GPU
        self._log_offsets: dict[int, int] = {}  # by trial number, until its W&B status is printed

    def run(self, count: int | None) -> None:
        with lock_directory(self.directory):
            self.trials = self._read_trials()
            self.search = Search(self.config, self.trials)
            try:
                self._run_trials(self.search.get_trial_count(count))
            finally:
                for _, process in self._running.values():
                    _stop_process(process)
            self._report_results()

    def _read_trials(self) -> list[Trial]:
        state = read_json(self._state_path, dict) or {"trials": []}
        with wrap_read_errors(self._state_path, KeyError, TypeError):
            trials = [Trial.from_dict(trial) for trial in state["trials"]]
        if all(trial.state == "failed" for trial in trials):
            return []  # restart, since the cause may have been fixed
        if state.get("identity") != self.config.identity:
            raise HeatboxError(f"{self.directory} has a different sweep: choose another --run_dir")
        return trials

    def _run_trials(self, trial_count: int) -> None:
        slots: list[str | None] = [*list_free_gpus()] or [None]
        interrupted = [trial for trial in self.trials if trial.state == "running"]
        while True:
            for gpu in (slot for slot in slots if slot not in self._running):
                if interrupted:
                    self._start_trial(interrupted.pop(0), gpu)
                elif len(self.trials) < trial_count and not self._is_failing_identically():
                    self.trials.append(self.search.sample_trial(len(self.trials)))
                    self._start_trial(self.trials[-1], gpu)
            if not self._running:
                return
            wait([process.sentinel for _, process in self._running.values()], _POLL_SECONDS)
            for gpu, (trial, process) in list(self._running.items()):
                self._update_trial(trial, process)
                self._print_wandb_status(trial)
                if trial.state != "running":
                    del self._running[gpu]
                    self.search.finish_trial(trial)
                    self._write_state()
                    outcome = trial.error or self._format_value(trial.value)
                    print(f"Trial {trial.number} {trial.state}: {outcome}", flush=True)

    def _is_failing_identically(self) -> bool:
        errors = {trial.error for trial in self.trials}
        return len(self.trials) >= _MAX_IDENTICAL_FAILURES and len(errors) == 1 and "" not in errors

    def _get_run(self, trial: Trial) -> RunDirectory:
        return RunDirectory(self.directory / f"trial_{trial.number:03d}")

    def _start_trial(self, trial: Trial, gpu: str | None) -> None:
        self._write_state()
        values = self.config.get_values(trial.params)
        assignments = (f"{name}={_format_parameter(value)}" for name, value in values.items())
        print(f"Trial {trial.number}:", *assignments, flush=True)
        run, arguments = self._get_run(trial), self.config.get_trial_arguments(trial.params)
        arguments += ["--trainer.devices=1", f"--run_dir={run.path}"]
        if run.best.exists() or run.last.exists():  # `fit` rejects a changed monitor
            arguments.append(f"{MONITOR_OPTION}={run.config['checkpoints']['monitor'] or 'null'}")
        log_path = run.path.with_suffix(".log")
        self._log_offsets[trial.number] = log_path.stat().st_size if log_path.exists() else 0
        environment = {"WANDB_RUN_GROUP": self.directory.resolve().name}
        environment |= {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
        self._running[gpu] = trial, start_trial(self._fit, arguments, log_path, environment)

    def _print_wandb_status(self, trial: Trial) -> None:
        """Copy the line that says where `trial` logs from its output, once it appears."""
        log_path = self._get_run(trial).path.with_suffix(".log")
        if trial.number not in self._log_offsets or not log_path.exists():
            return
        with log_path.open("rb") as file:
            file.seek(self._log_offsets[trial.number])
            lines = file.read().decode(errors="replace").split("\n")[:-1]
        if status := next((line for line in lines if line.startswith(WANDB_STATUS)), None):
            del self._log_offsets[trial.number]
            print(status, file=sys.stderr, flush=True)

    def _format_value(self, value: float | None) -> str:
        return format_metric(self.config.metric, value)

    def _format_row(self, trial: Trial) -> list[str]:
        values = map(_format_parameter, self.config.get_values(trial.params).values())
        return [str(trial.number), self._format_value(trial.value), trial.state, *values]

    def _update_trial(self, trial: Trial, process: BaseProcess) -> None:
        """Report a trial's new validations to the pruner, and set its final state at its end."""
        run, metric, ended = self._get_run(trial), self.config.metric, not process.is_alive()
        rows = run.curves
        for value in [row[metric] for row in rows if metric in row][len(trial.curve) :]:
            trial.curve.append(value)
            stop = self.search.should_stop(trial, len(trial.curve), value)
            # Once the last epoch is over, stopping would save nothing.
            if stop and not ended and rows[-1]["epoch"] + 1 != run.config["trainer"]["max_epochs"]:
                _stop_process(process)
                select_best = max if self.config.maximize else min
                trial.state, trial.value = "pruned", select_best(trial.curve)
                return
        if not ended:
            return
        if run.finished and not process.exitcode and metric in run.metrics:
            trial.state, trial.value = "finished", run.metrics[metric]
        elif not process.exitcode:
            trial.state, trial.error = "failed", f"no {metric} among {', '.join(run.metrics)}"
        else:
            lines = run.path.with_suffix(".log").read_text(errors="replace").strip().splitlines()
            is_killed = process.exitcode < 0 or not lines
            trial.state = "failed"
            trial.error = f"exit status {process.exitcode}" if is_killed else lines[-1]

    def _write_state(self) -> None:
        state = {"format_version": FORMAT_VERSION, "identity": self.config.identity}
        write_json(self._state_path, state | {"trials": [trial.to_dict() for trial in self.trials]})

    def _report_results(self) -> None:
        sign = -1 if self.config.maximize else 1
        order = ("finished", "pruned", "failed")
        ranked = sorted(self.trials, key=lambda t: (order.index(t.state), sign * (t.value or 0)))
        unit = "" if is_loss(self.config.metric) else ", %"
        header = ["trial", f"{self.config.metric}{unit}", "state", *self.config.parameters]
        print_table(header, map(self._format_row, ranked))
        best = self._get_run(ranked[0])
        if ranked[0].state != "finished":
            cause = next((t.error for t in ranked if t.error), "").removeprefix("heatbox: error: ")
            raise HeatboxError(f"no trial finished (logs are in {self.directory}): {cause}")
        recipe = (best.path / "config.yaml").read_text(encoding="utf-8")
        write_text(self.directory / "best.yaml", recipe)
        print(f"Best run: {best.path}\nIts recipe: {self.directory / 'best.yaml'}")


def _format_parameter(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _stop_process(process: BaseProcess) -> None:
    process.terminate()
    process.join(_STOP_TIMEOUT_SECONDS)
    process.kill()
