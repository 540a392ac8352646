from typing import Any

from datamodules.images import ImageDataModule
from heatbox.data.datasets import cub


class CUB(ImageDataModule):
    """Caltech-UCSD Birds 200-2011.

    Args:
        root: The CUB_200_2011 directory, its parent, or its archive.
        download: Download the archive into the cache if `root` does not have it.
        val_fraction: The fraction of training images that is held out for validation.
        split_seed: Seeds the generated splits.
    """

    def __init__(
        self,
        root: str | None = None,
        download: bool = False,
        val_fraction: float = 0.1,
        split_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.root, self.download = root, download
        self.val_fraction, self.split_seed = val_fraction, split_seed

    def open_catalog(self) -> cub.CUBCatalog:
        directory = cub.SOURCE.locate(self.root, self.download)
        return cub.CUBCatalog(directory, self.val_fraction, self.split_seed)
