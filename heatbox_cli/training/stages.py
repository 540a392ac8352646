"""The runs that a method needs before its own. Each is an ordinary run, in RUN/stages/NAME."""

import json
from typing import Any, NamedTuple

from pytorch_lightning import seed_everything

from heatbox.checkpoint.serialization import read_checkpoint, rebuild_network
from heatbox.errors import HeatboxError, format_suggestion
from heatbox_cli.config.recipes import find_configs
from heatbox_cli.runs.run_directory import RunDirectory
from heatbox_cli.tracking.wandb_run import track_stage
from heatbox_cli.training.distributed import manage_process_group
from heatbox_cli.training.fitting import train_and_validate
from heatbox_cli.training.lightning_cli import HARDWARE_OPTIONS, HeatboxCLI
from heatbox_cli.training.trust import trust_run

_INHERITED_TRAINER_OPTIONS = (
    *HARDWARE_OPTIONS, "precision", "deterministic", "benchmark", "logger", "log_every_n_steps",
    "enable_progress_bar", "fast_dev_run",
)  # fmt: skip


class Stage(NamedTuple):
    name: str
    cli: HeatboxCLI
    run: RunDirectory


def plan_stages(main_cli: HeatboxCLI, run: RunDirectory) -> list[Stage]:
    """Parse the missing stages, so that an error in any is raised before the first trains."""
    configured = main_cli.resolved["stages"]
    if unknown := [name for name in configured if name not in main_cli.model.stage_names]:
        hint = format_suggestion(unknown[0], main_cli.model.stage_names)
        raise HeatboxError(f"{type(main_cli.model).__name__} has no stage {unknown[0]}.{hint}")
    stages = []
    for name, required in main_cli.model.missing_stages().items():
        if name not in configured:
            raise HeatboxError(f"the model has no {name}, and the recipe no stages.{name}")
        for key in configured[name].keys() & required.keys():
            if configured[name][key] != required[key]:
                raise HeatboxError(f"stages.{name}.{key} is inherited from the run: set --{key}")
        try:
            cli = HeatboxCLI("fit", _build_arguments(main_cli, configured[name] | required))
            for key in HARDWARE_OPTIONS:
                if cli.resolved["trainer"][key] != main_cli.resolved["trainer"][key]:
                    raise HeatboxError(f"trainer.{key} is set for the whole run, not for a stage")
            cli.build(stage_run := RunDirectory(run.path / "stages" / name))
        except HeatboxError as error:
            raise HeatboxError(f"stages.{name}: {error}") from error
        stages.append(Stage(name, cli, stage_run))
    return stages


def run_stages(main_cli: HeatboxCLI, stages: list[Stage]) -> None:
    """Train the unfinished stages, and pass each stage's best network to the main module."""
    for name, cli, run in stages:
        data, is_global_zero = cli.datamodule, cli.trainer.is_global_zero
        cli.model.check(data)
        data.setup("fit")
        data_ids = cli.compute_data_ids()
        run.validate_same_run(cli.resolved, data_ids)
        if not run.finished:
            if is_global_zero:
                print(f"Stage {name}: {run.path}", flush=True)
                run.start(cli.resolved, data_ids, None)
                trust_run(run)
            track_stage(main_cli.trainer, cli.trainer, name)
            _reset_seed(cli)
            with manage_process_group(cli.trainer, is_last=False):
                train_and_validate(cli, run)
                if is_global_zero:
                    run.mark_finished()
        main_cli.model.receive(name, rebuild_network(read_checkpoint(run.best)))
    _reset_seed(main_cli)


def dry_run_stages(main_cli: HeatboxCLI, stages: list[Stage]) -> None:
    """Run the stages under `fast_dev_run`, saving nothing."""
    for name, cli, _ in stages:
        with manage_process_group(cli.trainer, is_last=False):
            run_loop = cli.trainer.fit if cli.model.trains else cli.trainer.validate
            run_loop(cli.model, datamodule=cli.datamodule)
        main_cli.model.receive(name, cli.model.network)


def _build_arguments(main_cli: HeatboxCLI, options: dict[str, Any]) -> list[str]:
    """Return a stage's arguments: the run's data, seed and hardware, then its own `options`."""
    config = main_cli.resolved
    inherited = {key: config[key] for key in ("seed_everything", "data", "pictures", "report")}
    inherited["trainer"] = {key: config["trainer"][key] for key in _INHERITED_TRAINER_OPTIONS}
    arguments = ["--config", json.dumps(inherited, ensure_ascii=False)]
    for key in sorted(options, key=lambda key: (key != "config", "." in key)):
        text = options[key] if isinstance(options[key], str) else json.dumps(options[key])
        arguments.append(f"--{key}={text}")
    return find_configs(arguments)[0]


def _reset_seed(cli: HeatboxCLI) -> None:
    """A run's weights must not depend on whether the stages before it were trained or reused."""
    if (seed := cli.resolved["seed_everything"]) is not False:
        seed_everything(seed, workers=True, verbose=False)
