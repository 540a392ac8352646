"""Decides which files in an output directory `predict` may replace or delete."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterator
from itertools import product
from pathlib import Path

from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.export.formats import FORMATS
from heatbox.export.journal import Journal
from heatbox.export.legacy_outputs import BACKUP_DIRECTORY, has_heatbox_format
from heatbox.io.checksums import compute_digest, get_checksum_path, verify_checksum
from heatbox.io.output_layout import IMAGE_OUTPUTS, PREDICTIONS, get_manifest_name, get_output_name


class Ownership:
    """A file is owned if its digest is in a checksum file, a manifest or the journal.

    A document is `predictions.json` or an export. An image output is an overlay, map or mask, whose
    name, such as `masks/a.jpg.0.mask.png`, is the same in a `.partial` directory.

    Args:
        root: The output directory.
        save: The kinds of image output that the command writes.
        documents: The names of the documents that it writes.
    """

    def __init__(
        self,
        root: Path,
        save: Collection[str],
        documents: Collection[str],
        journal: Journal,
        database: sqlite3.Connection,
    ) -> None:
        self._root, self._save, self._documents = root, save, documents
        self._journal, self._database = journal, database
        database.execute(
            "CREATE TABLE manifest (name BLOB, digest TEXT, PRIMARY KEY (name, digest))"
        )
        for path in filter(Path.exists, (root / get_manifest_name(p) for p in (False, True))):
            with wrap_read_errors(path, TypeError), path.open("rb") as file:
                rows = ((os.fsencode(name), str(digest)) for name, digest in map(json.loads, file))
                database.executemany("INSERT OR IGNORE INTO manifest VALUES (?, ?)", rows)
        lists = (root / get_output_name(PREDICTIONS, partial) for partial in (False, True))
        self.legacy_lists = [
            path
            for path in lists
            if path.is_file()
            and not get_checksum_path(path).exists()
            and not self.is_journaled(path)
            and has_heatbox_format(path)
        ]
        self._legacy_time = max((p.stat().st_mtime_ns for p in self.legacy_lists), default=None)

    def validate_directory(self) -> None:
        """Raise `HeatboxError` if the command would replace or delete a file that is not owned."""
        partial_exports = (get_output_name(name, True) for name, _ in FORMATS.values())
        names = [name for name in partial_exports if get_checksum_path(self._root / name).exists()]
        names += [get_output_name(*pair) for pair in product(self._documents, (False, True))]
        for path in filter(os.path.lexists, (self._root / name for name in names)):
            if path in self.legacy_lists:
                self._validate_backup(path)
            elif path.is_symlink() or not (verify_checksum(path) or self.is_journaled(path)):
                raise _create_conflict_error(path)
        for kind, partial in product(IMAGE_OUTPUTS, (False, True)):
            directory = self._root / get_output_name(kind, partial)
            if kind in self._save and os.path.lexists(directory) and not directory.is_dir():
                raise _create_conflict_error(directory)
            for name, path in self.list_image_outputs(kind, partial):
                if self.is_owned(name, path):
                    continue
                if self.is_legacy(path):
                    self._validate_backup(path)
                elif kind in self._save or self._was_written(name) or self.legacy_lists:
                    raise _create_conflict_error(path)

    def validate_image_output(self, name: str, path: Path) -> None:
        """Raise `HeatboxError` if `path` exists and is not owned."""
        if os.path.lexists(path) and not self.is_owned(name, path):
            raise _create_conflict_error(path)

    def list_image_outputs(self, kind: str, partial: bool) -> Iterator[tuple[str, Path]]:
        """Yield the name and path of each existing file that is named like an output of `kind`."""
        top = self._root / get_output_name(kind, partial)
        for directory, _, files in os.walk(top):
            for file in filter(IMAGE_OUTPUTS[kind].search, files):
                if not file.startswith("._"):  # macOS metadata
                    path = Path(directory, file)
                    yield f"{kind}/{path.relative_to(top).as_posix()}", path

    def is_owned(self, name: str, path: Path) -> bool:
        """Return whether `path` has a content that heatbox wrote for the image output `name`."""
        if path.is_symlink() or not path.is_file():
            return False
        digest = compute_digest(path)
        query = "SELECT 1 FROM manifest WHERE name = ? AND digest = ?"
        row = self._database.execute(query, (os.fsencode(name), digest)).fetchone()
        return row is not None or self._journal.has_output(name, digest)

    def is_legacy(self, path: Path) -> bool:
        """Return whether an image output belongs to `legacy_lists`, which were written last."""
        return self._legacy_time is not None and path.lstat().st_mtime_ns <= self._legacy_time

    def is_journaled(self, document: Path) -> bool:
        """Return whether an unfinished command has published `document`."""
        name = document.name
        return self._journal.has_output_name(name) and self._journal.has_output(
            name, compute_digest(document)
        )

    def get_backup_path(self, path: Path) -> Path:
        return self._root / BACKUP_DIRECTORY / path.relative_to(self._root)

    def _was_written(self, name: str) -> bool:
        query = "SELECT 1 FROM manifest WHERE name = ?"
        row = self._database.execute(query, (os.fsencode(name),)).fetchone()
        return row is not None or self._journal.has_output_name(name)

    def _validate_backup(self, path: Path) -> None:
        if os.path.lexists(backup := self.get_backup_path(path)):
            raise HeatboxError(f"cannot back up {path}: {backup} exists. Move either file.")


def _create_conflict_error(path: Path) -> HeatboxError:
    return HeatboxError(f"{path} is not as heatbox wrote it: move it, or choose another --out")
