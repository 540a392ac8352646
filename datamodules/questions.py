from abc import ABC
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from datamodules.images import ImageDataModule
from datamodules.scenes import Scenes
from heatbox.data.datasets.vqa import VQAReader
from heatbox.data.datasets.vqa_catalog import VQACatalog
from heatbox.data.synthetic.scene_annotations import generate_questions
from heatbox.errors import HeatboxError
from heatbox.records import Split


class _QuestionDataModule(ImageDataModule, ABC):
    catalog: VQACatalog

    @property
    def vocabulary(self) -> list[str]:
        return self.catalog.vocabulary


class VQAFiles(_QuestionDataModule):
    """Questions and answers in VQA's JSON files. Its `val` files are the test split.

    Args:
        root: The directory that holds those files and the images, at any depth.
        answers: The number of most frequent answers that the model can predict.
        val_fraction: The fraction of the training images held out for validation.
        test_fraction: The same for testing, if no file is named `val` or `test`.
        split_seed: Seeds the generated splits.
    """

    def __init__(
        self,
        root: str | None = None,
        answers: int = 3000,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        split_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.root, self.answers, self.split_seed = root, answers, split_seed
        self._fractions: dict[Split, float] = {"val": val_fraction, "test": test_fraction}

    @cached_property
    def _files(self) -> VQAReader:
        if self.root is None:
            raise HeatboxError("--data.root must name the directory of VQA's files and images")
        return VQAReader(Path(self.root), self._fractions, self.split_seed)

    def open_catalog(self) -> VQACatalog:
        return VQACatalog(self._files, self.answers)

    def is_generated_split(self, split: Split) -> bool:
        return split not in self._files.given_splits


class QuestionedScenes(Scenes, _QuestionDataModule):
    """Generated scenes of one object, each with one of three questions about it."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_objects=1, **kwargs)

    def open_catalog(self) -> Any:
        return VQACatalog(partial(generate_questions, self._scenes), 100)
