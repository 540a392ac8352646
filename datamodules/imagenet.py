from typing import Any

from datamodules.images import ImageDataModule
from heatbox.data.datasets import imagenet


class ImageNet(ImageDataModule):
    """ImageNet, or any subset in its layout. The official validation images are the test split.

    Args:
        root: Kaggle's directory or zip, or a directory with train/ and val/.
        val_fraction: The fraction of training images that is held out for validation.
        split_seed: Seeds the generated splits.
    """

    def __init__(
        self,
        root: str | None = None,
        val_fraction: float = 0.01,
        split_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.root, self.val_fraction, self.split_seed = root, val_fraction, split_seed

    def open_catalog(self) -> imagenet.ImageNetCatalog:
        directory = imagenet.SOURCE.locate(self.root)
        return imagenet.ImageNetCatalog(directory, self.val_fraction, self.split_seed)
