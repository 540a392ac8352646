"""YOLO's annotation format: one text file per image, and a file of class names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from heatbox.data.formats.annotation import ImageAnnotation, ObjectAnnotation
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.delimited import parse_float, parse_int
from heatbox.io.readers import MAX_SIDECAR_BYTES, read_text, read_yaml
from heatbox.utils.text import normalize_name

_CONFIG_NAMES = ("classes.txt", "labels.txt", "_darknet.labels")
_CONFIG_SUFFIXES = (".names", ".yaml", ".yml")
_YOLO_ROW = re.compile(rb"\W*\d+(\.0*)?(\s+[-+.,\deE]+){4,}\s*$")
_DETECTION_BYTES = 1 << 14
_TOLERANCE = 0.1  # exporters let boxes extend slightly outside the image


def is_yolo(path: Path) -> bool:
    with wrap_read_errors(path), path.open("rb") as file:
        lines = file.read(_DETECTION_BYTES).replace(b"\0", b"").splitlines()  # UTF-16 has zeros
    first_row = next((line for line in lines if re.match(rb"[^#\w]*\w", line)), b"")
    return bool(_YOLO_ROW.match(first_row))


def is_config(path: Path) -> bool:
    return normalize_name(path.name) in _CONFIG_NAMES or path.suffix.lower() in _CONFIG_SUFFIXES


def read_config(path: Path) -> dict[str, Any]:
    """Read data.yaml, or the class names in classes.txt or obj.names."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        lines = read_text(path, MAX_SIDECAR_BYTES).splitlines()
        return {"names": [line.strip() for line in lines if line.strip()]}
    config = read_yaml(path, yaml.BaseLoader)  # `no` and `01` stay strings
    return config if isinstance(config, dict) else {}


def merge_class_names(configs: Mapping[Path, dict[str, Any]]) -> dict[int, str] | None:
    """Merge the class names of `configs`, since labelImg writes one list per directory."""
    merged: dict[int, tuple[str, Path]] = {}
    for path, config in configs.items():
        names = config.get("names") or []
        for index, name in names.items() if isinstance(names, dict) else enumerate(names):
            with wrap_read_errors(path):
                if isinstance(names, str) or not (name and isinstance(name, str)):
                    raise ValueError(f"names must be a list of class names, got {names!r:.100}")
                other, source = merged.setdefault(int(index), (name, path))
            if other != name:
                raise HeatboxError(f"class {index} is {other!r} in {source} but {name!r} in {path}")
    return {index: name for index, (name, _) in merged.items()} or None


def read_yolo_annotation(
    path: Path, image: Path, names: dict[int, str] | None, has_keypoints: bool
) -> ImageAnnotation:
    """Read rows of a class index and a polygon, or a CXCYWH box and optional score or keypoints."""
    objects = []
    for line_number, line in enumerate(read_text(path, MAX_SIDECAR_BYTES).splitlines(), 1):
        if not (cells := line.partition("#")[0].replace(",", ".").split()):
            continue
        with wrap_read_errors(f"{path}, line {line_number}"):
            label, values = parse_int(cells[0]), [parse_float(cell) for cell in cells[1:]]
            if len(values) in (4, 5) or (has_keypoints and len(values) > 5):
                x, y, width, height = values[:4]
                box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            elif len(values) > 5 and len(values) % 2 == 0:
                xs, ys = values[::2], values[1::2]
                box = (min(xs), min(ys), max(xs), max(ys))
            else:
                raise ValueError(f"expected `class cx cy width height`, got {len(cells)} values")
            if not all(-_TOLERANCE <= a <= b <= 1 + _TOLERANCE for a, b in (box[::2], box[1::2])):
                raise ValueError(f"the bounding box must be normalized to [0, 1], got XYXY {box}")
            if label < 0 or (names is not None and label not in names):
                raise ValueError(f"class index {label} is not in the list of class names")
        objects.append(ObjectAnnotation(names[label] if names else str(label), box))
    return ImageAnnotation(image, objects, path, size=(1, 1))
