"""Caltech-UCSD Birds 200-2011 (Wah et al. 2011)."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from heatbox.data.attributes import Attributes
from heatbox.data.catalog import carve
from heatbox.data.class_splits import LabeledSamples
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.delimited import LookupTable, parse_float, parse_int, read_rows, validate_box
from heatbox.io.downloads import Archive, DatasetSource
from heatbox.io.readers import read_text
from heatbox.records import Classes, Instance, Sample, Split

SOURCE = DatasetSource(
    "CUB-200-2011",
    subdirectories=("CUB_200_2011",),
    markers=("images.txt",),
    archives=(
        Archive(
            "CUB_200_2011.tgz",
            "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
            "97eceeb196236b17998738112f37df78",
        ),
    ),
    instructions=(
        "Pass --data.download true, or get CUB_200_2011.tgz from "
        "https://data.caltech.edu/records/65de6-vp158 and set --data.root to it, or to its "
        "directory (images/, images.txt, classes.txt, image_class_labels.txt, "
        "train_test_split.txt)."
    ),
)


def _parse_train_flag(text: str) -> bool:
    if parse_int(text) not in (0, 1):
        raise ValueError(f"the split must be 1 (train) or 0 (test), got {text}")
    return parse_int(text) == 1


class CUBCatalog:
    def __init__(self, directory: Path, val_fraction: float = 0.1, split_seed: int = 0) -> None:
        self.directory, self.val_fraction, self.split_seed = directory, val_fraction, split_seed
        table = self._read_table("classes.txt", str)
        self._labels = {key: label for label, key in enumerate(sorted(table.rows))}
        ids = tuple(table[key] for key in self._labels)
        self.classes = Classes(ids, tuple(i.split(".", 1)[-1].replace("_", " ") for i in ids))

    def read_labeled_samples(self) -> LabeledSamples:
        (train, _), (test, _) = (
            self._read_official_split(is_train=True),
            self._read_official_split(is_train=False),
        )
        return LabeledSamples(self.classes, {"train": train, "test": test})

    def read_attributes(self) -> Attributes:
        """Read each class's attributes: the percentage of annotators who marked them present."""
        path = self.directory / "attributes" / "class_attribute_labels_continuous.txt"
        with wrap_read_errors(path):
            values = np.loadtxt(read_text(path).splitlines(), np.float32, ndmin=2)
        if len(values) != len(names := self.classes.names):
            detail = f", and none for {names[len(values)]!r}" if len(values) < len(names) else ""
            raise HeatboxError(f"{path} has {len(values)} rows for {len(names)} classes{detail}")
        columns = ("",) * values.shape[1]
        # The archive has attributes.txt beside CUB_200_2011, and users often move it inside.
        parents = self.directory.parent, *path.parents[:2]
        if name_file := next(filter(Path.is_file, (p / "attributes.txt" for p in parents)), None):
            columns = tuple(row[1] for row in read_rows(name_file, parse_int, str, whitespace=True))
        if len(columns) != values.shape[1] or not np.isfinite(values).all():
            raise HeatboxError(f"{path} must have {len(columns)} finite numbers in each row")
        return Attributes(path, names, columns, values)

    def _read_table(self, name: str, *parsers: Callable[[str], object]) -> LookupTable[int]:
        return LookupTable(self.directory / name, parse_int, *parsers, whitespace=True)

    def _read_official_split(self, is_train: bool) -> tuple[list[Sample], dict[str, int]]:
        """Return the samples, and a map from each sample id to CUB's image id."""
        files = self._read_table("images.txt", str)
        train_flags = self._read_table("train_test_split.txt", _parse_train_flag)
        classes = self._read_table("image_class_labels.txt", parse_int)
        samples, image_ids = [], {}
        for image_id, name in sorted(files.rows.items()):
            if (class_id := classes[image_id]) not in self._labels:
                raise HeatboxError(f"{classes.path}: class {class_id} is not in classes.txt")
            if train_flags[image_id] == is_train:
                name = name.replace("\\", "/")
                path = str(self.directory / "images" / name)
                samples.append(Sample(name, path, (self._labels[class_id],)))
                image_ids[name] = image_id
        return samples, image_ids

    def samples(self, split: Split, located: bool = False) -> list[Sample]:
        samples, image_ids = self._read_official_split(is_train=split != "test")
        if split != "test":
            samples = carve(samples, split, self.val_fraction, self.split_seed)
        box_file = self.directory / "bounding_boxes.txt"
        if (split == "train" and not located) or not box_file.exists():
            return samples
        boxes = self._read_table(box_file.name, *[parse_float] * 4)
        for index, sample in enumerate(samples):
            x, y, width, height = boxes[image_ids[sample.id]]
            box = validate_box(box_file, x, y, x + width, y + height)
            samples[index] = sample._replace(instances=(Instance(sample.labels[0], box),))
        return samples
