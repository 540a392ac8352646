"""Format-independent annotation records, and parsing of split names."""

import re
from pathlib import Path
from typing import NamedTuple

from heatbox.records import Box, Split
from heatbox.utils.text import normalize_name

_SPLIT_ALIASES: dict[str, Split] = {
    "train": "train", "training": "train", "trainval": "train", "val": "val", "valid": "val",
    "validation": "val", "test": "test", "testing": "test", "eval": "val",
}  # fmt: skip
_STOP_WORDS = {"", "set", "data", "dataset", "images", "imgs", "img", "seg", "split"}


class ObjectAnnotation(NamedTuple):
    """A class that is present in an image, with an optional XYXY bounding box."""

    name: str
    box: Box | None = None
    difficult: bool = False
    crowd: bool = False


class ImageAnnotation(NamedTuple):
    """The annotation of one image by one file or table row."""

    image: Path
    objects: list[ObjectAnnotation]
    source: Path
    split: Split | None = None
    size: tuple[int, int] | None = None  # the boxes' coordinate range; (1, 1) if normalized


def parse_split_name(name: str) -> Split | None:
    """Recognize `val`, `Validation`, `val2017` or `test_set`, but not `test_tube`."""
    words = [w for w in re.split(r"[\W_\d]+", normalize_name(name)) if w not in _STOP_WORDS]
    return _SPLIT_ALIASES.get(words[0]) if len(words) == 1 else None


def infer_file_split(path: Path) -> Split | None:
    """Recognize `instances_val2017.json` or `test-labels.csv`, but not `train_test_split.csv`."""
    splits = {split for word in re.split(r"[\W_]+", path.stem) if (split := parse_split_name(word))}
    return splits.pop() if len(splits) == 1 else None
