"""The base DataModule of Omniglot and of generated characters."""

from abc import ABC
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from datamodules.episodes import EpisodeDataModule
from heatbox.data.loading.batch_dataset import BatchDataset
from heatbox.data.loading.glyph_dataset import (
    GlyphDataset,
    expand_dihedral_classes,
    expand_dihedral_samples,
    get_dihedral_index,
)
from heatbox.errors import HeatboxError
from heatbox.records import Classes, Sample, Split
from heatbox.transforms.dihedral import apply_dihedral_transform
from heatbox.utils.distributed import get_run_seed


class GlyphDataModule(EpisodeDataModule, ABC):
    """Episodes of grayscale characters, held in memory.

    Args:
        rotations: Each 90-degree rotation of a character is a class, in that character's split.
        mirrors: In training, so is the reflection of each rotation.
        distortion: The strength of the random warp of training images. 0 disables it.
        workers: Loader processes per rank. An episode loads in a millisecond, so none are needed.
    """

    def __init__(
        self,
        rotations: bool = True,
        mirrors: bool = False,
        distortion: float = 0.0,
        workers: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(zoom=1.0, augment=None, views=None, workers=workers, **kwargs)
        if mirrors and not rotations:
            raise HeatboxError("mirrors needs rotations: set both, or --data.mirrors false")
        if not 0 <= distortion <= 10:
            raise HeatboxError(f"distortion must be from 0 to 10, got {distortion}")
        self.rotations, self.mirrors, self.distortion = rotations, mirrors, distortion

    @cached_property
    def classes(self) -> Classes:
        return expand_dihedral_classes(self.catalog.classes)

    def expand_samples(self, split: Split, samples: list[Sample]) -> list[Sample]:
        rotation_count = 4 if self.rotations else 1
        return expand_dihedral_samples(
            samples, 2 * rotation_count if self.mirrors and split == "train" else rotation_count
        )

    def load_image(self, split: Split, index: int, min_size: int) -> Image.Image:
        gray = torch.from_numpy(np.array(super().load_image(split, index, min_size).convert("L")))
        transformed = apply_dihedral_transform(gray, get_dihedral_index(self.samples[split][index]))
        return Image.fromarray(transformed.numpy()).convert("RGB")

    def _create_split_dataset(self, split: Split) -> GlyphDataset:
        samples = self.samples[split]
        unique_samples = list({sample.path: sample for sample in samples}.values())
        file_dataset = BatchDataset(unique_samples, self.classes, self.input_spec.preprocessing)
        if self.cache:
            file_dataset.cache_pixels()
        return GlyphDataset(
            samples, file_dataset, self.distortion * (split == "train"), get_run_seed()
        )
