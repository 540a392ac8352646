"""Loads the inputs of an analysis that compares classifiers: the models and their images."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from heatbox.analyses.inputs import AnalyzedModel, ImageSet, ModelInputs, sample_stratified
from heatbox.checkpoint.factory import is_timm_name, load_network
from heatbox.checkpoint.serialization import ForeignCheckpointError, read_checkpoint
from heatbox.errors import HeatboxError
from heatbox.interfaces import ClassSplitData, ImageData
from heatbox.io.paths import BEST_CHECKPOINT
from heatbox.networks import GCNetwork
from heatbox.networks.timm_classifier import (
    TimmClassifier,
    get_imagenet_classes,
    match_class_indices,
)
from heatbox.records import Classes, Split
from heatbox.utils.device import select_device
from heatbox_cli.config.recipes import find_configs
from heatbox_cli.runs.run_directory import RunDirectory
from heatbox_cli.training.leakage import validate_no_overlap, validate_same_split
from heatbox_cli.training.lightning_cli import HeatboxCLI
from heatbox_cli.training.trust import parse_run_config

_TIMM_HINT = ", since it goes by WordNet ids"


def load_model_inputs(
    runs: list[RunDirectory], options: Namespace, overrides: list[str]
) -> tuple[HeatboxCLI, ModelInputs]:
    """Load `options.models`, and the dataset of the first of their `runs`, or else ImageNet."""
    cli = _parse_config(runs, options, overrides)
    cli.build(RunDirectory(options.out))
    data = cli.datamodule
    if not isinstance(data, ImageData) or isinstance(data, ClassSplitData):
        raise HeatboxError(
            f"this analysis needs images of fixed classes, got {type(data).__name__}"
        )
    data.setup("validate" if options.split == "val" else "test")
    if not data.samples[options.split]:
        raise HeatboxError(f"the dataset has no {options.split} images")
    _validate_split(runs, options.models, data, options.split)
    models = [_load_model(name, data.classes).to(select_device()) for name in options.models]
    preprocessing = max(models, key=lambda model: model.size).network.preprocessing
    images = ImageSet(
        sample_stratified(data.samples[options.split], options.images, options.seed),
        data.classes,
        replace(preprocessing, size=vars(options).get("size") or preprocessing.size),
        select_device(),
    )
    return cli, ModelInputs(models, images, options.seed)


def _parse_config(runs: list[RunDirectory], options: Namespace, overrides: list[str]) -> HeatboxCLI:
    flags = overrides[:1] + [argument for argument in overrides if argument.startswith("--")]
    if unsupported := [flag for flag in flags if not flag.startswith(("--data", "--config"))]:
        raise HeatboxError(
            f"analyze {options.name} takes the models, then its own options, --config and "
            f"--data.*, got {unsupported[0]}"
        )
    overrides = find_configs(overrides)[0]
    if not runs:
        return HeatboxCLI("analyze", find_configs(["-c", "cam/imagenet_quick"])[0] + overrides)
    config = {key: value for key, value in runs[0].config.items() if key in ("model", "data")}
    return parse_run_config(runs[0], "analyze", config, overrides, options.trust_code)


def _validate_split(
    runs: list[RunDirectory], names: list[str], data: ImageData, split: Split
) -> None:
    for run in runs:
        if read_checkpoint(run.best)["global_step"]:
            validate_same_split(run, data, split)
    for path in (Path(name).expanduser() for name in names):
        if path.exists():
            checkpoint_path = path / BEST_CHECKPOINT if path.is_dir() else path
            with suppress(ForeignCheckpointError):  # a released BagNet's file
                validate_no_overlap(checkpoint_path, data, split)


def _load_model(name: str, classes: Classes) -> AnalyzedModel:
    if is_timm_name(name):
        match_class_indices(get_imagenet_classes(name), classes, name, _TIMM_HINT)
        return AnalyzedModel(name, TimmClassifier(classes, name), classes)
    (network := load_network(name)).freeze()
    if network.search:
        raise HeatboxError(f"this analysis needs classifiers, and {name} is a detector")
    if isinstance(network, GCNetwork):  # its classifier gives the logits, at that one's image size
        return AnalyzedModel(name, network.classifier.module, classes)
    return AnalyzedModel(name, network, classes)
