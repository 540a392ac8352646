"""The cache: directories that are built once, and files of resized images or frozen features."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import platformdirs
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from heatbox.errors import HeatboxError
from heatbox.io.atomic import atomic_write
from heatbox.io.locks import acquire_lock
from heatbox.utils.hashing import compute_fingerprint, get_tensor_bytes

type Keys = NDArray[np.uint64]

DEFAULT_LIMIT_GB = 20
_IDLE_SECONDS = 3600  # a table used more recently may belong to a live run
_CHECKSUM_BYTES = 8


def get_cache_root() -> Path:
    root = os.environ.get("HEATBOX_CACHE") or platformdirs.user_cache_dir("heatbox")
    return Path(root).expanduser().absolute()


def get_or_build_path(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """Return the file or directory for `key`. One process builds it while the others wait."""
    path = get_cache_root() / kind / f"{compute_fingerprint(key):016x}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with acquire_lock(path.with_suffix(".lock")):
            if not path.exists():
                with atomic_write(path) as draft:
                    build(draft)
    return path


def read_key_pairs(path: Path) -> Keys:
    """Return a file's records as `(N, 2)`. A missing or malformed file has none."""
    try:
        return np.fromfile(path, np.uint64).reshape(-1, 2)
    except OSError, ValueError:
        return np.empty((0, 2), np.uint64)


def find_indices(keys: Keys, known_keys: Keys) -> NDArray[np.intp]:
    """Return the index in `known_keys` of each of `keys`, or -1 where there is none."""
    if not len(known_keys):
        return np.full(len(keys), -1)
    order = np.argsort(known_keys)
    indices = order[np.searchsorted(known_keys[order], keys).clip(max=len(order) - 1)]
    return np.where(known_keys[indices] == keys, indices, -1)


@dataclass(frozen=True)
class TensorCache:
    """A file of equal-shaped tensors that any number of processes fill concurrently.

    An index file maps entry keys to rows, so datasets that share images share rows. Each row has a
    checksum of its content, seeded by its entry key and a source key. A row that is unwritten,
    torn, reassigned or computed from another source is a miss.

    Attributes:
        entry_keys: The key of each entry that this process uses. Methods take indices into it.
        rows: The row of each of those entries in the file.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    entry_keys: Keys
    rows: NDArray[np.intp]

    @classmethod
    def open(
        cls,
        key: object,
        entry_keys: Keys,
        shape: Sequence[int],
        dtype: torch.dtype,
        max_fraction: float = 1,
    ) -> TensorCache | None:
        """Reserve rows for `entry_keys` in the file for `key`.

        Returns:
            None if they exceed the free space, or `max_fraction` of the cache's size limit.
        """
        path = (
            get_cache_root()
            / "tables"
            / f"{compute_fingerprint(key, tuple(shape), dtype):016x}.table"
        )
        row_bytes = _get_row_bytes(shape, dtype)
        unique_keys, inverse = np.unique(entry_keys, return_inverse=True)
        if len(unique_keys) * row_bytes > max_fraction * _get_limit_bytes():
            return None
        with suppress(OSError):  # a read-only or full cache only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            with acquire_lock(path.with_name("tables.lock")):
                if (rows := _reserve_rows(path, unique_keys, row_bytes)) is not None:
                    return cls(path, tuple(shape), dtype, entry_keys, rows[inverse])
        return None

    def read(self, indices: Sequence[int], source_keys: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Return the entries at `indices`, and the batch indices of the misses among them."""
        values = torch.empty((len(indices), *self.shape), dtype=self.dtype)
        is_hit = [False] * len(indices)
        with suppress(OSError), self.path.open("rb", buffering=0) as file:
            for batch_index, index in enumerate(indices):
                content = get_tensor_bytes(values[batch_index])
                file.seek(self._get_offset(index))
                checksum = file.read(_CHECKSUM_BYTES)
                file.readinto(content)
                source_key = source_keys[batch_index]
                is_hit[batch_index] = checksum == self._compute_checksum(content, index, source_key)
            os.utime(self.path)
        return values, [batch_index for batch_index, hit in enumerate(is_hit) if not hit]

    def read_entry(self, index: int, source_key: int) -> Tensor | None:
        values, missing_indices = self.read([index], [source_key])
        return None if missing_indices else values[0]

    def write(self, indices: Sequence[int], source_keys: Sequence[int], values: Tensor) -> None:
        with suppress(OSError), self.path.open("r+b") as file:
            for value, index, source_key in zip(values.cpu(), indices, source_keys, strict=True):
                content = get_tensor_bytes(value)
                file.seek(self._get_offset(index))
                file.write(self._compute_checksum(content, index, source_key))
                file.write(content)

    def select(self, indices: list[int]) -> TensorCache:
        return replace(self, entry_keys=self.entry_keys[indices], rows=self.rows[indices])

    def _get_offset(self, index: int) -> int:
        return int(self.rows[index]) * _get_row_bytes(self.shape, self.dtype)

    def _compute_checksum(self, content: memoryview, index: int, source_key: int) -> bytes:
        return xxhash.xxh3_64_digest(content, (int(self.entry_keys[index]) + source_key) % 2**64)


