"""Recursive file listing, in an order that does not depend on the file system."""

import os
from collections.abc import Iterator
from pathlib import Path

from heatbox.io.checksums import get_checksum_path
from heatbox.io.images import is_image_name

_OUTPUT_SUFFIXES = (".overlay.jpg", ".mask.png")
_HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")


def is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN_PREFIXES)


def is_input_image(path: Path) -> bool:
    return is_image_name(path.name) and not path.name.endswith(_OUTPUT_SUFFIXES)


def walk_files(
    directory: Path, include_unreadable: bool = False, _ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield each file below `directory` that is not hidden or a tool's output, following links.

    Args:
        include_unreadable: Yield a directory that cannot be listed, instead of raising `OSError`.
    """
    if (resolved := directory.resolve()) in _ancestors:  # a symbolic link cycle
        return
    try:
        names = set(os.listdir(directory))
    except OSError:
        if not include_unreadable:
            raise
        yield directory
        return
    for name in sorted(names):
        if is_hidden(name) or get_checksum_path(path := directory / name).name in names:
            continue
        if not path.is_dir():
            yield path
        elif not _is_run_directory(path):
            yield from walk_files(path, include_unreadable, _ancestors | {resolved})


def _is_run_directory(directory: Path) -> bool:
    """Return whether heatbox or Ultralytics wrote `directory`, whose images are then not data."""
    if directory.name == "runs" and any((directory / x).is_dir() for x in ("detect", "segment")):
        return True
    return any((directory / name).is_file() for name in ("run.json", "sweep.json"))
