"""What `predict` keeps of an image: enough to write every format without the network."""

from typing import Any, NamedTuple

from heatbox.records import Box


class BoxRecord(NamedTuple):
    label: int
    score: float
    box: Box


class ImageRecord(NamedTuple):
    """One image's result, as data that survives a round trip through JSON.

    Attributes:
        name: The image's path below the inputs' common directory.
        entry: Its item in `predictions.json`.
        boxes: Its objects that have a box, not rounded.
        files: The digest of each of its pictures, maps and masks, by path in the output directory.
        error: Why the image failed. If set, `entry`, `boxes` and `files` are empty.
    """

    name: str
    entry: dict[str, Any]
    boxes: list[BoxRecord]
    files: dict[str, str]
    error: str | None = None

    @classmethod
    def from_error(cls, name: str, error: object) -> ImageRecord:
        return cls(name, {}, [], {}, str(error))

    @classmethod
    def from_json(cls, values: list[Any]) -> ImageRecord:
        record = cls(*values)
        return record._replace(boxes=[BoxRecord(*box) for box in record.boxes])

    @property
    def size(self) -> tuple[int, int]:
        return self.entry["width"], self.entry["height"]