@dataclass(frozen=True)
class PendingCacheWrite:
    """The cache misses of one batch.

    Attributes:
        cache: Holds only the missing entries: it travels from the loader worker with each batch.
        source_keys: The source key of each of them.
        batch_indices: The index of each of them in the batch.
    """

    cache: TensorCache
    source_keys: list[int]
    batch_indices: list[int]

    def fill(self, features: Tensor, missing_features: Tensor) -> Tensor:
        """Store `missing_features`, and return the batch's `features` completed with them."""
        self.cache.write(range(len(missing_features)), self.source_keys, missing_features)
        features[self.batch_indices] = missing_features
        return features


def _get_row_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    return _CHECKSUM_BYTES + math.prod(shape) * dtype.itemsize


def _get_limit_bytes() -> float:
    setting = os.environ.get("HEATBOX_CACHE_GB", DEFAULT_LIMIT_GB)
    try:
        return float(setting) * 1e9
    except ValueError:
        raise HeatboxError(f"HEATBOX_CACHE_GB must be a number, got {setting!r}") from None


def _reserve_rows(path: Path, keys: Keys, row_bytes: int) -> NDArray[np.intp] | None:
    """Return a row for each of the unique `keys`, or None if the new ones do not fit.

    The file grows if it can. Otherwise new keys also take over its idle rows.
    """
    index_path, now = path.with_suffix(".index"), int(time.time())
    index = read_key_pairs(index_path)  # each row's key, and the time of its last reservation
    rows = find_indices(keys, index[:, 0])
    is_new = rows < 0
    index[rows[~is_new], 1] = now
    idle_rows = np.flatnonzero(index[:, 1] < now - _IDLE_SECONDS)[: is_new.sum()]
    for reused_rows in (idle_rows[:0], idle_rows):
        row_count = len(index) + int(is_new.sum()) - len(reused_rows)
        if _evict_idle_files(path, row_count * row_bytes):
            break
    else:
        return None
    rows[is_new] = np.concatenate([reused_rows, np.arange(len(index), row_count)])
    index = np.resize(index, (row_count, 2))
    index[rows, 0], index[rows, 1] = keys, now
    with atomic_write(index_path) as temporary_path:
        index.tofile(temporary_path)
    path.touch()
    os.truncate(path, row_count * row_bytes)
    return rows


def _evict_idle_files(path: Path, size: int) -> bool:
    """Delete other idle files, oldest first, if that lets `path` grow to `size` bytes."""
    stats = {other: other.stat() for other in path.parent.glob("*.table")}
    if path in stats and stats.pop(path).st_size >= size:
        return True
    excess = sum(stat.st_size for stat in stats.values()) + size - _get_limit_bytes()
    idle = [other for other, stat in stats.items() if stat.st_mtime < time.time() - _IDLE_SECONDS]
    if excess > sum(stats[other].st_size for other in idle):
        return False
    for other in sorted(idle, key=lambda other: stats[other].st_mtime):
        if excess > 0:
            other.unlink()
            other.with_suffix(".index").unlink(missing_ok=True)
            excess -= stats[other].st_size
    return True
