"""Stages the files of a `predict` command and moves them into its output directory."""

import json
import os
import shutil
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from heatbox.errors import HeatboxError
from heatbox.export.formats import FORMATS
from heatbox.export.journal import Journal
from heatbox.export.legacy_outputs import BACKUP_DIRECTORY
from heatbox.export.ownership import Ownership
from heatbox.export.records import ImageRecord
from heatbox.io.atomic import atomic_write, remove_path
from heatbox.io.checksums import compute_digest, get_checksum_path, write_checksum
from heatbox.io.locks import lock_directory
from heatbox.io.output_layout import (
    IMAGE_OUTPUTS,
    PREDICTIONS,
    WORK_DIRECTORY,
    get_manifest_name,
    get_output_name,
)

_JOURNAL = "journal"


@contextmanager
def open_output_directory(
    root: Path, save: Collection[str], documents: Collection[str]
) -> Iterator[OutputDirectory]:
    """Lock `root`, and check that writing `save` and `documents` there loses no file of the user's.

    Raises:
        HeatboxError: Another process has the lock, a file is in conflict, or a write fails.
    """
    work_directory = root / WORK_DIRECTORY
    # An empty name is a temporary database, which SQLite spills to disk as it grows.
    with lock_directory(root), closing(sqlite3.connect("")) as database:
        try:
            work_directory.mkdir(exist_ok=True)
            yield OutputDirectory(root, save, documents, database)
        except (OSError, sqlite3.OperationalError) as error:
            destination = root if isinstance(error, OSError) else "the temporary directory"
            raise HeatboxError(
                f"cannot update {destination}: {error}. Repeat the command to continue."
            ) from error
        finally:
            with suppress(FileNotFoundError):
                if not (work_directory / _JOURNAL).stat().st_size:
                    remove_path(work_directory)


