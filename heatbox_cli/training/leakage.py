"""Rejects an evaluation on images that the checkpoint was trained or selected on."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from heatbox.checkpoint.serialization import read_checkpoint
from heatbox.errors import HeatboxError
from heatbox.interfaces import ImageData
from heatbox.io.cache import Keys
from heatbox.io.integrity import IMAGE_DIGESTS
from heatbox.records import Split
from heatbox_cli.runs.run_directory import Config, RunDirectory
from heatbox_cli.training.lightning_cli import HeatboxCLI
from heatbox_cli.training.trust import parse_run_config

# The splits of a checkpoint's own data that must not overlap each evaluated split.
_DISJOINT_SPLITS: dict[Split, tuple[Split, ...]] = {"val": ("train",), "test": ("train", "val")}


def validate_evaluation_split(
    run: RunDirectory, cli: HeatboxCLI, split: Split, checkpoint_path: Path | None = None
) -> None:
    """Check `split` against the evaluated checkpoint, and against the models that it builds on."""
    if not isinstance(data := cli.datamodule, ImageData):
        return
    if cli.model.trains:
        validate_same_split(run, data, split)
    validate_no_overlap(checkpoint_path or run.best, data, split, cli.resolved["data"])
    for option, path in cli.find_weight_files().items():
        if option in ("classifier", "finetuned"):
            if source_run := RunDirectory.find_for_model(path):
                validate_same_split(source_run, data, split)
            validate_no_overlap(path, data, split, cli.resolved["data"])


def validate_same_split(run: RunDirectory, data: ImageData, split: Split) -> None:
    """Raise `HeatboxError` if `split` is generated from other images or options than `run`'s."""
    fitted = run.config["data"].get("init_args", {})
    for name in ("val_fraction", "split_seed"):  # any DataModule may have these, a user's too
        if split == "val" and name in fitted and getattr(data, name, fitted[name]) != fitted[name]:
            raise HeatboxError(
                f"{run.path} was fitted with data.{name} {fitted[name]}, so another val split "
                "might hold its training images"
            )
    if data.is_generated_split(split):
        data.setup("fit")
        if data.compute_fingerprint() != run.state["data_id"]:
            raise HeatboxError(
                f"these are not the images and splits that {run.path} was fitted on, so a {split} "
                f"split generated from them might hold its training images. Put the images to "
                f"evaluate in a directory named {split}."
            )


def validate_no_overlap(
    checkpoint_path: Path, data: ImageData, split: Split, data_config: Config | None = None
) -> None:
    """Compare the content of the images of `split` with those that a checkpoint has used.

    Args:
        data: A DataModule that is set up for `split`.
        data_config: The options of `data`. If they are those of the checkpoint's run, that run's
            dataset is not opened a second time.

    Raises:
        HeatboxError: If they overlap, or if that is possible and cannot be checked.
    """
    checkpoint = read_checkpoint(checkpoint_path)
    used_digests = _get_recorded_digests(checkpoint)
    if used_digests is None:
        if not checkpoint.get("global_step"):
            return
        used_digests = _reconstruct_digests(checkpoint_path, data, split, data_config)
    for used_split in _DISJOINT_SPLITS[split]:
        is_leaked = np.isin(data.digests[split], used_digests.get(used_split, []))
        if is_leaked.any():  # a benchmark's own splits may share a file, as CUB's do
            with suppress(HeatboxError):
                data.setup("fit")
            for own_split in _DISJOINT_SPLITS[split]:
                is_leaked &= ~np.isin(data.digests[split], data.digests.get(own_split, []))
        if is_leaked.any():
            use = "trained" if used_split == "train" else "validated"
            raise HeatboxError(
                f"{checkpoint_path} was {use} on {is_leaked.sum()} of these {len(is_leaked)} "
                f"{split} images, such as {data.samples[split][int(is_leaked.argmax())].path}. "
                "Evaluate it on its own run's split, or on other images."
            )


def _get_recorded_digests(checkpoint: Mapping[str, Any]) -> dict[Split, Keys] | None:
    for state in checkpoint.values():  # Lightning names a DataModule's state after its class
        if isinstance(state, dict) and IMAGE_DIGESTS in state:
            digests = state[IMAGE_DIGESTS]
            return {split: values.numpy().view(np.uint64) for split, values in digests.items()}
    return None


def _reconstruct_digests(
    checkpoint_path: Path, data: ImageData, split: Split, data_config: Config | None
) -> dict[Split, Keys]:
    """Return the digests of a checkpoint that records none, from the data that its run names."""
    source_run = RunDirectory.find_for_model(checkpoint_path)
    if source_run is None:
        if data.is_generated_split(split):
            raise HeatboxError(
                f"{checkpoint_path} does not record its training images, and this {split} split "
                "may hold some. Pass the checkpoint by its path in its run directory."
            )
        return {}
    if data_config == source_run.config.get("data"):
        validate_same_split(source_run, data, split)
        return {}
    with suppress(HeatboxError, KeyError):  # its data may have moved, or its code be untrusted
        config = {key: source_run.config[key] for key in ("model", "data")}
        source = parse_run_config(source_run, "test", config, [], trust_code=False)
        source.build(source_run)
        if isinstance(source_data := source.datamodule, ImageData):
            source_data.setup("fit")
            if source_data.compute_fingerprint() == source_run.state["data_id"]:
                return source_data.digests
    validate_same_split(source_run, data, split)
    return {}
