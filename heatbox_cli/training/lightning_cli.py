"""Parses arguments into a LightningModule, a DataModule and a Trainer."""

import logging
import os
import re
import sys
import warnings
from argparse import ArgumentError
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import Namespace
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, LightningDataModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.plugins import CheckpointIO, LayerSync

import callbacks
import datamodules
import lightning_modules
from heatbox.errors import HeatboxError
from heatbox.io.paths import BEST_CHECKPOINT
from heatbox.io.readers import read_bytes
from heatbox.utils import process
from heatbox.utils.device import select_device, select_dtype
from heatbox.utils.hashing import compute_fingerprint
from heatbox_cli.config.path_options import DATA_PATH_OPTIONS, NAME_OR_PATH_OPTIONS, WEIGHT_OPTIONS
from heatbox_cli.config.stage_overrides import merge_stages
from heatbox_cli.runs.run_directory import Config, DataIds, RunDirectory
from heatbox_cli.training.distributed import (
    TimmSyncBatchNorm,
    detect_launcher_layout,
    is_batch_script,
)
from heatbox_cli.training.library_internals import (
    disable_lightning_recovery,
    keep_options_across_classes,
)
from lightning_modules import Detector, Learner

_TRAINER_DEFAULTS = {
    "devices": 1,
    "max_epochs": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
    "use_distributed_sampler": False,
    "logger": {"class_path": "pytorch_lightning.loggers.WandbLogger"},
}
HARDWARE_OPTIONS = ("accelerator", "devices", "num_nodes", "strategy", "plugins", "sync_batchnorm")
_PRECISIONS = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
# Warnings that do not apply to heatbox, or that concern the libraries' own code.
_IGNORED_WARNINGS = (
    "LightningCLI's args parameter",
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*module.s. in eval mode",
    ".*It is recommended to use `self.log",
    ".*Trying to infer the `batch_size`",
    ".*LeafSpec",
    "The `srun` command is available",
)


class HeatboxCLI(LightningCLI):
    """Parses on construction. `build` creates the objects, once the run directory is known."""

    model: Learner
    datamodule: LightningDataModule
    trainer: Trainer

    def __init__(self, command: str, arguments: list[str], find_user_code: bool = True) -> None:
        _suppress_warnings()
        if find_user_code:
            _add_user_code_paths()
        try:
            super().__init__(
                Learner,
                LightningDataModule,
                subclass_mode_model=True,
                subclass_mode_data=True,
                save_config_callback=None,
                trainer_defaults=_TRAINER_DEFAULTS,
                seed_everything_default=0,
                parser_kwargs={"prog": f"heatbox {command}", "exit_on_error": False},
                args=merge_stages(arguments),
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )
        except ArgumentError as error:
            raise HeatboxError(_summarize_error(error)) from error
        if not self.config.get("data"):
            raise HeatboxError("the recipe must set data, such as datamodules.Folder")
        for option in DATA_PATH_OPTIONS + WEIGHT_OPTIONS:
            key = option.replace(".", ".init_args.")
            if isinstance(path := self.config.get(key), str):
                path = os.path.abspath(os.path.expanduser(path))  # runs are read from anywhere
                if option not in NAME_OR_PATH_OPTIONS or os.path.exists(path):
                    self.config[key] = path
        _validate_trainer_options(self.config.trainer)
        has_slurm_plugin = "SLURMEnvironment" in str(self.config.trainer.plugins)
        self._layout = detect_launcher_layout(has_slurm_plugin)
        for key, count in self._layout.items():
            self.config[f"trainer.{key}"] = count
        try:
            self.resolved: Config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        except (TypeError, ValueError, yaml.YAMLError) as error:
            raise HeatboxError(f"cannot store the config: {_summarize_error(error)}") from error

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        with keep_options_across_classes():
            super().parse_arguments(parser, args)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(callbacks.CheckpointWriter, "checkpoints")
        parser.add_lightning_class_args(callbacks.VisualizationLogger, "pictures")
        parser.add_lightning_class_args(callbacks.ReportLogger, "report")
        parser.add_argument(
            "--stages",
            type=dict[str, Any],
            default={},
            help="Runs to train first, by name, with their options: --stages.NAME.model.lr",
        )

    def compute_data_ids(self) -> DataIds:
        """Return the digests that identify this run's inputs. The DataModule must be set up."""
        ids: DataIds = {"data_id": None}
        if isinstance(data := self.datamodule, datamodules.ImageDataModule):
            ids["data_id"] = data.compute_fingerprint()
            if isinstance(self.model, Detector):
                ids["boxes_id"] = data.compute_box_fingerprint()
            ids["content_id"] = data.compute_content_fingerprint()
        for option, path in self.find_weight_files().items():
            ids[f"{option}_id"] = compute_fingerprint(read_bytes(path, sys.maxsize))
        return ids

    def find_weight_files(self) -> dict[str, Path]:
        """Return the existing weight files and checkpoints that the model's options name."""
        files = {}
        for name in (option.removeprefix("model.") for option in WEIGHT_OPTIONS):
            if isinstance(value := self.model.hparams.get(name), str):
                files[name] = Path(value, BEST_CHECKPOINT) if os.path.isdir(value) else Path(value)
        return {name: path for name, path in files.items() if path.is_file()}

    def instantiate_classes(self) -> None:
        """Do nothing: `build` instantiates them."""

    def build(self, run: RunDirectory, *extra_callbacks: Callback) -> None:
        process.configure_allocator()
        self._run, self._extra_callbacks = run, extra_callbacks
        try:
            # LightningCLI calls this by its name in jsonargparse 4.
            self.parser.instantiate_classes = self.parser.instantiate  # type: ignore[attr-defined]
            super().instantiate_classes()
        except (ValueError, TypeError, MisconfigurationException) as error:
            raise HeatboxError(_summarize_error(error)) from error
        disable_lightning_recovery(self.trainer)

    def instantiate_trainer(self, **_: Any) -> Trainer:
        settings = self.config_init.trainer
        on_cpu = settings.accelerator == "cpu"
        device = torch.device("cpu") if on_cpu else select_device()
        all_callbacks = [*_to_list(settings.callbacks), callbacks.TrainingMonitor()]
        if settings.fast_dev_run:
            self.parser.callback_keys.clear()  # they would write to the run directory
        else:
            all_callbacks += [callbacks.HistoryWriter(), *self._extra_callbacks]
        has_bar = any(isinstance(callback, ProgressBar) for callback in all_callbacks)
        if settings.enable_progress_bar is not False and not has_bar:
            all_callbacks.append(callbacks.MetricProgressBar())
        tune_kernels = not settings.deterministic  # faster, since all batches have one shape
        return super().instantiate_trainer(
            default_root_dir=self._run.path,
            accelerator=device.type if settings.accelerator == "auto" else settings.accelerator,
            precision=settings.precision or _PRECISIONS[select_dtype(device)],
            benchmark=tune_kernels if settings.benchmark is None else settings.benchmark,
            plugins=self._build_plugins(settings),
            callbacks=all_callbacks,
        )

    def _build_plugins(self, settings: Namespace) -> list[Any]:
        plugins = _to_list(settings.plugins)
        defaults: dict[type, Any] = {CheckpointIO: callbacks.AtomicCheckpointIO()}
        if settings.sync_batchnorm:
            defaults[LayerSync] = TimmSyncBatchNorm()
        if is_batch_script() and not self._layout:
            defaults[ClusterEnvironment] = LightningEnvironment()
        missing = [base for base in defaults if not any(isinstance(p, base) for p in plugins)]
        return plugins + [defaults[base] for base in missing]


