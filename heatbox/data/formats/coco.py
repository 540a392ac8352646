"""COCO's JSON annotation format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from heatbox.data.formats.annotation import ImageAnnotation, ObjectAnnotation, infer_file_split
from heatbox.data.formats.path_resolver import ImagePathResolver
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.delimited import parse_float, validate_box
from heatbox.io.readers import read_text


def read_coco(path: Path, captions: bool = False) -> dict[str, Any] | None:
    """Return the parsed JSON, or None if it is not COCO. With `captions`, each is a category."""
    with wrap_read_errors(path, TypeError):
        content = json.loads(read_text(path))
        if not (isinstance(content, dict) and {"images", "annotations"} <= set(content)):
            return None
        if captions:
            entries = list(enumerate(a for a in content["annotations"] if "caption" in a))
            content["annotations"] = [entry | {"category_id": i} for i, entry in entries]
            content["categories"] = [{"id": i, "name": e["caption"] or ""} for i, e in entries]
            return content if entries else None
        if "categories" not in content and any("category_id" in a for a in content["annotations"]):
            raise ValueError("annotations have a category_id, but `categories` is missing")
    return content if "categories" in content else None


def parse_coco_annotations(
    path: Path, content: dict[str, Any], resolver: ImagePathResolver
) -> Iterator[ImageAnnotation]:
    split = infer_file_split(path)
    with wrap_read_errors(path, TypeError, AttributeError):
        try:
            categories, images = (_index_by_id(content, key) for key in ("categories", "images"))
            objects: dict[str, list[ObjectAnnotation]] = {image_id: [] for image_id in images}
            for entry in content["annotations"]:
                image_id, category_id = str(entry["image_id"]), str(entry["category_id"])
                if image_id not in images or category_id not in categories:
                    raise ValueError(f"unknown image_id {image_id} or category_id {category_id}")
                box = None
                if entry.get("bbox"):
                    x, y, width, height = map(parse_float, entry["bbox"])
                    box = validate_box(path, x, y, x + width, y + height)
                if (name := categories[category_id]["name"]) is None:
                    raise ValueError(f"category {category_id} has no name")
                crowd = entry.get("iscrowd") in (1, "1")
                objects[image_id].append(ObjectAnnotation(str(name), box, crowd=crowd))
            for image_id, entry in images.items():
                width, height = int(entry.get("width") or 0), int(entry.get("height") or 0)
                size = (width, height) if width and height else None
                image = resolver.resolve_image(entry["file_name"], path, split)
                yield ImageAnnotation(image, objects[image_id], path, split, size)
        except KeyError as error:
            raise HeatboxError(f"{path}: an entry has no key {error}") from error


def _index_by_id(content: dict[str, Any], key: str) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for entry in content[key]:
        if entries.setdefault(str(entry["id"]), entry) != entry:
            raise ValueError(f"two {key} have the id {entry['id']}")
    return entries
