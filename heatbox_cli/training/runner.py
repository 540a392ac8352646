"""Fits a run with its stages, and evaluates it."""

from pathlib import Path

from pytorch_lightning import Callback

from callbacks import DetectionWriter, MapWriter
from datamodules import ImageDataModule
from heatbox.errors import HeatboxError
from heatbox.interfaces import ImageData
from heatbox.records import Split
from heatbox_cli.runs.run_directory import RunDirectory, get_default_run_path
from heatbox_cli.runs.tables import print_results
from heatbox_cli.tracking.wandb_run import get_wandb_id, log_checkpoint, track_evaluation, track_fit
from heatbox_cli.training.distributed import lock_run, manage_process_group, requeue_run
from heatbox_cli.training.fitting import train_and_validate
from heatbox_cli.training.leakage import validate_evaluation_split, validate_same_split
from heatbox_cli.training.lightning_cli import HeatboxCLI
from heatbox_cli.training.restore import restore_run
from heatbox_cli.training.stages import dry_run_stages, plan_stages, run_stages
from heatbox_cli.training.trust import trust_run
from lightning_modules import Detector, Method

_WRITERS: dict[str, type[Callback]] = {"maps": MapWriter, "detections": DetectionWriter}


def fit_run(arguments: list[str], run_dir: Path | None, name: str) -> None:
    """Train or resume a run. Without `run_dir`, its directory is `runs/<name>-<config digest>`."""
    cli = HeatboxCLI("fit", arguments)
    wandb_id = get_wandb_id(cli.resolved)
    run = RunDirectory(run_dir or get_default_run_path(name, cli.resolved, wandb_id))
    cli.build(run)
    with requeue_run(run, cli.trainer, "fit"):
        _fit(cli, run, wandb_id)


def _fit(cli: HeatboxCLI, run: RunDirectory, wandb_id: str | None) -> None:
    trainer, model, data, config = cli.trainer, cli.model, cli.datamodule, cli.resolved
    if isinstance(data, ImageDataModule):
        if not run.last.exists():
            data.verify_all_splits()
        if trainer.is_global_zero and (summary := data.format_summary()):
            print(summary, flush=True)
    data.setup("fit" if model.trains else "validate")  # invalid data must create no directory
    stages = []
    if trainer.fast_dev_run or not (run.finished or run.last.exists()):  # type: ignore[attr-defined]
        model.check(data)
        finetuned_path = model.hparams.get("finetuned")
        source_run = finetuned_path and RunDirectory.find_for_model(Path(finetuned_path))
        if source_run and isinstance(data, ImageData):
            validate_same_split(source_run, data, "val")
        stages = plan_stages(cli, run)
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        dry_run_stages(cli, stages)
        return _dry_run(cli, "fit" if model.trains else "validate")
    data_ids = cli.compute_data_ids()
    run.validate_same_run(config, data_ids)
    if not run.finished:
        with lock_run(run, trainer):
            if trainer.is_global_zero:
                run.validate_same_run(config, data_ids)  # it may have changed before the lock
                run.start(config, data_ids, wandb_id)
                trust_run(run)
            with track_fit(trainer, config, run, [stage.cli.resolved for stage in stages]):
                run_stages(cli, stages)
                train_and_validate(cli, run)
                if trainer.is_global_zero:
                    log_checkpoint(trainer, config, run)
                    run.mark_finished()
    elif trainer.is_global_zero:
        print(f"{run.path} has already finished. For a new run, choose another --run_dir.")
    if trainer.is_global_zero:
        print_results(run)


def _dry_run(cli: HeatboxCLI, command: str) -> None:
    with manage_process_group(cli.trainer):
        getattr(cli.trainer, command)(cli.model, datamodule=cli.datamodule)
    print("fast_dev_run succeeded. Nothing was saved.")


def _select_threshold(cli: HeatboxCLI) -> None:
    """Select the threshold on the validation split again, if the recipe takes it from there."""
    if cli.model.hparams["threshold"] == "validation":
        cli.datamodule.setup("validate")
        cli.trainer.validate(cli.model, datamodule=cli.datamodule, verbose=False)


def evaluate_run(
    run: RunDirectory,
    command: str,
    split: Split,
    overrides: list[str],
    checkpoint_path: Path | None,
    save: str | None,
    trust_code: bool,
) -> None:
    """Run `command`, which is `validate` or `test`, and record the metrics of `split`."""
    writers = [_WRITERS[save]()] if save else []
    cli = restore_run(run, command, overrides, trust_code, checkpoint_path, *writers)
    trainer, model, data, config = cli.trainer, cli.model, cli.datamodule, cli.resolved
    with requeue_run(run, trainer, command):
        savable = (
            "detections" if isinstance(model, Detector) else isinstance(model, Method) and "maps"
        )
        if save and save != savable:
            raise HeatboxError(f"{type(model).__name__} has no {save} to save")
        model.check(data)
        data.setup(command)
        validate_evaluation_split(run, cli, split, checkpoint_path)
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return _dry_run(cli, command)
        with lock_run(run, trainer), track_evaluation(trainer, config, run, overrides):
            if isinstance(model, Method) and not model.is_threshold_selected:
                _select_threshold(cli)
            getattr(trainer, command)(model, datamodule=data, verbose=False)
            if not model.results:
                qualifier = " with annotated objects" * isinstance(model, Detector)
                raise HeatboxError(f"the dataset has no {split} images{qualifier}")
            if trainer.is_global_zero:
                path = checkpoint_path or run.best
                settings = {"command": command, "checkpoint": str(path), "config": config}
                run.write_metrics(split, model.results, settings)
        if trainer.is_global_zero:
            print_results(run)
            if save:
                print(f"{save.capitalize()}: {run.path / split}")
