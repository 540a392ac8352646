"""Sets a Relation Network's classes from support images or attributes, without training."""

import os
from collections.abc import Iterable, Mapping
from itertools import batched
from pathlib import Path

import torch
from torch import Tensor

from heatbox.data.attributes import read_attributes
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.inference.images import load_image, stack_images
from heatbox.io.discovery import is_hidden
from heatbox.io.image_files import find_images, validate_image_file
from heatbox.io.images import ImageSource, decode_image, to_image_iterable
from heatbox.networks import Network, RelationNetwork, ZeroShotNetwork
from heatbox.records import Classes
from heatbox.utils.device import autocast, select_inference_batch_size

Support = str | os.PathLike[str] | Mapping[str, ImageSource | Iterable[ImageSource]]


@torch.no_grad()
def configure_classes(
    network: Network,
    support: Support | None,
    attributes: str | os.PathLike[str] | None,
    device: torch.device,
) -> None:
    """Set a few-shot or zero-shot network's classes. Raises `HeatboxError` for other input."""
    zero_shot = isinstance(network, ZeroShotNetwork)
    few_shot = isinstance(network, RelationNetwork) and not zero_shot
    if attributes is not None and not zero_shot:
        raise HeatboxError("--attributes is for zero-shot models, such as relation/cub_zero_shot")
    if support is not None and not few_shot:
        raise HeatboxError("--support is for few-shot models, such as relation/omniglot")
    if isinstance(network, ZeroShotNetwork):
        if attributes:
            table = read_attributes(Path(attributes).expanduser())
            if len(table.rows) < 2:
                raise HeatboxError(f"{table.path} must describe at least 2 classes, got one class")
            values = table.select_columns(network.settings["columns"])
            network.replace_classes(table.rows, torch.from_numpy(values))
        network.set_prototypes(network.classes, network.compute_prototypes(slice(None)))
    elif isinstance(network, RelationNetwork):
        examples = _get_examples(support)
        prototypes = [_compute_prototype(network, *item, device) for item in examples.items()]
        network.set_prototypes(Classes(tuple(examples), tuple(examples)), torch.stack(prototypes))


def _get_examples(support: Support | None) -> dict[str, Iterable[ImageSource]]:
    if support is None:
        raise HeatboxError("a few-shot model needs --support, with one subdirectory per class")
    if not isinstance(support, Mapping | str | os.PathLike):
        raise HeatboxError(
            "support must be a directory or a dict from class names to images, "
            f"got {type(support).__name__}"
        )
    images_by_name = support if isinstance(support, Mapping) else _read_examples(Path(support))
    examples = {str(name): to_image_iterable(images) for name, images in images_by_name.items()}
    if len(examples) < 2:
        source = "support" if images_by_name is support else support
        raise HeatboxError(f"{source} must have at least 2 classes, got {len(examples)}")
    return examples


def _read_examples(directory: Path) -> dict[str, list[Path]]:
    """Map each subdirectory's name to its images or, without subdirectories, each image's stem.

    Raises:
        HeatboxError: Some examples cannot be decoded. The message lists all of them, because
            skipping one would change every prediction.
    """
    with wrap_read_errors(directory := directory.expanduser()):
        entries = [directory / name for name in os.listdir(directory) if not is_hidden(name)]
    examples: dict[str, list[Path]] = {path.name: [] for path in sorted(entries) if path.is_dir()}
    has_subdirectories, errors = bool(examples), []
    for path in find_images(directory):
        try:
            validate_image_file(path)
            decode_image(path, 1)
        except HeatboxError as error:
            errors.append(str(error))
            continue
        if path.parent != directory:
            examples[path.relative_to(directory).parts[0]].append(path)
        elif has_subdirectories:
            raise HeatboxError(f"{path} must be inside one of the class directories")
        else:
            examples.setdefault(path.stem, []).append(path)
    if errors:
        raise HeatboxError("\n".join([f"{len(errors)} support image(s) failed:", *errors]))
    return examples


def _compute_prototype(
    network: RelationNetwork, name: str, images: Iterable[ImageSource], device: torch.device
) -> Tensor:
    """Return the mean embedding, so that classes with more examples are not favored."""
    total, count = torch.zeros((), device=device), 0
    for chunk in batched(images, select_inference_batch_size(device), strict=False):
        pixels = (load_image(source, network.preprocessing)[0] for source in chunk)
        with autocast(device):
            maps = network.encode(stack_images(pixels, device))
        total, count = total + maps.float().sum(0), count + len(chunk)
    if not count:
        raise HeatboxError(f"the support class {name!r} has no image")
    return total / count