def _validate_trainer_options(trainer: Namespace) -> None:
    save_dir = trainer.get("logger.init_args.save_dir") if _has_wandb_logger(trainer) else "."
    if trainer.default_root_dir or save_dir != ".":
        directory = trainer.default_root_dir or save_dir
        raise HeatboxError(f"use --run_dir, not default_root_dir or save_dir, got {directory}")
    if trainer.enable_checkpointing is False:
        raise HeatboxError("trainer.enable_checkpointing must be true, got false")
    if batches := trainer.overfit_batches:
        raise HeatboxError(f"trainer.overfit_batches is unsupported and must be 0, got {batches}")
    if (precision := str(trainer.precision)) in ("64", "64-true", "16-true", "bf16-true"):
        raise HeatboxError(f"trainer.precision must be 32, bf16-mixed or 16-mixed, got {precision}")
    if re.search("spawn|fork|notebook", strategy := str(trainer.strategy)):
        raise HeatboxError(f"trainer.strategy must be ddp for several processes, got {strategy}")


def _has_wandb_logger(trainer: Namespace) -> bool:
    return str(trainer.get("logger.class_path")).endswith(".WandbLogger")


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []


def _summarize_error(error: BaseException) -> str:
    """Return the lines of a jsonargparse error that state its cause."""
    lines = [line.strip(" -") for line in str(error).splitlines()]
    boilerplate = r"Errors:|Subtypes:|Given value|Does not validate|Expected a <class 'NoneT|$"
    return " ".join(dict.fromkeys(line for line in lines if not re.match(boilerplate, line)))[:600]


def _suppress_warnings() -> None:
    for message in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    warnings.filterwarnings("ignore", module="jsonargparse")
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="pytorch_lightning")
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


def _add_user_code_paths() -> None:
    """Let `class_path` name modules in the working directory, also in packages named like ours."""
    working_directory = Path.cwd()
    if str(working_directory) not in sys.path:
        sys.path.append(str(working_directory))
    for package in (callbacks, datamodules, lightning_modules):
        if (directory := str(working_directory / package.__name__)) not in package.__path__:
            package.__path__.append(directory)
