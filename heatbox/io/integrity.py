"""Verifies that image files decode, and computes their content digests.

Results are cached by each file's path, size, inode and timestamps, so an unchanged file is read
once and afterwards costs one `stat`.
"""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import batched
from pathlib import Path

import numpy as np
from tqdm import tqdm
from xxhash import xxh3_64_intdigest

from heatbox.errors import HeatboxError
from heatbox.io.atomic import atomic_write
from heatbox.io.cache import Keys, find_indices, get_cache_root, read_key_pairs
from heatbox.io.images import decode_image
from heatbox.io.locks import acquire_lock
from heatbox.io.readers import read_bytes
from heatbox.utils.hashing import compute_fingerprint
from heatbox.utils.process import get_cpu_count

IMAGE_DIGESTS = "image_digests"  # in a DataModule's checkpoint state: digests by split

_UNCACHEABLE = 0
# A second write within one timestamp tick would go unnoticed, so newer files are not cached.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9
_MAX_CACHED_FILES = 2**24
_CHUNK_SIZE = 1024


class UnreadableImagesError(HeatboxError):
    """Lists every image that cannot be used, one per line."""

    def __init__(self, causes: Sequence[str]) -> None:
        self.causes = list(dict.fromkeys(causes))
        heading = f"{len(self.causes)} unusable image(s); repair or remove them and run again:"
        super().__init__("\n".join([heading, *self.causes]))


def verify_images(paths: Sequence[str]) -> Keys:
    """Return the content digest of each file in `paths`.

    Raises:
        UnreadableImagesError: If any file is missing or does not decode completely.
    """
    if not paths:
        return np.empty(0, np.uint64)
    newest_ctime_ns = time.time_ns() - _TIMESTAMP_RESOLUTION_NS
    stat_keys = np.fromiter((_hash_stat(path, newest_ctime_ns) for path in paths), np.uint64)
    # All splits and subsets of a dataset share one record file, named after a distant ancestor.
    location = Path(paths[0]).absolute().parts[:3]
    record_path = get_cache_root() / "digests" / f"{compute_fingerprint(location):016x}"
    digests, missing_indices = _look_up_digests(record_path, stat_keys)
    if not len(missing_indices):
        return digests
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only cache only costs time
            record_path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(acquire_lock(record_path.with_suffix(".lock")))
            digests, missing_indices = _look_up_digests(record_path, stat_keys)  # another rank's
        verified = np.zeros(len(paths), bool)
        try:
            _verify_files(paths, missing_indices.tolist(), digests, verified)
        finally:
            verified &= stat_keys != _UNCACHEABLE
            _save_digests(record_path, stat_keys[verified], digests[verified])
    return digests


def _hash_stat(path: str, newest_ctime_ns: int) -> int:
    try:
        stat = os.stat(path)
    except OSError:
        return _UNCACHEABLE
    if stat.st_ctime_ns > newest_ctime_ns:
        return _UNCACHEABLE
    seed = hash((stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
    return xxh3_64_intdigest(path.encode(errors="surrogatepass"), seed)


def _look_up_digests(record_path: Path, stat_keys: Keys) -> tuple[Keys, np.ndarray]:
    """Return the recorded digests, and the indices of the files that have none."""
    records = read_key_pairs(record_path)
    indices = find_indices(stat_keys, records[:, 0])
    digests = np.zeros(len(stat_keys), np.uint64)
    digests[indices >= 0] = records[indices[indices >= 0], 1]
    return digests, np.flatnonzero(indices < 0)


def _save_digests(record_path: Path, stat_keys: Keys, digests: Keys) -> None:
    if len(stat_keys):
        records = np.concatenate([read_key_pairs(record_path), np.stack([stat_keys, digests], 1)])
        with suppress(OSError), atomic_write(record_path) as temporary_path:
            records[-_MAX_CACHED_FILES:].tofile(temporary_path)


def _verify_files(
    paths: Sequence[str], indices: list[int], digests: Keys, verified: np.ndarray
) -> None:
    """Decode the files at `indices`, and fill in `digests` and `verified` for the valid ones."""
    indices_by_path: dict[str, list[int]] = {}
    for index in indices:
        indices_by_path.setdefault(paths[index], []).append(index)
    causes = []
    progress_bar = tqdm(
        desc="Verifying images", total=len(indices_by_path), leave=False, disable=None, delay=1
    )
    with ThreadPoolExecutor(get_cpu_count()) as pool, progress_bar:
        for chunk in batched(indices_by_path, _CHUNK_SIZE, strict=False):
            for path, result in zip(chunk, pool.map(_verify_file, chunk), strict=True):
                if isinstance(result, HeatboxError):
                    causes.append(str(result))
                    continue
                for index in indices_by_path[path]:
                    digests[index], verified[index] = result, True
            progress_bar.update(len(chunk))
    if causes:
        raise UnreadableImagesError(causes)


def _verify_file(path: str) -> int | HeatboxError:
    try:
        content = read_bytes(path)
        decode_image(
            path, min_size=1, content=content
        )  # a JPEG is read whole, at an eighth of its size
    except HeatboxError as error:
        return error
    return compute_fingerprint(content)
