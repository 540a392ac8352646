"""The images that a user has named, listed anew each time so that memory stays flat."""

import os
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from heatbox.errors import HeatboxError
from heatbox.io.discovery import is_hidden
from heatbox.io.image_files import find_images, is_image_candidate
from heatbox.io.output_layout import find_output_directory


class Inputs:
    """The given files and the images below the given directories, each once.

    Files that cannot be decoded and directories that cannot be listed are included, to be reported.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        if missing := [path for path in paths if not os.path.lexists(path)]:
            raise HeatboxError(f"{missing[0]} does not exist")
        self._paths: dict[Path, Path] = {}
        for path in paths:
            self._paths.setdefault(_to_absolute(path), path)
        self.directory = Path(
            os.path.commonpath([p if p.is_dir() else p.parent for p in self._paths])
        )
        self._paths = {key: p for key, p in self._paths.items() if not self._is_reached(key)}
        self.count = sum(1 for _ in self)
        if not self.count:
            raise HeatboxError(f"there is no image in {', '.join(map(str, paths))}")

    def __iter__(self) -> Iterator[Path]:
        for path in self._paths.values():
            yield from find_images(path) if path.is_dir() else [path]

    def name(self, image: Path) -> str:
        """Return the path of `image` relative to the common directory of all inputs."""
        return _to_absolute(image).relative_to(self.directory).as_posix()

    def validate_output_directory(self, output_directory: Path) -> None:
        """Raise `HeatboxError` if an input is an overlay or mask that the command would delete."""
        for path in self._paths.values():
            owner = find_output_directory(path)
            if owner and owner.resolve() == output_directory.resolve():
                raise HeatboxError(f"the input {path} is an earlier output: choose another --out")

    def _is_reached(self, path: Path) -> bool:
        """Whether the walk of another input comes to this one."""
        if not is_image_candidate(path):
            return False
        visible = takewhile(lambda step: not is_hidden(step.name), [path, *path.parents])
        return any(step.parent in self._paths for step in visible if step.name)


def _to_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))
