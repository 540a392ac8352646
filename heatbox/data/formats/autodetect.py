"""Detection of a dataset directory's annotation format, and dispatch to its parser."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from heatbox.data.formats import yolo
from heatbox.data.formats.annotation import ImageAnnotation, infer_file_split
from heatbox.data.formats.coco import parse_coco_annotations, read_coco
from heatbox.data.formats.csv_table import AnnotationTable
from heatbox.data.formats.path_resolver import ImagePathResolver
from heatbox.data.formats.split_lists import read_split_lists, read_yolo_splits
from heatbox.data.formats.voc_xml import is_voc, read_voc_annotation
from heatbox.errors import HeatboxError

Format = Literal["auto", "classes", "csv", "voc", "coco", "yolo"]

_SUFFIXES = {"csv": (".csv", ".tsv"), "voc": (".xml",), "coco": (".json",), "yolo": (".txt",)}


class Annotations(NamedTuple):
    format: str
    image_annotations: list[ImageAnnotation]
    split_entries: list[ImageAnnotation]  # these only assign an image to a split
    files: Sequence[Path] = ()
    orphaned_files: Sequence[Path] = ()  # sidecar files with no image
    is_label_column_inferred: bool = False  # its header is not a known label header


def read_annotations(
    files: Sequence[Path],
    base: Path,
    resolver: ImagePathResolver,
    requested_format: Format,
    root_files: Sequence[Path],
) -> Annotations:
    """Read the annotations among `files`, which are under `base` and must have one format.

    Args:
        root_files: The files under the image root, searched for YOLO class names as a fallback.
    """
    format, contents = _detect_format(files, base, resolver, requested_format)
    split_entries, paths = list(read_split_lists(files, resolver)), list(contents)
    if format in ("csv", "coco"):
        _validate_one_file_per_split(paths)
    if format == "csv":
        entries = [entry for table in contents.values() for entry in table.parse_annotations()]
        is_inferred = any(table.is_label_column_inferred for table in contents.values())
        return Annotations(format, entries, split_entries, paths, (), is_inferred)
    if format == "coco":
        entries = [e for p in paths for e in parse_coco_annotations(p, contents[p], resolver)]
        return Annotations(format, entries, split_entries, paths)
    read_sidecar: Callable[[Path, Path], ImageAnnotation] = read_voc_annotation
    candidates = paths
    if format == "yolo":
        config_paths = [*filter(yolo.is_config, files)] or filter(yolo.is_config, root_files)
        configs = {path: yolo.read_config(path) for path in config_paths}
        names = yolo.merge_class_names(configs)
        has_keypoints = any("kpt_shape" in config for config in configs.values())
        read_sidecar = partial(yolo.read_yolo_annotation, names=names, has_keypoints=has_keypoints)
        split_entries += read_yolo_splits(configs, resolver)
        candidates = [p for p in files if p.suffix.lower() == ".txt" and not yolo.is_config(p)]
    sidecars: dict[Path, Path] = {}
    for path in candidates:
        image = resolver.resolve_sidecar(path, base)
        if image and (other := sidecars.setdefault(image, path)) != path:
            raise HeatboxError(f"{other} and {path} both annotate {image}: set --data.labels")
    entries = [read_sidecar(path, image) for image, path in sidecars.items()]
    orphaned_files = sorted(set(paths) - set(sidecars.values()))
    return Annotations(format, entries, split_entries, paths, orphaned_files)


def _detect_format(
    files: Sequence[Path], base: Path, resolver: ImagePathResolver, requested_format: Format
) -> tuple[str, dict[Path, Any]]:
    """Return the format and its files, each with the content that detection had to parse."""
    detectors: dict[str, Callable[[Path], object]] = {
        "csv": lambda p: (table := AnnotationTable(p, resolver)).image_column is not None and table,
        "voc": is_voc,
        "coco": read_coco,
        "yolo": yolo.is_yolo,
    }
    hint = ". If it is not an annotation file, move it or set --data.format."
    detected: dict[str, dict[Path, object]] = {}
    for format in (format for format in _SUFFIXES if requested_format in ("auto", format)):
        for path in (path for path in files if path.suffix.lower() in _SUFFIXES[format]):
            if "submission" in path.name.lower() and len(files) > 1:  # Kaggle's placeholder labels
                continue
            try:
                if content := detectors[format](path):
                    detected.setdefault(format, {})[path] = content
            except HeatboxError as error:
                raise HeatboxError(f"{error}{hint * (requested_format == 'auto')}") from error
    if len(detected) > 1:
        examples = " and ".join(f"{name} ({min(detected[name])})" for name in sorted(detected))
        raise HeatboxError(f"{base} has several annotation formats, {examples}: set --data.format")
    if not detected and requested_format not in ("auto", "classes"):
        raise HeatboxError(f"{base} has no annotations in the format {requested_format}")
    return next(iter(detected.items()), ("classes", {}))


def _validate_one_file_per_split(paths: Sequence[Path]) -> None:
    """Two files in one directory are either different splits or conflicting label versions."""
    paths_by_directory: dict[Path, list[Path]] = {}
    for path in paths:
        for other in paths_by_directory.setdefault(path.parent, []):
            if len({infer_file_split(path), infer_file_split(other)} - {None}) < 2:
                raise HeatboxError(f"{other} and {path} both contain labels: set --data.labels")
        paths_by_directory[path.parent].append(path)
