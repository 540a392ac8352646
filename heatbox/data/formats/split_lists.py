"""Splits defined by lists of images or of directories."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from heatbox.data.formats.annotation import ImageAnnotation, parse_split_name
from heatbox.data.formats.path_resolver import ImagePathResolver
from heatbox.data.formats.yolo import is_yolo
from heatbox.io.readers import read_text
from heatbox.records import Split
from heatbox.utils.text import normalize_name


def read_split_lists(
    files: Sequence[Path], resolver: ImagePathResolver
) -> Iterator[ImageAnnotation]:
    """Read lists such as ImageSets/Main/val.txt and meta/train.txt."""
    paths = [
        path
        for path in files
        if path.suffix.lower() == ".txt"
        and parse_split_name(path.stem)
        and (path.parent.parent.name != "ImageSets" or path.parent.name == "Main")
        and not is_yolo(path)  # the annotation of an image named test.jpg
    ]
    if any(normalize_name(path.stem) in ("train", "val") for path in paths):
        paths = [path for path in paths if normalize_name(path.stem) != "trainval"]
    for path in paths:
        yield from _read_split_list(path, parse_split_name(path.stem), resolver)


def _read_split_list(
    path: Path, split: Split | None, resolver: ImagePathResolver
) -> Iterator[ImageAnnotation]:
    for line in filter(None, map(str.strip, read_text(path).splitlines())):
        name = line if resolver.find_candidates(line, path) else line.rsplit(maxsplit=1)[0]
        yield ImageAnnotation(resolver.resolve_image(name, path, split), [], path, split)


def read_yolo_splits(
    configs: Mapping[Path, dict[str, Any]], resolver: ImagePathResolver
) -> Iterator[ImageAnnotation]:
    """Read the directories or list files that YOLO's data.yaml specifies for each split."""
    for path, config in configs.items():
        seen_keys: set[str] = set()  # a directory used for both train and val is only train
        for split in ("train", "val", "test"):
            value = config.get(split) or []
            entries = [value] if isinstance(value, str) else value
            for entry in (entry for entry in entries if isinstance(entry, str)):
                parts = [part for part in PureWindowsPath(entry).parts if part != ".."]
                if not parts or (key := f"/{'/'.join(parts)}/") in seen_keys:
                    continue
                seen_keys.add(key)
                list_path = path.parent / entry
                # `read_split_lists` has read the lists that are named after a split.
                if list_path.is_file() and not parse_split_name(list_path.stem):
                    yield from _read_split_list(list_path, split, resolver)
                images = (image for image in resolver.images if key in image.as_posix())
                yield from (ImageAnnotation(image, [], path, split) for image in images)
