"""Inference of an image's split and class from its directory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from heatbox.data.formats.annotation import parse_split_name
from heatbox.errors import HeatboxError
from heatbox.records import Split


class DirectoryLabel(NamedTuple):
    split: Split | None
    class_name: str | None  # None for images outside every class or split directory
    subdirectory: str | None = None  # of the class directory


def infer_directory_labels(root: Path, images: Sequence[Path]) -> dict[Path, DirectoryLabel]:
    """Return the split and class of each directory that contains one of `images`."""
    directories = {path: path.relative_to(root).parts for path in {i.parent for i in images}}
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in directories.values():
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    split_parents = {parent for parent in children if _contains_splits(root, parent, children)}
    splits: dict[Path, Split | None] = {}
    class_parts: dict[Path, list[str]] = {}
    for path, parts in directories.items():
        depth = next((d for d in range(len(parts)) if parts[:d] in split_parents), len(parts))
        splits[path] = parse_split_name(parts[depth]) if depth < len(parts) else None
        is_repeated = parts[depth + 1 : depth + 2] == parts[depth : depth + 1]  # train/train/
        other_parts = [*parts[:depth], *parts[depth + 1 + is_repeated :]]
        class_parts[path] = other_parts if splits[path] or not split_parents else []
    levels = zip(*filter(None, class_parts.values()), strict=False)
    prefix = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    is_single_class = all(len(parts) <= len(prefix) for parts in class_parts.values())
    single_name = prefix[-1] if prefix else root.resolve().name
    labels = {}
    for path, split in splits.items():
        if is_single_class:
            is_labeled = class_parts[path] if prefix else split or not split_parents
            labels[path] = DirectoryLabel(split, single_name if is_labeled else None)
        else:
            class_name, subdirectory, *_ = *class_parts[path][len(prefix) :], None, None
            labels[path] = DirectoryLabel(split, class_name, subdirectory)
    return labels


def validate_class_directories(root: Path, labels: Iterable[DirectoryLabel]) -> None:
    """Reject `a/cat, a/dog, b/cat, b/dog`, where either level may be the classes."""
    subdirectories = defaultdict(set)
    for label in labels:
        if label.class_name:
            subdirectories[label.class_name].add(label.subdirectory)
    first, *others = subdirectories.values() or [set()]
    if others and len(first - {None}) > 1 and all(other == first for other in others):
        raise HeatboxError(
            f"{root}: {', '.join(sorted(subdirectories)[:3])} have the same subdirectories. Name "
            "them train, val and test if they are splits, or else pass --data.format classes."
        )


def _contains_splits(
    root: Path, parent: tuple[str, ...], children: dict[tuple[str, ...], set[str]]
) -> bool:
    """Distinguish the splits train/ and val/ from the classes bus/ and train/."""
    names = sorted(children[parent])
    splits = [name for name in names if parse_split_name(name)]
    if 1 < len(splits) < len(names):
        other = next(name for name in names if name not in splits)
        raise HeatboxError(
            f"{root.joinpath(*parent)} contains the splits {', '.join(splits)} and also {other}: "
            "move that directory into a split, or out of the dataset"
        )
    # A single train/ is a class only if it is a leaf directory directly inside a split.
    is_single_leaf = len(names) == 1 and parent and (*parent, names[0]) not in children
    return splits == names and not (is_single_leaf and parse_split_name(parent[-1]))
