from collections.abc import Sequence
from typing import Any

from datamodules.folder import Folder
from datamodules.scenes import Scenes
from heatbox.data.datasets.captions import PhraseMatcher
from heatbox.data.datasets.directory import DirectoryCatalog
from heatbox.data.synthetic import scene_annotations
from heatbox.records import Sample, Split


class Captions(Folder):
    """A custom dataset with captions, in a CSV table or COCO's captions JSON.

    Args:
        phrases: What to find. Each is a class.
        fewest: A phrase needs this many images whose caption has it, and as many with none of its
            words.
    """

    def __init__(
        self, phrases: list[str] | str | None = None, fewest: int = 10, **kwargs: Any
    ) -> None:
        super().__init__(format="auto", keep_empty=True, negatives=None, **kwargs)
        self.phrases, self.fewest = [phrases] if isinstance(phrases, str) else phrases or [], fewest

    def open_catalog(self) -> DirectoryCatalog:
        return self._open(read=PhraseMatcher(self.phrases, self.fewest).read)

    def read_split(self, split: Split) -> Sequence[Sample]:
        samples = super().read_split(split)
        if split == "train":
            PhraseMatcher(self.phrases, self.fewest).validate_train_counts(samples, self.classes)
        return samples


class CaptionedScenes(Scenes):
    """Generated scenes with a caption for each object.

    Args:
        phrases: What to find, among: upright, level, crossed or zigzag lines; square checks; round
            dots.
    """

    def __init__(self, phrases: list[str] | str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.phrases = [phrases] if isinstance(phrases, str) else phrases or []

    def open_catalog(self) -> Any:
        return scene_annotations.CaptionedScenesCatalog(
            self._scenes, PhraseMatcher(self.phrases, 10)
        )
