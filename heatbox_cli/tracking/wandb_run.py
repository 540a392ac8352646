"""Opens and closes W&B runs. All commands on one run directory continue the same W&B run."""

import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import wandb
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import WandbLogger

from callbacks.evaluation import get_results_with_loss, get_wandb_logger
from callbacks.loggers import EvaluationLogger, StageLogger
from heatbox.errors import HeatboxError
from heatbox.protocol.metric_names import WANDB_STATUS
from heatbox_cli.runs.run_directory import Config, RunDirectory, flatten_config
from heatbox_cli.signals import Terminated, is_keyboard_interrupt
from heatbox_cli.startup import is_agent_trial
from heatbox_cli.tracking.mode import (
    Mode,
    find_request_overrides,
    get_request,
    has_same_source,
    select_mode,
)
from heatbox_cli.tracking.segments import list_segments, merge_summaries, repair_logs, update_state
from heatbox_cli.tracking.wandb_internals import FREQUENT_FLUSH_SETTINGS

_DEFAULT_PROJECT = "heatbox"
_STEP_KEY = "trainer/global_step"
_KILLED_EXIT_CODE = 255  # what the SDK itself reports after Ctrl-C
_INIT_OPTIONS = frozenset(signature(wandb.init).parameters)
_LOGGER_OPTIONS = ("prefix", "log_model", "checkpoint_name", "add_file_policy")
_OFFLINE_SETTINGS = {"silent": True, "console": "off", **FREQUENT_FLUSH_SETTINGS}

Options = dict[str, Any]


def get_wandb_id(config: Config) -> str | None:
    """Return the run id that a sweep agent or the user has set, if any."""
    return os.environ.get("WANDB_RUN_ID") or flatten_config(config).get("trainer.logger.id")


def track_fit(
    trainer: Trainer, config: Config, run: RunDirectory, stage_configs: Sequence[Config]
) -> AbstractContextManager[None]:
    """Log to `run`'s W&B run. `stage_configs` are those of the stages that are about to train."""
    if not get_wandb_logger(trainer):
        return nullcontext()
    options = _get_logger_options(config)
    configs = [config, *stage_configs, *_read_fitted_configs(run)]
    mode = select_mode(options, configs, bool(get_request(options)))
    return _track_segment(trainer, run, options, mode, is_evaluation=False)


def track_evaluation(
    trainer: Trainer, config: Config, run: RunDirectory, overrides: Sequence[str]
) -> AbstractContextManager[None]:
    """Log `validate` or `test` to `run`'s W&B run. `overrides` are the command's options."""
    if not get_wandb_logger(trainer):
        return nullcontext()
    options = _get_logger_options(config)
    mode = _select_evaluation_mode(config, options, [run], overrides)
    return _track_segment(trainer, run, options, mode, is_evaluation=True)


def track_stage(main: Trainer, stage: Trainer, name: str) -> None:
    """Log `stage` under `name`/ in the run of `main`: an agent allows a command only one run."""
    others = [logger for logger in stage.loggers if not isinstance(logger, WandbLogger)]
    if not any(isinstance(logger, WandbLogger) for logger in main.loggers):
        stage.loggers = others  # on every rank, since callbacks gather only for a W&B logger
    elif get_wandb_logger(stage) and (main_logger := get_wandb_logger(main)):
        stage.loggers = [StageLogger(experiment=main_logger.experiment, prefix=name), *others]


def track_analysis(
    trainer: Trainer,
    config: Config,
    runs: Sequence[RunDirectory],
    overrides: Sequence[str],
    stem: Path,
    settings: Options,
) -> AbstractContextManager[Any]:
    """Open a W&B run named after `stem`, for an analysis. Yields None without a W&B logger."""
    if not get_wandb_logger(trainer):
        return nullcontext()
    options = _get_logger_options(config)
    mode = _select_evaluation_mode(config, options, runs, overrides)
    init_options = _get_destination(options, {}) | {"dir": str(stem.parent), "name": stem.name}
    return _open_run(init_options | {"config": settings, "job_type": "analysis"}, mode)


