"""Loads the inputs of an analysis of one run: its network, and its data with the feature cache."""

from argparse import Namespace
from functools import partial

from datamodules import ImageDataModule
from heatbox.analyses.inputs import RunInputs
from heatbox.errors import HeatboxError
from heatbox_cli.runs.run_directory import RunDirectory
from heatbox_cli.training.leakage import validate_evaluation_split
from heatbox_cli.training.lightning_cli import HeatboxCLI
from heatbox_cli.training.restore import restore_run
from lightning_modules import Method

_DEFAULT_SVM_COST = 0.01


def load_run_inputs(
    run: RunDirectory, options: Namespace, overrides: list[str]
) -> tuple[HeatboxCLI, RunInputs]:
    cli = restore_run(run, "analyze", overrides, options.trust_code)
    trainer, model, data = cli.trainer, cli.model, cli.datamodule
    if not (isinstance(model, Method) and isinstance(data, ImageDataModule)):
        raise HeatboxError(f"this analysis needs a run that localizes, got {type(model).__name__}")
    if trainer.world_size > 1:
        raise HeatboxError(f"analyze needs one process, got world_size {trainer.world_size}")
    data.setup("validate" if options.split == "val" else "test")
    if options.name != "objects":  # which accepts the annotations of any dataset
        model.check(data)
    if not data.samples[options.split]:
        raise HeatboxError(f"the dataset has no {options.split} images")
    if data.classes.ids == model.network.classes.ids:
        validate_evaluation_split(run, cli, options.split)
    model.to(trainer.strategy.root_device).network.freeze()
    cost = model.hparams.get("cost", _DEFAULT_SVM_COST)
    iterate_batches = partial(model.create_feature_encoder(trainer).iterate_batches, data)
    return cli, RunInputs(model.network, data, iterate_batches, options.split, cost)
