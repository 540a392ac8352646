"""The base DataModule of datasets that hold out whole classes for validation and testing."""

from abc import ABC

from datamodules.images import ImageDataModule
from heatbox.data.class_splits import ClassSplit, FewShotCatalog, describe_class_split
from heatbox.data.zero_shot_splits import ZeroShotCatalog
from heatbox.records import Classes


class ClassSplitDataModule(ImageDataModule, ABC):
    """Exposes its catalog's `class_split`, which has indices into `source_classes`."""

    catalog: FewShotCatalog | ZeroShotCatalog

    @property
    def class_split(self) -> ClassSplit:
        return self.catalog.class_split

    @property
    def source_classes(self) -> Classes:
        return self.catalog.classes

    def format_summary(self) -> str:
        return describe_class_split(self.class_split)
