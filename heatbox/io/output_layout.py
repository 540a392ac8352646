"""The names of the files in an output directory of `predict`."""

import os
import re
from pathlib import Path

PREDICTIONS = "predictions.json"
WORK_DIRECTORY = ".predict"  # exists while a command is unfinished

# The per-image files of each `--save` kind, which is also the name of their directory.
IMAGE_OUTPUTS = {
    "pictures": re.compile(r"\.overlay\.jpg\Z"),
    "maps": re.compile(r"\.\d+\.npy\Z"),
    "masks": re.compile(r"\.\d+\.mask\.png\Z"),
}


def get_output_name(name: str, partial: bool) -> str:
    """Return a top-level `name`, with `.partial` before its extension if `partial`."""
    stem, extension = os.path.splitext(name)
    return f"{stem}.partial{extension}" if partial else name


def get_manifest_name(partial: bool) -> str:
    """Return the name of the file that lists the per-image files and their digests."""
    return f".{get_output_name(PREDICTIONS, partial)}.files"


def find_output_directory(path: Path) -> Path | None:
    """Return the output directory that has `path` as an overlay, heatmap or mask, if any."""
    kind = next((kind for kind, suffix in IMAGE_OUTPUTS.items() if suffix.search(path.name)), None)
    if kind is None:
        return None
    for directory in Path(os.path.abspath(path)).parents:
        partial = directory.name != kind
        if directory.name == get_output_name(kind, partial):
            markers = (PREDICTIONS, WORK_DIRECTORY, get_manifest_name(partial))
            if any((directory.parent / name).exists() for name in markers):
                return directory.parent
    return None
