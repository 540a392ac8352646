from typing import Any

from datamodules.images import ImageDataModule
from heatbox.data.synthetic import scenes


class Scenes(ImageDataModule):
    """Generated scenes of six textures, with exact boxes and masks.

    Args:
        train_images: The number of training images.
        val_images: The same for validation.
        test_images: The same for testing.
        max_objects: Up to 3 objects per image. More than 1 makes the data multi-label.
        scene_seed: Seeds the scenes.
    """

    def __init__(
        self,
        train_images: int = 1200,
        val_images: int = 120,
        test_images: int = 300,
        max_objects: int = 1,
        scene_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._scenes = scenes.ScenesCatalog(
            {"train": train_images, "val": val_images, "test": test_images}, max_objects, scene_seed
        )

    def open_catalog(self) -> scenes.ScenesCatalog:
        return self._scenes
