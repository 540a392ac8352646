from typing import Any

from datamodules.glyph_base import GlyphDataModule
from heatbox.data.class_splits import FewShotCatalog
from heatbox.data.synthetic.glyphs import open_glyphs
from heatbox.records import Split


class Glyphs(GlyphDataModule):
    """Generated characters.

    Args:
        train_characters: The number of training characters.
        val_characters: The same for validation.
        test_characters: The same for testing.
        drawings: Images per character.
        glyph_seed: Seeds the characters.
    """

    def __init__(
        self,
        train_characters: int = 200,
        val_characters: int = 30,
        test_characters: int = 60,
        drawings: int = 12,
        glyph_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._characters: dict[Split, int] = {
            "train": train_characters,
            "val": val_characters,
            "test": test_characters,
        }
        self.drawings, self.glyph_seed = drawings, glyph_seed

    def open_catalog(self) -> FewShotCatalog:
        return open_glyphs(self._characters, self.drawings, self.glyph_seed)