def log_checkpoint(trainer: Trainer, config: Config, run: RunDirectory) -> None:
    """Log `best.ckpt` as an artifact if `trainer.logger.log_model` is set."""
    logger = get_wandb_logger(trainer)
    if logger and (options := _get_logger_options(config)).get("log_model"):
        name = options.get("checkpoint_name") or f"model-{logger.experiment.id}"
        artifact = wandb.Artifact(name, "model", metadata=run.metrics)
        artifact.add_file(str(run.best))
        logger.experiment.log_artifact(artifact, aliases=["best"])


def _get_logger_options(config: Config) -> Options:
    """Return the options that `config` sets for its first W&B logger."""
    loggers = config.get("trainer", {}).get("logger")
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        if isinstance(logger, dict) and _is_wandb_logger(logger["class_path"]):
            options = logger.get("init_args", {}) | logger.get("dict_kwargs", {})
            return {name: value for name, value in options.items() if value is not None}
    return {}


def _is_wandb_logger(class_path: str) -> bool:
    """Look `class_path` up among the imported modules only, since a saved config is untrusted."""
    module_name, _, class_name = class_path.rpartition(".")
    logger_class = getattr(sys.modules.get(module_name), class_name, None)
    return isinstance(logger_class, type) and issubclass(logger_class, WandbLogger)


def _read_fitted_configs(run: RunDirectory) -> list[Config]:
    stage_paths = run.path.glob("stages/*/config.yaml")
    return [run.config, *(RunDirectory(path.parent).config for path in stage_paths)]


def _select_evaluation_mode(
    config: Config, options: Options, runs: Sequence[RunDirectory], overrides: Sequence[str]
) -> Mode:
    """Select the mode. A project in a run's saved config is a request for that run's data only."""
    request = get_request(options)
    for run in runs:
        if not has_same_source(config, run.config):
            saved = get_request(_get_logger_options(run.config))
            inherited = saved.keys() - find_request_overrides(overrides)
            request = {k: v for k, v in request.items() if k not in inherited or v != saved[k]}
    configs = [config, *(fitted for run in runs for fitted in _read_fitted_configs(run))]
    return select_mode(options, configs, bool(request))


def _get_destination(options: Options, previous: Options) -> Options:
    """Return `project` and `entity`: from the options, the environment or the previous segment."""
    if is_agent_trial():
        return {}  # the SDK takes the agent's, and warns about any others
    project, entity = (
        options.get(name) or os.environ.get(f"WANDB_{name.upper()}") or previous.get(name)
        for name in ("project", "entity")
    )
    return {"project": project or _DEFAULT_PROJECT, "entity": entity or None}


@contextmanager
def _track_segment(
    trainer: Trainer, run: RunDirectory, options: Options, mode: Mode, is_evaluation: bool
) -> Iterator[None]:
    """Add a segment to the W&B run.

    `wandb sync` continues the step count, but replaces the server's summary with that of the last
    segment that it uploads. The newest offline segment therefore always has the whole summary.
    """
    run_id = run.state["wandb_id"]
    repair_logs(run.path)
    state, segments = update_state(run.path, run_id), list_segments(run.path, run_id)
    has_pending_segments = not all(segment.is_uploaded for segment in segments)
    init_options = _get_init_options(run, options, state)
    try:
        with _open_run(init_options, mode) as experiment:
            if mode.name == "offline":
                experiment.summary.update(run.metrics | state["summary"])
            elif not has_pending_segments:  # what was logged offline goes online only by a sync
                uploaded = merge_summaries([s for s in segments if s.project == experiment.project])
                missing_keys = uploaded.keys() - experiment.summary.keys()
                experiment.summary.update({key: uploaded[key] for key in missing_keys})
            create_logger: Callable[..., WandbLogger] = WandbLogger
            if is_evaluation:
                steps = [state["summary"].get(_STEP_KEY, 0), *(row["step"] for row in run.curves)]
                create_logger = partial(EvaluationLogger, int(max(steps)))
            _attach_logger(trainer, experiment, options, create_logger)
            yield
            experiment.summary.update(get_results_with_loss(trainer))
    finally:
        state = update_state(run.path, run_id)
        if has_pending_segments and mode.name not in ("offline", "disabled"):
            _write_summary_segment(_get_init_options(run, options, state), state["summary"])
    if mode.name != "disabled":
        _print_sync_command(run, state)


