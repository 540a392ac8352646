from typing import Any

from datamodules.images import ImageDataModule
from heatbox.data.datasets.directory import DirectoryCatalog
from heatbox.data.formats.autodetect import Format
from heatbox.io.integrity import verify_images
from heatbox.records import Split


class Folder(ImageDataModule):
    """A custom dataset, labeled by class directories, a CSV table, VOC XML, COCO JSON or YOLO text.

    Args:
        root: The directory with the images at any depth, or a CSV or COCO file in it.
        labels: The file or directory of annotations, if it is elsewhere or one of several.
        format: Which kind of labels to read. By default, the one kind that is there.
        val_fraction: The fraction of images held out for validation, if the data has no such split.
        test_fraction: The same for testing.
        split_seed: Seeds the generated splits.
        keep_empty: Keep images whose annotation lists no object, as negatives, and classes that
            have no training image. A detector wants both.
        negatives: The class, such as a directory `without`, whose images show none of the others.
    """

    catalog: DirectoryCatalog

    def __init__(
        self,
        root: str | None = None,
        labels: str | None = None,
        format: Format = "auto",
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        split_seed: int = 0,
        keep_empty: bool = False,
        negatives: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.root, self.labels, self.format = root, labels, format
        self._options = val_fraction, test_fraction, split_seed, keep_empty, negatives

    def open_catalog(self) -> DirectoryCatalog:
        return self._open()

    def _open(self, **overrides: Any) -> DirectoryCatalog:
        return DirectoryCatalog.from_options(
            self.root, self.labels, self.format, *self._options, **overrides
        )

    def verify_all_splits(self) -> None:
        verify_images([str(image) for image in self.catalog.objects])

    def format_summary(self) -> str:
        return self.catalog.format_summary()

    def is_generated_split(self, split: Split) -> bool:
        return split not in self.catalog.given_splits
