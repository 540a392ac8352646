"""Atomic writes of files and directories."""

import glob
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heatbox.errors import wrap_read_errors


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for stale_path in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
        remove_path(stale_path)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield temporary_path
        if temporary_path.is_dir():
            remove_path(path)
        else:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path, expected_type: type) -> Any:
    """Return the JSON value in `path`, or an empty `expected_type` if the file does not exist."""
    with wrap_read_errors(path):
        value = json.loads(path.read_bytes()) if path.exists() else expected_type()
        if not isinstance(value, expected_type):
            raise ValueError(f"expected a {expected_type.__name__}, got {type(value).__name__}")
    return value
