"""Writers of predictions, each of which takes one image at a time."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import yaml

from heatbox.export.records import ImageRecord
from heatbox.utils.escaping import escape_for_xml

AddImage = Callable[[ImageRecord], None]
_COCO_OPENING = '{"info": {"description": "Labelled by a heatbox model"},\n'


class Job(NamedTuple):
    path: Path  # the file or directory to write
    names: Sequence[str]  # of the classes
    scores: bool


Writer = Callable[[Job], AbstractContextManager[AddImage]]


class _JsonList:
    def __init__(self, file: IO[str]) -> None:
        self.file, self.count = file, 0
        file.write("[")

    def add(self, item: Any) -> None:
        self.file.write((",\n" if self.count else "\n") + json.dumps(item))
        self.count += 1

    def close(self) -> None:
        self.file.write("\n]\n")


@contextmanager
def write_predictions(job: Job) -> Iterator[AddImage]:
    with job.path.open("w", encoding="utf-8") as file:
        items = _JsonList(file)
        yield lambda record: items.add(record.entry)
        items.close()


@contextmanager
def write_coco(job: Job) -> Iterator[AddImage]:
    categories = [{"id": n, "name": name} for n, name in enumerate(job.names, 1)]
    with job.path.open("w") as file, TemporaryFile("w+", dir=job.path.parent) as buffer:
        file.write(f'{_COCO_OPENING}"categories": {json.dumps(categories)},\n"images": ')
        images, annotations = _JsonList(file), _JsonList(buffer)

        def add_image(record: ImageRecord) -> None:
            size = {"width": record.size[0], "height": record.size[1]}
            images.add({"id": images.count + 1, "file_name": record.name, **size})
            for label, score, box in record.boxes:
                x0, y0, x1, y1 = (round(side, 2) for side in box)
                width, height = round(x1 - x0, 2), round(y1 - y0, 2)
                annotation = {
                    "id": annotations.count + 1,
                    "image_id": images.count,
                    "category_id": label + 1,
                    "bbox": [x0, y0, width, height],
                    "area": round(width * height, 2),
                    "iscrowd": 0,
                }
                annotations.add(annotation | ({"score": round(score, 6)} if job.scores else {}))

        yield add_image
        images.close()
        annotations.close()
        file.write(',"annotations": ')
        buffer.seek(0)
        shutil.copyfileobj(buffer, file)
        file.write("}\n")


@contextmanager
def write_voc(job: Job) -> Iterator[AddImage]:
    def add_image(record: ImageRecord) -> None:
        image, (width, height) = Path(record.name), record.size
        root = ElementTree.Element("annotation")
        _add_children(root, folder=image.parent.as_posix(), filename=image.name)
        _add_children(ElementTree.SubElement(root, "size"), width=width, height=height, depth=3)
        for label, score, box in record.boxes:
            item = ElementTree.SubElement(root, "object")
            _add_children(item, name=job.names[label], pose="Unspecified", truncated=0, difficult=0)
            if job.scores:
                _add_children(item, score=round(score, 6))
            # VOC counts whole pixels from 1, and includes both ends.
            x0, y0, x1, y1 = map(round, box)
            x0, y0 = min(x0 + 1, width), min(y0 + 1, height)
            bounds = ElementTree.SubElement(item, "bndbox")
            _add_children(bounds, xmin=x0, ymin=y0, xmax=max(x0, x1), ymax=max(y0, y1))
        ElementTree.indent(root)
        path = _choose_sidecar_path(job.path, record.name, ".xml")
        ElementTree.ElementTree(root).write(path, "utf-8", True)

    job.path.mkdir()
    yield add_image


@contextmanager
def write_yolo(job: Job) -> Iterator[AddImage]:
    def add_image(record: ImageRecord) -> None:
        lines, (image_width, image_height) = [], record.size
        for label, score, (x0, y0, x1, y1) in record.boxes:
            x, width = (x0 + x1) / 2 / image_width, (x1 - x0) / image_width
            y, height = (y0 + y1) / 2 / image_height, (y1 - y0) / image_height
            values = (x, y, width, height, *([score] if job.scores else []))
            lines.append(f"{label} {' '.join(f'{value:.6f}' for value in values)}\n")
        _choose_sidecar_path(job.path / "labels", record.name, ".txt").write_text("".join(lines))

    job.path.mkdir()
    names = [" ".join(name.split()) for name in job.names]
    (job.path / "classes.txt").write_text("".join(f"{name}\n" for name in names), "utf-8")
    settings = yaml.safe_dump({"names": dict(enumerate(names))}, allow_unicode=True)
    (job.path / "data.yaml").write_text(settings, "utf-8")
    yield add_image


# Each format's file or directory in the output directory, and its writer.
FORMATS: dict[str, tuple[str, Writer]] = {
    "coco": ("coco.json", write_coco),
    "voc": ("voc", write_voc),
    "yolo": ("yolo", write_yolo),
}


def _choose_sidecar_path(directory: Path, name: str, suffix: str) -> Path:
    """Return the first unused path of: the image's stem, its name, its name with a number."""
    image = directory / name
    image.parent.mkdir(parents=True, exist_ok=True)
    numbered = (f"{image.name}.{number}" for number in count(2))
    paths = (image.with_name(stem + suffix) for stem in chain([image.stem, image.name], numbered))
    return next(path for path in paths if not path.exists())


def _add_children(element: ElementTree.Element, **children: object) -> None:
    for tag, value in children.items():
        ElementTree.SubElement(element, tag).text = escape_for_xml(str(value))
