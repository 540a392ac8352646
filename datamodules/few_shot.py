"""Episodes of photos."""

from pathlib import Path
from typing import Any

from datamodules.episodes import EpisodeDataModule
from heatbox.data.class_splits import (
    ClassChoice,
    ClassSplit,
    FewShotCatalog,
    LabeledSamples,
    split_classes,
)
from heatbox.data.datasets import cub
from heatbox.data.datasets.directory import DirectoryCatalog
from heatbox.data.datasets.mini_imagenet import open_mini_imagenet
from heatbox.data.formats.autodetect import Format
from heatbox.errors import HeatboxError


class CUBEpisodes(EpisodeDataModule):
    """CUB, with all images of each class.

    Args:
        root: The CUB_200_2011 directory, its parent, or its archive.
        download: Download the archive into the cache if `root` does not have it.
        val_classes: Names, a file that lists them, or a fraction. By default 2, 6, 10, ...
        test_classes: The same. By default 4, 8, 12, ...
        split_seed: Seeds the classes of a fraction.
    """

    def __init__(
        self,
        root: str | None = None,
        download: bool = False,
        val_classes: ClassChoice | None = None,
        test_classes: ClassChoice | None = None,
        split_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.root, self.download, self.split_seed = root, download, split_seed
        self.val_classes, self.test_classes = val_classes, test_classes

    def open_catalog(self) -> FewShotCatalog:
        pool = cub.CUBCatalog(cub.SOURCE.locate(self.root, self.download)).read_labeled_samples()
        class_ids = pool.classes.ids
        default_split: ClassSplit = {
            "val": {*range(1, len(class_ids), 4)},
            "test": {*range(3, len(class_ids), 4)},
        }
        choices = self.val_classes, self.test_classes, self.split_seed
        return FewShotCatalog(pool, split_classes(pool, *choices, self.max_ways, default_split))


class MiniImageNet(EpisodeDataModule):
    """miniImageNet.

    Args:
        root: ImageNet, or a directory whose images/ holds the listed files.
        lists: The directory with train.csv, val.csv and test.csv, if that is not `root`.
    """

    def __init__(self, root: str | None = None, lists: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root, self.lists = root, lists

    def open_catalog(self) -> FewShotCatalog:
        if self.root is None:
            raise HeatboxError(
                "--data.root must name the ImageNet or miniImageNet directory, got none"
            )
        return open_mini_imagenet(Path(self.root), Path(self.lists or self.root))


class FolderEpisodes(EpisodeDataModule):
    """A custom dataset, with one label each.

    Args:
        root: The directory with the images at any depth, or a CSV or COCO file in it.
        labels: The file or directory of annotations, if it is elsewhere or one of several.
        format: Which kind of labels to read. By default, the one kind that is there.
        val_classes: Names, a file that lists them, or a fraction. By default, the classes that only
            the data's own val split has, or else a fifth.
        test_classes: The same for testing.
        split_seed: Seeds the classes of a fraction.
    """

    def __init__(
        self,
        root: str | None = None,
        labels: str | None = None,
        format: Format = "auto",
        val_classes: ClassChoice | None = None,
        test_classes: ClassChoice | None = None,
        split_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._source = root, labels, format
        self._choices = val_classes, test_classes, split_seed

    def open_catalog(self) -> FewShotCatalog:
        pool = LabeledSamples.from_directory(DirectoryCatalog.from_options(*self._source))
        return FewShotCatalog(pool, split_classes(pool, *self._choices, self.max_ways))
