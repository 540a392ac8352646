"""Reads and repairs W&B's transaction logs, the `.wandb` files. The SDK has no public reader.

A log is a 7-byte header followed by protobuf records in LevelDB's log format: each record is
split into chunks that do not cross a 32 KiB block boundary.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from heatbox_cli.tracking.wandb_internals import parse_record

_MAGIC = b":W&B\xe1\xbe\x00"  # the last byte is the format version
_BLOCK_SIZE = 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # CRC-32, payload length, chunk type
_FINAL_CHUNK_TYPES = (1, 4)  # FULL and LAST


def read_records(path: Path) -> Iterator[Any]:
    """Yield the `Record` messages of the log at `path`, up to the first incomplete one."""
    return (parse_record(payload) for payload, _ in _read_payloads(path))


def read_run_record(path: Path) -> Any | None:
    """Return the log's first `RunRecord`, which has the run's project, entity and start time."""
    return next((record.run for record in read_records(path) if record.HasField("run")), None)


def read_summary(path: Path) -> dict[str, Any]:
    """Return the last value of each key that the log sets, without W&B's own `_` keys."""
    summary: dict[str, Any] = {}
    for record in read_records(path):
        summary |= _decode_items(record.history.item) | _decode_items(record.summary.update)
    return {key: value for key, value in summary.items() if not key.startswith("_")}


def repair_log(path: Path) -> None:
    """Truncate an incomplete last record, and delete a log that ends before its `RunRecord`.

    SIGKILL leaves both, and `wandb sync` then uploads none of the run's later logs.
    """
    with path.open("rb") as file:
        if not _MAGIC.startswith(file.read(len(_MAGIC))):
            return  # an unknown format version
    if read_run_record(path) is None:
        path.unlink()
    elif (size := max(end for _, end in _read_payloads(path))) < path.stat().st_size:
        os.truncate(path, size)


def _read_payloads(path: Path) -> Iterator[tuple[bytes, int]]:
    """Yield each complete record's bytes, and the file offset of its end."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            return
        payload = b""
        while True:
            if (padding := -file.tell() % _BLOCK_SIZE) < _CHUNK_HEADER.size:
                file.read(padding)
            if len(header := file.read(_CHUNK_HEADER.size)) < _CHUNK_HEADER.size:
                return
            checksum, length, chunk_type = _CHUNK_HEADER.unpack(header)
            chunk = file.read(length)
            if zlib.crc32(bytes([chunk_type]) + chunk) != checksum:
                return
            payload += chunk
            if chunk_type in _FINAL_CHUNK_TYPES:
                yield payload, file.tell()
                payload = b""


def _decode_items(items: Iterable[Any]) -> dict[str, Any]:
    """Rebuild nested values, such as media, which the log stores as one item for each leaf."""
    values: dict[str, Any] = {}
    for item in items:
        *parents, leaf = item.nested_key or [item.key]
        node = values
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = json.loads(item.value_json)
    return values
