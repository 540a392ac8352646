"""The append-only log from which an interrupted `predict` continues."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from heatbox.export.records import ImageRecord


class Journal:
    """Logs finished batches, and the digests of the outputs written for them.

    Each line is a checksum and a JSON value, so a torn or damaged line costs only its own record.
    Lookups go through `database`, which keeps memory constant.

    Args:
        path: The log file, which need not exist. Its directory must.
        database: A temporary database for the index.
    """

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path, self._database = path, database
        database.executescript("""
            CREATE TABLE batches (key TEXT PRIMARY KEY, start INTEGER);
            CREATE TABLE outputs (name BLOB, digest TEXT, PRIMARY KEY (name, digest));
            CREATE TABLE sequence (key TEXT);
        """)
        with path.open("a+b") as file:
            file.seek(start := 0)
            for line in file:
                if not line.endswith(b"\n"):
                    file.truncate(start)
                    break
                checksum, _, payload = line.partition(b" ")
                if checksum == _compute_checksum(payload):
                    self._index_record(json.loads(payload), start)
                start += len(line)

    def is_empty(self) -> bool:
        return not self._path.stat().st_size

    def clear_records(self) -> None:
        self._path.write_bytes(b"")
        self._database.executescript("DELETE FROM batches; DELETE FROM outputs;")

    def add_outputs(self, digests: Mapping[str, str]) -> None:
        """Log the digests of outputs, by name. Call it before they are moved into position."""
        if digests:
            self._append_record({"outputs": digests})

    def has_output(self, name: str, digest: str) -> bool:
        query = "SELECT 1 FROM outputs WHERE name = ? AND digest = ?"
        return self._database.execute(query, (os.fsencode(name), digest)).fetchone() is not None

    def has_output_name(self, name: str) -> bool:
        query = "SELECT 1 FROM outputs WHERE name = ?"
        return self._database.execute(query, (os.fsencode(name),)).fetchone() is not None

    def add_batch(self, key: str, records: Sequence[ImageRecord]) -> None:
        self._append_record({"key": key, "images": records})

    def read_batch(self, key: str) -> list[ImageRecord] | None:
        row = self._database.execute("SELECT start FROM batches WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        with self._path.open("rb") as file:
            file.seek(row[0])
            record = json.loads(file.readline().partition(b" ")[2])
        return [ImageRecord.from_json(values) for values in record["images"]]

    def select_batch(self, key: str) -> None:
        """Append a batch, which may be logged later, to the current command's results."""
        self._database.execute("INSERT INTO sequence VALUES (?)", (key,))

    def read_selected(self) -> Iterator[ImageRecord]:
        """Yield the current command's results, in input order."""
        for (key,) in self._database.execute("SELECT key FROM sequence ORDER BY rowid"):
            records = self.read_batch(key)
            assert records is not None
            yield from records

    def _append_record(self, record: dict[str, Any]) -> None:
        payload = f"{json.dumps(record)}\n".encode()
        with self._path.open("ab") as file:
            start = file.tell()
            file.write(_compute_checksum(payload) + b" " + payload)
            file.flush()
            if "outputs" in record:  # after a power failure, these files would count as foreign
                os.fsync(file.fileno())
        self._index_record(record, start)

    def _index_record(self, record: dict[str, Any], start: int) -> None:
        if "outputs" in record:
            rows = ((os.fsencode(name), digest) for name, digest in record["outputs"].items())
            self._database.executemany("INSERT OR IGNORE INTO outputs VALUES (?, ?)", rows)
        else:
            self._database.execute("REPLACE INTO batches VALUES (?, ?)", (record["key"], start))


def _compute_checksum(payload: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(payload).encode()
