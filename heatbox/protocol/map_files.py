"""Reading and writing heatmaps and metadata in the layout of clovaai/wsolevaluation."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.atomic import write_text
from heatbox.io.delimited import LookupTable, parse_float, parse_int, read_rows, validate_box
from heatbox.io.images import read_single_channel
from heatbox.io.readers import MAX_BYTES, read_text
from heatbox.maps import GRID_SIZE, Heatmap, resize_mask_to_grid
from heatbox.records import IGNORED_PIXEL, Box, GroundTruth

# The reference lists either boxes or masks. A dataset with both lists its masks in this file.
_MASK_LIST = "masks.txt"


class MapEntry(NamedTuple):
    """The ground truth of one heatmap."""

    id: str
    label: int
    size: tuple[int, int]
    boxes: list[Box]
    masks: list[tuple[str, str]]  # paths of the foreground mask and the ignore mask (or "")


def read_metadata(directory: Path, with_masks: bool) -> list[MapEntry]:
    """Read the entries of `image_ids.txt`. Scoring does not use labels, so they are 0."""
    sizes: LookupTable[str] = LookupTable(directory / "image_sizes.txt", str, *[_parse_side] * 2)
    boxes, masks = defaultdict(list), defaultdict(list)
    listing = directory / "localization.txt"
    only_masks = read_text(listing).rstrip('",;\t\r\n ')[-4:].lower() == ".png"
    if only_masks and not with_masks:
        raise HeatboxError(f"{listing} lists masks, so --masks must specify their directory")
    if not only_masks:
        for key, *box in read_rows(listing, str, *[parse_float] * 4):
            boxes[key].append(validate_box(listing, *box))
    if with_masks:
        mask_listing = listing if only_masks else directory / _MASK_LIST
        for key, *files in read_rows(mask_listing, str, _parse_mask_path, str):
            masks[key].append(tuple(files))
    if unknown := [key for key in (*boxes, *masks) if key not in sizes.rows]:
        # Skipping a mistyped ID would silently drop its box.
        raise HeatboxError(f"{listing} lists {unknown[0]!r}, which is not in {sizes.path.name}")
    entries = []
    for key in LookupTable(directory / "image_ids.txt", str).rows:
        entries.append(MapEntry(key, 0, sizes[key], boxes[key], masks[key]))
        if not (boxes[key] or masks[key]):
            raise HeatboxError(f"{listing} has no row for {key}")
    if not entries:
        raise HeatboxError(f"{directory / 'image_ids.txt'} lists no image")
    return entries


def _parse_side(text: str) -> int:
    if (side := parse_int(text)) < 1:
        raise ValueError(f"width and height must be at least 1, got {side}")
    return side


def _parse_mask_path(text: str) -> str:
    if not text.lower().endswith(".png"):
        raise ValueError(f"a mask must be a PNG file, got {text!r}")
    return text


def read_map(directory: Path, key: str) -> Heatmap:
    """Read `KEY.npy` or `KEY.png`. Resize and normalize it unless it is 224x224 and in [0, 1]."""
    names = (name + suffix for name in (key, key.rpartition(".")[0]) for suffix in (".npy", ".png"))
    path = next((path for name in names if (path := directory / name).is_file()), None)
    if path is None:
        raise HeatboxError(f"{directory} has no map {key}.npy or {key}.png")
    with wrap_read_errors(path, Exception):  # a corrupt header can raise almost any exception
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
        values = np.load(path) if path.suffix == ".npy" else read_single_channel(path)
        if values.ndim != 2 or not values.size or values.dtype.kind not in "buif":
            raise ValueError(f"expected a 2-D numeric array, got {values.shape} {values.dtype}")
        if values.dtype.kind == "u":
            values = values / np.iinfo(values.dtype).max
        low, high = values.min(), values.max()
        if not np.isfinite((low, high)).all():
            raise ValueError("it contains NaN or infinity")
    if values.shape == (GRID_SIZE, GRID_SIZE) and low >= 0 and high <= 1:
        return Heatmap(np.ascontiguousarray(values, np.float64))
    return Heatmap.from_raw(values)


def read_masks(directory: Path, entry: MapEntry) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the unions of the foreground masks and of the ignore masks, each `(224, 224)`."""
    unions = np.zeros((2, GRID_SIZE, GRID_SIZE), bool)
    for files in entry.masks:
        for union, name in zip(unions, files, strict=True):
            if name:
                union |= resize_mask_to_grid(read_single_channel(directory / name)) > 0
    return unions[0], unions[1]


def write_map(root: Path, key: str, truth: GroundTruth, label: int, heatmap: Heatmap) -> MapEntry:
    """Write `heatmap` to `root/maps`, and the ground truth masks, if any, to `root/masks`."""
    if Path(key).is_absolute() or ".." in Path(key).parts:
        raise HeatboxError(f"an image ID must be a relative path within {root}, got {key!r}")
    path = root / "maps" / f"{key}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, heatmap.scores)
    masks = []
    if truth.mask is not None:
        masks = [(f"{key}.png", f"{key}_ignore.png")]
        for name, value in zip(masks[0], (label + 1, IGNORED_PIXEL), strict=True):
            (root / "masks" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((truth.mask == value) * np.uint8(255)).save(root / "masks" / name)
    return MapEntry(key, label, truth.size, truth.sample.boxes(label), masks)


def write_metadata(directory: Path, entries: list[MapEntry]) -> None:
    boxes = [(e.id, *(f"{side:.17g}" for side in box)) for e in entries for box in e.boxes]
    masks = [(entry.id, *files) for entry in entries for files in entry.masks]
    _write_rows(directory / "image_ids.txt", ((entry.id,) for entry in entries))
    _write_rows(directory / "class_labels.txt", ((entry.id, entry.label) for entry in entries))
    _write_rows(directory / "image_sizes.txt", ((entry.id, *entry.size) for entry in entries))
    _write_rows(directory / "localization.txt", boxes or masks)
    if boxes and masks:
        _write_rows(directory / _MASK_LIST, masks)


def _write_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    write_text(path, text.getvalue())
