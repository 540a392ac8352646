"""Reads and writes checkpoints: Lightning's format, plus metadata that rebuilds the network."""

import io
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from heatbox.checkpoint.migrations import FORMAT_VERSION, METADATA_KEY, migrate_checkpoint
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.atomic import atomic_write
from heatbox.io.legacy_weights import load_weights
from heatbox.io.paths import BEST_CHECKPOINT
from heatbox.io.readers import read_yaml
from heatbox.maps import BoxRule
from heatbox.networks import Network, SerializableModule
from heatbox.records import Classes

_MALFORMED_ERRORS = (KeyError, TypeError, AttributeError)
_NEGATIVE_FIELDS = ("has_negatives", "negative_name")
_CAPTION_DATAMODULES = ("Captions", "CaptionedScenes")


class ForeignCheckpointError(HeatboxError):
    """A valid weights file that heatbox did not write."""


def serialize_network(network: SerializableModule) -> dict[str, Any]:
    """Return the plain data that a checkpoint stores under `METADATA_KEY`."""
    metadata = {"format_version": FORMAT_VERSION, **network.get_config()}
    if isinstance(network, Network):
        metadata |= {n: asdict(getattr(network, n)) for n in ("classes", "preprocessing", "rule")}
        metadata["negatives"] = {name: metadata["classes"].pop(name) for name in _NEGATIVE_FIELDS}
        metadata["class_threshold"] = network.class_threshold
    return metadata


def write_checkpoint(checkpoint: Mapping[str, Any], path: Path) -> None:
    content = io.BytesIO()
    torch.save(checkpoint, content)  # saving directly to a file would hide ENOSPC
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content.getbuffer())


def write_network(network: SerializableModule, path: Path) -> None:
    """Write a checkpoint without training state."""
    state = network.state_dict(prefix="network.")
    write_checkpoint({METADATA_KEY: serialize_network(network), "state_dict": state}, path)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read and migrate a checkpoint without running code from it, or raise `HeatboxError`."""
    if not path.is_file():
        raise HeatboxError(f"there is no checkpoint at {path}")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if corrupt_member := archive.testzip():  # torch would load flipped bits as weights
                    raise ValueError(corrupt_member)
        with path.open("rb") as file:
            checkpoint = load_weights(file)
    except Exception as error:  # corruption raises almost any type
        raise HeatboxError(f"{path} is damaged, or holds more than weights and settings") from error
    if not isinstance(checkpoint, dict) or METADATA_KEY not in checkpoint:
        raise ForeignCheckpointError(f"{path} is not a heatbox checkpoint")
    with wrap_read_errors(path, *_MALFORMED_ERRORS):
        if (version := checkpoint[METADATA_KEY]["format_version"]) > FORMAT_VERSION:
            raise HeatboxError(f"{path} has format version {version}: it needs a newer heatbox")
        migrate_checkpoint(checkpoint)
    return checkpoint


def get_stored_classes(checkpoint: Mapping[str, Any]) -> Classes:
    metadata = checkpoint[METADATA_KEY]
    return Classes(**metadata["classes"], **metadata.get("negatives", {}))


def get_stored_setting(checkpoint: Mapping[str, Any], name: str) -> Any:
    """Return a setting of the stored network. Raises `HeatboxError` if it has no such setting."""
    if name not in (metadata := checkpoint[METADATA_KEY])["settings"]:
        raise HeatboxError(
            f"the checkpoint does not fit the model: it holds a {metadata['network']}"
        )
    return metadata["settings"][name]


def restore_state(network: nn.Module, checkpoint: Mapping[str, Any], part: str = "network") -> None:
    """Load the weights with the prefix `part`, and a `Network`'s preprocessing and thresholds."""
    state = {
        name.removeprefix(f"{part}."): value
        for name, value in checkpoint["state_dict"].items()
        if name.startswith(f"{part}.")
    }
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        stored = checkpoint[METADATA_KEY]["settings"]
        current = getattr(network, "settings", stored)
        changed = [f"{k} {v}" for k, v in stored.items() if current.get(k) != v]
        cause = f"it was trained with {', '.join(changed)}" if changed else str(error)[:300]
        raise HeatboxError(f"the checkpoint does not fit the model: {cause}") from error
    if isinstance(network, Network):
        metadata = checkpoint[METADATA_KEY]
        interpolation = metadata["preprocessing"]["interpolation"]
        network.preprocessing = replace(network.preprocessing, interpolation=interpolation)
        network.rule = BoxRule(**metadata["rule"])
        network.class_threshold = metadata.get("class_threshold", network.class_threshold)


def rebuild_network(checkpoint: Mapping[str, Any]) -> Any:
    classes = [get_stored_classes(checkpoint)] if "classes" in checkpoint[METADATA_KEY] else []
    network = SerializableModule.from_config(checkpoint[METADATA_KEY], *classes)
    restore_state(network, checkpoint)
    return network


def load_module[Module](path: Path, module_class: type[Module], description: str) -> Module:
    """Load a `module_class` from a run directory or a checkpoint. `description` is for errors."""
    with wrap_read_errors(path, *_MALFORMED_ERRORS):
        checkpoint = read_checkpoint(file := path / BEST_CHECKPOINT if path.is_dir() else path)
        metadata = checkpoint[METADATA_KEY]
        if "negatives" not in metadata and metadata.get("classes", {}).get("multilabel"):
            metadata["negatives"] = _infer_negatives(file, len(metadata["classes"]["ids"]))
        network = rebuild_network(checkpoint)
    if not isinstance(network, module_class):
        raise HeatboxError(f"{path} holds a {type(network).__name__}, and {description} is needed")
    return network


def _infer_negatives(checkpoint_path: Path, class_count: int) -> dict[str, Any]:
    """Return the "negatives" entry for a multi-label checkpoint that was written without one.

    The run's `config.yaml`, if there is one, is parsed as plain data and imports nothing.
    """
    # A single class is multi-label only because some images lack it.
    has_negatives, name = class_count == 1, None
    directory = checkpoint_path.resolve().parent
    if directory.name == Path(BEST_CHECKPOINT).parent.name:
        directory = directory.parent
    with suppress(HeatboxError, *_MALFORMED_ERRORS):
        data = read_yaml(directory / "config.yaml")["data"]
        options = data.get("init_args", {})
        name = None if options.get("negatives") is None else str(options["negatives"])
        has_negatives |= name is not None or bool(options.get("keep_empty"))
        has_negatives |= data["class_path"].rpartition(".")[2] in _CAPTION_DATAMODULES
    return {"has_negatives": has_negatives, "negative_name": name}
