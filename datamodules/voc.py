from typing import Any

from datamodules.images import ImageDataModule
from heatbox.data.datasets import voc


class VOC(ImageDataModule):
    """PASCAL VOC, multi-label. For 2012 the official validation images are the test split.

    Args:
        root: The VOCdevkit directory, the one above or below it, or the archives' directory.
        year: Which edition.
        download: Download the archives into the cache if `root` does not have them.
        val_fraction: Hold out this fraction of trainval (2012: of train) for validation. By default
            2007 uses its official train and val lists, and 2012 holds out a tenth.
        split_seed: Seeds that split.
    """

    def __init__(
        self,
        root: str | None = None,
        year: voc.Year = 2007,
        download: bool = False,
        val_fraction: float | None = None,
        split_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.root, self.year, self.download = root, year, download
        self.val_fraction, self.split_seed = val_fraction, split_seed

    def open_catalog(self) -> voc.VOCCatalog:
        directory = voc.get_source(self.year).locate(self.root, self.download)
        return voc.VOCCatalog(directory, self.year, self.val_fraction, self.split_seed)
