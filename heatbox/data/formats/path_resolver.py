"""Resolution of the image names in annotation files to paths."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath

from heatbox.data.formats.annotation import parse_split_name
from heatbox.errors import HeatboxError
from heatbox.io.images import is_image_name
from heatbox.records import Split
from heatbox.utils.text import normalize_name

# Annotation tools store images and annotations in parallel directories with these names.
_IGNORED_DIRECTORIES = {"images", "jpegimages", "labels", "annotations", ".", ".."}
PathKey = tuple[str, ...]


def _get_path_key(path: str) -> PathKey:
    """Return the directories and stem, independent of separator, case and image extension."""
    *directories, name = PureWindowsPath(normalize_name(path)).parts or [""]
    stem = name.rpartition(".")[0] if is_image_name(name) else name
    return (*(part for part in directories if part not in _IGNORED_DIRECTORIES), stem)


class ImagePathResolver:
    """A name matches an image if either one's path key is a suffix of the other's."""

    def __init__(self, root: Path, images: Sequence[Path]) -> None:
        self.root, self.images = root, images
        self._resolved_keys: dict[tuple[Path, Path], PathKey] = {}
        self._by_key: dict[PathKey, list[Path]] = defaultdict(list)
        self._by_suffix: dict[PathKey, list[Path]] = defaultdict(list)
        for image in images:
            key = _get_path_key(str(image.relative_to(root)))
            self._by_key[key].append(image)
            for start in range(len(key)):
                self._by_suffix[key[start:]].append(image)

    def find_candidates(self, name: str, source: Path) -> list[Path]:
        """Return the images that `name`, as written in the file `source`, may refer to."""
        if is_image_name(Path(name).name):  # an exact path, which may be outside `root`
            for base in (source.parent, self.root, self.root.parent):
                if os.path.isfile(path := os.path.abspath(base / name)):
                    return [Path(path)]
        key = local_key = _get_path_key(name)
        if source.is_relative_to(self.root):
            local_key = _get_path_key(f"{source.parent.relative_to(self.root)}/{name}")
        matches = self._by_key.get(local_key) or self._by_key.get(key) or self._by_suffix.get(key)
        suffix_matches = (self._by_key.get(key[start:]) for start in range(1, len(key)))
        matches = matches or next(filter(None, suffix_matches), [])
        file_name = PureWindowsPath(name.strip()).name
        for normalize in (str, normalize_name):  # a.jpg may coexist with a.png or A.jpg
            if exact := [m for m in matches if normalize(m.name) == normalize(file_name)]:
                return exact
        return [] if is_image_name(file_name) and len(matches) > 1 else matches

    def resolve_image(self, name: str, source: Path, split: Split | None = None) -> Path:
        """Return the only match of `name`, preferring one in `split`, or raise `HeatboxError`."""
        matches = self.find_candidates(name, source)
        if len(matches) > 1 and split:
            matches = [image for image in matches if split in self._get_splits(image)] or matches
        if not matches:
            raise HeatboxError(f"{source}: the image {name!r} was not found in {self.root}")
        if len(matches) > 1:
            raise HeatboxError(f"{source}: {name!r} is ambiguous: {matches[0]} or {matches[1]}")
        key, image = _get_path_key(name), matches[0]
        previous_key = self._resolved_keys.setdefault((source, image), key)
        if any(a != b for a, b in zip(key[::-1], previous_key[::-1], strict=False)):
            raise HeatboxError(f"{source}: {name!r} and {'/'.join(previous_key)!r} match {image}")
        return image

    def resolve_sidecar(self, file: Path, base: Path) -> Path | None:
        """Return the image that the annotation `file` under `base` is named after, if any."""
        relative = file.relative_to(base)
        matches = self.find_candidates(str(relative.with_suffix("")), base / "_")
        if not matches and len(relative.parts) == 2 and file.parent not in self._image_directories:
            matches = self._by_suffix.get(_get_path_key(file.stem), [])  # xml/a.xml, photos/a.jpg
        if splits := set(map(parse_split_name, relative.parent.parts)) - {None}:
            matches = [image for image in matches if (self._get_splits(image) or splits) & splits]
        if len(matches) > 1:
            matches = [image for image in matches if image.stem == file.stem] or matches
        if len(matches) > 1:  # a.txt belongs to a.jpg if a.png has a.png.txt
            unclaimed = [m for m in matches if not file.with_name(m.name + file.suffix).exists()]
            matches = unclaimed or matches
        if len(matches) > 1:
            raise HeatboxError(f"{file} is ambiguous: it matches {matches[0]} and {matches[1]}")
        return matches[0] if matches else None

    def _get_splits(self, image: Path) -> set[Split | None]:
        directories = (*self.root.parts[-2:], *image.relative_to(self.root).parent.parts)
        return set(map(parse_split_name, directories)) - {None}

    @cached_property
    def _image_directories(self) -> set[Path]:
        return {image.parent for image in self.images}
