"""PASCAL VOC's XML annotation format, which ImageNet also uses."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from heatbox.data.formats.annotation import ImageAnnotation, ObjectAnnotation
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.delimited import parse_float, parse_int, validate_box
from heatbox.io.readers import MAX_SIDECAR_BYTES, read_bytes
from heatbox.records import Box

_XML_ERRORS = (ElementTree.ParseError, LookupError)  # LookupError: an unknown encoding
_BOX_FIELDS = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")


class XmlAnnotation(NamedTuple):
    size: tuple[int, int] | None
    objects: list[ObjectAnnotation]  # with unconverted coordinates


def convert_voc_box(box: Box, *, clamp: bool) -> Box:
    """Convert VOC's 1-based, inclusive pixel coordinates to 0-based, half-open XYXY.

    Args:
        clamp: Keep `x0` and `y0` non-negative, for tools that write 0-based coordinates.
    """
    x0, y0, x1, y1 = box[0] - 1, box[1] - 1, box[2], box[3]
    return (max(0, x0), max(0, y0), x1, y1) if clamp else (x0, y0, x1, y1)


def is_voc(path: Path) -> bool:
    with wrap_read_errors(path, *_XML_ERRORS), path.open("rb") as file:
        _, root = next(ElementTree.iterparse(file, ["start"]))
    if root.tag == "annotations":
        raise HeatboxError(f"{path} is in CVAT's native format: export it as COCO, VOC or YOLO")
    return _normalize_tag(root.tag) == "annotation"


def read_voc_annotation(path: Path, image: Path) -> ImageAnnotation:
    """Read the sidecar file of `image` in a custom dataset."""
    size, objects = read_voc_xml(path)
    objects = [o._replace(box=o.box and convert_voc_box(o.box, clamp=True)) for o in objects]
    return ImageAnnotation(image, objects, path, size=size)


def read_voc_xml(path: Path, with_boxes: bool = True) -> XmlAnnotation:
    """Read the top-level objects, ignoring their nested parts."""
    with wrap_read_errors(path, *_XML_ERRORS):
        root = ElementTree.fromstring(read_bytes(path, MAX_SIDECAR_BYTES))
        for element in root.iter():
            element.tag = _normalize_tag(element.tag)
        if root.tag != "annotation":
            raise ValueError(f"the root element must be <annotation>, got <{root.tag}>")
        objects = []
        for element in root.iterfind("object"):
            coordinates = (_parse_field(element, field, parse_float) for field in _BOX_FIELDS)
            box = validate_box(path, *coordinates) if with_boxes else None
            difficult = _parse_field(element, "difficult", _parse_bool, default="0")
            objects.append(ObjectAnnotation(_parse_field(element, "name", str), box, difficult))
        width = _parse_field(root, "size/width", parse_int, default="0")
        height = _parse_field(root, "size/height", parse_int, default="0")
    return XmlAnnotation((width, height) if width and height else None, objects)


def _normalize_tag(tag: str) -> str:
    return tag.rpartition("}")[2].lower()  # without the namespace


def _parse_bool(text: str) -> bool:
    return text.lower() == "true" or (text.lower() != "false" and parse_int(text) != 0)


def _parse_field[T](
    element: ElementTree.Element, field: str, parse: Callable[[str], T], default: str = ""
) -> T:
    if not (text := element.findtext(field, "").strip() or default):
        raise ValueError(f"an <{element.tag}> has no {field}")
    try:
        return parse(text)
    except ValueError:
        raise ValueError(f"{field} must be a number, got {text!r}") from None
