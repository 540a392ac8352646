from pathlib import Path
from typing import Any

from datamodules.images import ImageDataModule
from heatbox.data.synthetic.rendered_text import RenderedTextCatalog
from heatbox.errors import HeatboxError
from heatbox.records import Split


class Words(ImageDataModule):
    """Any photos, with random text rendered on half of them. Its location is only scored.

    Args:
        root: A directory of photos. They are copied to the cache, and not modified.
        photos: The maximum number to use.
        word_seed: Seeds the photos, the words and the splits.
    """

    def __init__(
        self, root: str | None = None, photos: int = 1000, word_seed: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.root, self.photos, self.word_seed = root, photos, word_seed

    def open_catalog(self) -> RenderedTextCatalog:
        if self.root is None or not Path(self.root).is_dir():
            raise HeatboxError(f"--data.root must be a directory of photos, got {self.root}")
        return RenderedTextCatalog(Path(self.root), self.photos, self.word_seed)

    def is_generated_split(self, split: Split) -> bool:
        return True
