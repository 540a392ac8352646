"""Digests that distinguish an output as heatbox wrote it from one that has been edited."""

import os
from pathlib import Path

import xxhash

from heatbox.io.atomic import write_text

_CHUNK_BYTES = 1 << 20


def get_checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.heatbox")


def write_checksum(path: Path) -> None:
    write_text(get_checksum_path(path), compute_digest(path))


def verify_checksum(path: Path) -> bool:
    checksum_path = get_checksum_path(path)
    return checksum_path.is_file() and checksum_path.read_bytes() == compute_digest(path).encode()


def compute_digest(path: Path) -> str:
    """Hash a file, or the names and contents of all files below a directory, in any order."""
    if path.is_file():
        return str(_hash_entry(path, ""))
    total = 0
    for directory, subdirectories, files in os.walk(path):
        links = [name for name in subdirectories if Path(directory, name).is_symlink()]
        for file in (Path(directory, name) for name in files + links if name != ".DS_Store"):
            total += _hash_entry(file, str(file.relative_to(path)))
    return str(total)


def hash_file(path: Path, prefix: bytes = b"") -> int:
    """Hash `prefix` and the content of `path`, following a symbolic link."""
    digest = xxhash.xxh3_64(prefix)
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.intdigest()


def _hash_entry(path: Path, name: str) -> int:
    prefix = os.fsencode(name)
    return xxhash.xxh3_64_intdigest(prefix) if path.is_symlink() else hash_file(path, prefix)