class OutputDirectory:
    """Every step can be repeated after a kill, because the journal lists an output before it moves.

    Earlier results stay unchanged until `publish`. Without any, overlays, maps and masks appear
    as their batches finish. `Ownership` defines the terms and the arguments.

    Attributes:
        backup: The directory to which `publish` moved results that had no digests, if it did.
    """

    def __init__(
        self,
        root: Path,
        save: Collection[str],
        documents: Collection[str],
        database: sqlite3.Connection,
    ) -> None:
        self._root, self._database = root, database
        self._work_directory = root / WORK_DIRECTORY
        self._staging = self._work_directory / "staging"
        self._documents = self._work_directory / "documents"
        self.journal = Journal(self._work_directory / _JOURNAL, database)
        self._ownership = Ownership(root, save, documents, self.journal, database)
        self._ownership.validate_directory()
        self._earlier_documents = {
            name
            for name in documents
            if (root / name).exists() and not self._ownership.is_journaled(root / name)
        }
        self._publishes_early = not (
            PREDICTIONS in self._earlier_documents or self._ownership.legacy_lists
        )
        self.backup: Path | None = None

    def get_staging_path(self, name: str) -> Path:
        """Return the path at which to write the image output `name`, and create its directory."""
        path = self._staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def commit_batch(self, key: str, records: Sequence[ImageRecord]) -> None:
        """Log a batch whose image outputs are staged."""
        digests = {name: digest for record in records for name, digest in record.files.items()}
        self.journal.add_outputs(digests)
        self.journal.add_batch(key, records)
        if self._publishes_early:
            for name in digests:
                self._move_image_output(name, partial=False)

    def restore_files(self, digests: Mapping[str, str]) -> bool:
        """Prepare a logged image's outputs for `publish`. Return False if one no longer exists."""
        for name, digest in digests.items():
            staged = self._staging / name
            if _has_digest(staged, digest):
                continue
            staged.unlink(missing_ok=True)
            published = (self._get_image_output_path(name, partial) for partial in (False, True))
            if not (source := next((p for p in published if _has_digest(p, digest)), None)):
                return False
            if not self._publishes_early or source != self._get_image_output_path(name, False):
                shutil.copyfile(source, self.get_staging_path(name))
        return True

    def create_document_directory(self) -> Path:
        """Return an empty directory in which to write the documents."""
        remove_path(self._documents)
        self._documents.mkdir()
        return self._documents

    def publish(self, documents: Sequence[str], has_failures: bool) -> dict[str, Path]:
        """Move the staged documents and files into position, and delete stale outputs.

        With `has_failures`, an output that would replace an earlier result gets a `.partial` name.

        Returns:
            The path of each of `documents` and of each kind of image output, by name.
        """
        self._ownership.validate_directory()  # files may have been edited during the command
        partial_names = self._earlier_documents if has_failures else set()
        partial = PREDICTIONS in partial_names
        paths = {n: self._root / get_output_name(n, n in partial_names) for n in documents}
        self._back_up_legacy(partial)
        self._publish_image_outputs(partial)
        self.journal.add_outputs(
            {path.name: compute_digest(self._documents / name) for name, path in paths.items()}
        )
        for name in (PREDICTIONS, *(name for name, _ in FORMATS.values())):
            stale = self._root / get_output_name(name, True)
            if get_checksum_path(stale).exists() and stale not in paths.values():
                self._discard(stale)
                get_checksum_path(stale).unlink()
        for name, path in reversed(paths.items()):  # predictions.json last
            if path.is_dir():
                self._discard(path)
            elif (temporary_path := self._documents / name).is_file():
                with temporary_path.open("r+b") as file:
                    os.fsync(file.fileno())
            (self._documents / name).replace(path)
            write_checksum(path)
        for stale_path in self._root.glob(".*.partial*.*.part"):  # left by a killed heatbox 0.4.0
            remove_path(stale_path)
        for directory in (self._staging, self._documents, self._work_directory):  # the journal last
            remove_path(directory)
        return paths | {kind: self._root / get_output_name(kind, partial) for kind in IMAGE_OUTPUTS}

    def _back_up_legacy(self, partial: bool) -> None:
        """Move the results without digests that this command replaces. The lists go last."""
        ownership = self._ownership
        for kind in IMAGE_OUTPUTS if ownership.legacy_lists and not partial else ():
            for _, path in ownership.list_image_outputs(kind, False):
                if ownership.is_legacy(path):
                    self._back_up_file(path)
        for path in reversed(ownership.legacy_lists):
            if not (partial and path.name == PREDICTIONS):
                self._back_up_file(path)

    def _back_up_file(self, path: Path) -> None:
        backup = self._ownership.get_backup_path(path)
        backup.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, backup)
        self._remove_empty_parents(path)
        self.backup = self._root / BACKUP_DIRECTORY

    def _publish_image_outputs(self, partial: bool) -> None:
        self._database.execute("CREATE TABLE current (name BLOB PRIMARY KEY)")
        with (
            atomic_write(self._root / get_manifest_name(partial)) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as manifest,
        ):
            for record in self.journal.read_selected():
                for name, digest in record.files.items():
                    self._database.execute("REPLACE INTO current VALUES (?)", (os.fsencode(name),))
                    manifest.write(f"{json.dumps([name, digest])}\n")
                    if (self._staging / name).exists():
                        self._move_image_output(name, partial)
            # The earlier manifest is replaced only after the files that it lists are deleted.
            self._delete_image_outputs(partial, keep_current=True)
        if not partial:
            self._delete_image_outputs(partial=True, keep_current=False)
            (self._root / get_manifest_name(partial=True)).unlink(missing_ok=True)

    def _delete_image_outputs(self, partial: bool, keep_current: bool) -> None:
        query = "SELECT 1 FROM current WHERE name = ?"
        for kind in IMAGE_OUTPUTS:
            for name, path in self._ownership.list_image_outputs(kind, partial):
                if keep_current and self._database.execute(query, (os.fsencode(name),)).fetchone():
                    continue
                if self._ownership.is_owned(name, path):
                    path.unlink()
                    self._remove_empty_parents(path)

    def _move_image_output(self, name: str, partial: bool) -> None:
        path = self._get_image_output_path(name, partial)
        self._ownership.validate_image_output(name, path)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(self._staging / name, path)  # the directory may link to another file system

    def _get_image_output_path(self, name: str, partial: bool) -> Path:
        kind, _, relative_path = name.partition("/")
        return self._root / get_output_name(kind, partial) / relative_path

    def _discard(self, document: Path) -> None:
        """Remove a document by one rename: a half-deleted directory would count as edited."""
        with suppress(FileNotFoundError):
            document.replace(self._documents / f"discarded-{document.name}")

    def _remove_empty_parents(self, path: Path) -> None:
        with suppress(OSError):
            for directory in path.relative_to(self._root).parents[:-1]:
                (self._root / directory).rmdir()


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and compute_digest(path) == digest
