"""Locating, downloading and extracting public datasets."""

import hashlib
import shutil
import tarfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from torch.hub import download_url_to_file

from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.cache import get_or_build_path


@dataclass(frozen=True)
class Archive:
    name: str
    url: str | None = None  # None if the publisher requires a login
    md5: str | None = None


@dataclass(frozen=True)
class DatasetSource:
    """The layout and archives of a dataset, and the instructions for obtaining it."""

    title: str
    subdirectories: tuple[str, ...]  # candidate directories below the root, deepest first
    markers: tuple[str, ...]  # paths of which any one identifies the dataset's directory
    archives: tuple[Archive, ...]
    instructions: str

    def locate(self, root: str | Path | None, download: bool = False) -> Path:
        """Return the dataset's directory. Archives go to the cache: `root` may be read-only."""
        archives: list[Path] = []
        if root is not None:
            root = Path(root).expanduser().absolute()
            if directory := self._find_directory(root):
                return directory
            candidates = [root / archive.name for archive in self.archives]
            archives = [path for path in (root, *candidates) if path.is_file()]
        try:
            if download and not archives:
                archives = [download_archive(archive) for archive in self.archives if archive.url]
            if archives and (directory := self._find_directory(extract_archives(archives))):
                return directory
        except HeatboxError as error:
            raise HeatboxError(f"{error}. {self.instructions}") from error
        if root is None:
            raise HeatboxError(f"--data.root is required for {self.title}. {self.instructions}")
        reason = f"does not contain {self.title}" if root.exists() else "does not exist"
        raise HeatboxError(f"{root} {reason}. {self.instructions}")

    def _find_directory(self, root: Path) -> Path | None:
        candidates = (root / name for name in (*self.subdirectories, "."))
        return next((c for c in candidates if any((c / m).exists() for m in self.markers)), None)


def download_archive(archive: Archive) -> Path:
    def download(temporary_path: Path) -> None:
        with wrap_read_errors(archive.url, HTTPException):
            download_url_to_file(str(archive.url), str(temporary_path), progress=True)
        with temporary_path.open("rb") as file:
            md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if md5 != archive.md5:
            raise HeatboxError(f"{archive.url} must have the MD5 {archive.md5}, got {md5}")

    return get_or_build_path("downloads", (archive.name, archive.md5), download)


def extract_archives(archives: Sequence[Path]) -> Path:
    """Extract `archives` into one cache directory, unless it exists, and return it."""

    def extract_all(temporary_path: Path) -> None:
        temporary_path.mkdir()
        for archive in archives:
            print(f"Extracting {archive}", flush=True)
            _extract_archive(archive, temporary_path)

    stats = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in archives]
    return get_or_build_path("unpacked", stats, extract_all)


def _extract_archive(archive: Path, directory: Path) -> None:
    free_bytes = shutil.disk_usage(directory).free

    def reserve_space(size: int) -> None:
        nonlocal free_bytes
        if (free_bytes := free_bytes - size) < 0:
            raise ValueError(f"its contents would not fit on the disk of {directory.parent}")

    def filter_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo:
        reserve_space(member.size)
        return tarfile.data_filter(member, destination)

    with wrap_read_errors(archive, Exception):  # each codec has its own exception types
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                tar.extractall(directory, filter=filter_member)
                # A compressed stream verifies its checksum only at its end, and tarfile treats a
                # corrupt header as the end of the archive.
                while rest := tar.fileobj.read(1 << 20):
                    if rest.strip(b"\0"):
                        raise ValueError("it has a corrupt header")
                if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:
                    raise ValueError("it is cut off before the end-of-archive marker")
        elif zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zip_file:
                reserve_space(sum(member.file_size for member in zip_file.infolist()))
                zip_file.extractall(directory)
        else:
            raise ValueError("it is not a tar or zip archive, and may be a saved web page")
