"""Images whose classes are described by attributes, and some of which training never sees."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from datamodules.class_split import ClassSplitDataModule
from heatbox.data.attributes import Attributes, read_attributes
from heatbox.data.class_splits import (
    ClassChoice,
    LabeledSamples,
    split_classes,
)
from heatbox.data.datasets import cub
from heatbox.data.datasets.directory import DirectoryCatalog
from heatbox.data.formats.autodetect import Format
from heatbox.data.zero_shot_splits import ZeroShotCatalog
from heatbox.errors import HeatboxError
from heatbox.records import Split
from heatbox.utils.hashing import compute_fingerprint
from heatbox.utils.text import normalize_name


class AttributeDataModule(ClassSplitDataModule, ABC):
    """Trains on seen classes. Validation and test have seen classes, and unseen ones of their own.

    Args:
        attributes: A CSV table with a row for each class: its name, then numbers.
        val_classes: Unseen in validation: names, a file that lists them, or a fraction.
            By default, the classes that only the data's own val split has, or else a fifth.
        test_classes: The same for testing.
        split_seed: Seeds the classes of a fraction, and the seen classes' held-out images.
    """

    catalog: ZeroShotCatalog

    def __init__(
        self,
        attributes: str | None = None,
        val_classes: ClassChoice | None = None,
        test_classes: ClassChoice | None = None,
        split_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.attributes, self.split_seed = attributes, split_seed
        self.val_classes, self.test_classes = val_classes, test_classes

    @abstractmethod
    def read_labeled_samples(self) -> LabeledSamples: ...

    def read_default_table(self) -> Attributes:
        raise HeatboxError("--data.attributes must name the table of class attributes")

    def open_catalog(self) -> ZeroShotCatalog:
        pool = self.read_labeled_samples()
        sides = split_classes(pool, self.val_classes, self.test_classes, self.split_seed, 2)
        return ZeroShotCatalog(pool, sides, self.split_seed)

    @cached_property
    def attribute_table(self) -> Attributes:
        """A row for each class, in their order."""
        if self.attributes is None:
            return self.read_default_table()
        return read_attributes(Path(self.attributes)).select_classes(self.classes)

    def compute_fingerprint(self) -> int:
        by_name = self.attribute_table.select_columns(
            sorted(self.attribute_table.columns, key=normalize_name)
        )
        return compute_fingerprint(super().compute_fingerprint(), by_name.tobytes())

    def is_generated_split(self, split: Split) -> bool:
        """Whether the seen classes' images of a split are held out from their training images."""
        return not self.catalog.class_split["train"] & self.catalog.dataset.get_labels(split)

    def format_summary(self) -> str:
        return f"{super().format_summary()}, with {len(self.attribute_table.columns)} attributes"


class CUBAttributes(AttributeDataModule):
    """CUB and its 312 attributes. By default classes 5, 10, 15, ... are the unseen test classes.

    Args:
        root: The CUB_200_2011 directory, its parent, or its archive.
        download: Download the archive into the cache if `root` does not have it.
    """

    def __init__(self, root: str | None = None, download: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root, self.download = root, download

    @cached_property
    def _cub(self) -> cub.CUBCatalog:
        return cub.CUBCatalog(cub.SOURCE.locate(self.root, self.download))

    def read_labeled_samples(self) -> LabeledSamples:
        if self.test_classes is None:
            self.test_classes = list(self._cub.classes.ids[4::5])
        return self._cub.read_labeled_samples()

    def read_default_table(self) -> Attributes:
        return self._cub.read_attributes()


class FolderAttributes(AttributeDataModule):
    """A custom dataset, with one label each, and your own table.

    Args:
        root: The directory with the images at any depth, or a CSV or COCO file in it.
        labels: The file or directory of annotations, if it is elsewhere or one of several.
        format: Which kind of labels to read. By default, the one kind that is there.
    """

    def __init__(
        self,
        root: str | None = None,
        labels: str | None = None,
        format: Format = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._source = root, labels, format

    def read_labeled_samples(self) -> LabeledSamples:
        table = Path(self.attributes).absolute() if self.attributes else None
        return LabeledSamples.from_directory(
            DirectoryCatalog.from_options(*self._source, excluded_file=table)
        )