def _get_init_options(run: RunDirectory, options: Options, state: Options) -> Options:
    init_options = {name: options[name] for name in options.keys() & _INIT_OPTIONS}
    for name in ("id", "project", "entity", "resume", "anonymous"):
        init_options.pop(name, None)
    if state["segments"]:  # these apply to the first segment only
        init_options |= {"fork_from": None, "resume_from": None}
    if not (init_options.get("fork_from") or init_options.get("resume_from")):
        init_options["resume"] = "allow"
    if not (is_agent_trial() and os.environ.get("WANDB_RUN_ID")):
        init_options["id"] = run.state["wandb_id"]
    name = options.get("name") or os.environ.get("WANDB_NAME") or run.path.resolve().name
    init_options |= {"dir": str(run.path), "name": name, "config": flatten_config(run.config)}
    return init_options | _get_destination(options, state)


def _attach_logger(
    trainer: Trainer, experiment: Any, options: Options, create_logger: Callable[..., WandbLogger]
) -> None:
    """Point the Trainer's W&B logger at `experiment`."""
    experiment.define_metric(_STEP_KEY)
    experiment.define_metric("*", step_metric=_STEP_KEY, step_sync=True)
    configured = get_wandb_logger(trainer)
    if type(configured) is not WandbLogger:  # a user's subclass stays, and adopts the open run
        warnings.filterwarnings("ignore", "There is a wandb run already in progress")
        return
    logger_options = {name: options[name] for name in _LOGGER_OPTIONS if name in options}
    attached = create_logger(experiment=experiment, **logger_options)
    trainer.loggers = [attached if logger is configured else logger for logger in trainer.loggers]


def _start_run(init_options: Options, mode_name: str) -> Any:
    if mode_name == "offline":
        settings = _OFFLINE_SETTINGS | init_options.get("settings", {})
        init_options = init_options | {"settings": settings}
    arguments: Options = init_options | {"mode": mode_name}
    try:
        return wandb.init(**arguments)
    except (wandb.Error, ValueError) as error:
        raise HeatboxError(f"W&B: {error}. WANDB_MODE=offline runs without it.") from error


@contextmanager
def _open_run(init_options: Options, mode: Mode) -> Iterator[Any]:
    """Start a run, print where it logs, and finish it with the block's outcome."""
    experiment, exit_code = _start_run(init_options, mode.name), 0
    try:
        if mode.name == "offline":
            directory = Path(experiment.dir).parent
            status = f"offline to {directory}, because {mode.reason}"
        else:
            status = "is disabled" if mode.name == "disabled" else f"online to {experiment.url}"
        print(WANDB_STATUS, status, file=sys.stderr, flush=True)
        yield experiment
    except BaseException as error:
        exit_code = _get_exit_code(error)
        raise
    finally:
        is_terminated = isinstance(sys.exception(), Terminated)
        # SLURM signals every process of a job, so W&B's service may already have exited.
        with suppress(OSError, wandb.Error) if is_terminated else nullcontext():
            experiment.finish(exit_code)
        if is_terminated:
            with suppress(OSError, wandb.Error):
                wandb.teardown(exit_code)  # its exit handler would print a traceback


def _get_exit_code(error: BaseException) -> int:
    if isinstance(error, Terminated) and is_agent_trial():
        return 0  # hyperband has stopped the trial, and W&B has no state for that but "finished"
    return _KILLED_EXIT_CODE if isinstance(error, Terminated) or is_keyboard_interrupt(error) else 1


def _write_summary_segment(init_options: Options, summary: dict[str, Any]) -> None:
    """Write an offline segment with no history, which `wandb sync` uploads after older ones."""
    experiment = _start_run(init_options, "offline")
    experiment.summary.update(summary)
    error = sys.exception()
    experiment.finish(_get_exit_code(error) if error else 0)


def _print_sync_command(run: RunDirectory, state: Options) -> None:
    pending = [s for s in list_segments(run.path, state["run_id"]) if not s.is_uploaded]
    if not pending:
        return
    tokens = ["wandb", "sync"]
    for name in ("project", "entity"):  # an earlier segment may predate the user's choice
        if any(getattr(segment, name) != state[name] for segment in pending):
            tokens += [f"--{name}", state[name]]
    command = f"{shlex.join([*tokens, str(run.path)])}/wandb/offline-run-*"
    print(f"W&B: to upload what was logged offline, run: {command}", file=sys.stderr)
