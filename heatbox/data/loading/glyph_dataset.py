"""Small grayscale characters in memory, whose rotations and reflections are classes too."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate
from torch.utils.data import Dataset

from heatbox.data.loading.batch_dataset import BatchDataset
from heatbox.data.loading.samplers import BatchRequest
from heatbox.records import Batch, Classes, Sample
from heatbox.transforms.dihedral import DIHEDRAL_TRANSFORMS, apply_dihedral_transform
from heatbox.utils.hashing import compute_fingerprint

_CHUNK_SIZE = 1024
# At distortion 1: the maximum change of each affine coefficient, and the standard deviation of
# a smooth warp at its knots, in coordinates from -1 to 1.
_AFFINE = torch.tensor([[0.12, 0.15, 0.06], [0.15, 0.12, 0.06]])
_WARP, _KNOTS = 0.04, 4


def expand_dihedral_classes(classes: Classes) -> Classes:
    """Return each class under every dihedral transform, with consecutive labels."""
    ids = tuple(f"{key}/{transform}" for key in classes.ids for transform in DIHEDRAL_TRANSFORMS)
    return Classes(ids, ids)


def expand_dihedral_samples(samples: Sequence[Sample], transform_count: int) -> list[Sample]:
    """Return each sample under the first `transform_count` dihedral transforms, consecutively."""
    return [
        Sample(sample.id, sample.path, (sample.labels[0] * len(DIHEDRAL_TRANSFORMS) + transform,))
        for sample in samples
        for transform in range(transform_count)
    ]


def get_dihedral_index(sample: Sample) -> int:
    return sample.labels[0] % len(DIHEDRAL_TRANSFORMS) if sample.labels else 0


class GlyphDataset(Dataset[Batch]):
    """Serves transformed samples. `files` has each image once, and is loaded on construction."""

    def __init__(
        self, samples: Sequence[Sample], files: BatchDataset, distortion: float, seed: int
    ) -> None:
        self.samples, self.distortion, self.seed = samples, distortion, seed
        count, size = len(files.samples), files.preprocessing.size
        self._pixels = torch.empty(count, size * size, dtype=torch.uint8)
        for start in range(0, count, _CHUNK_SIZE):
            rows = range(start, min(count, start + _CHUNK_SIZE))
            self._pixels[rows] = files.load_images(rows).float().mean(1).round().byte().flatten(1)
        rows_by_path = {sample.path: row for row, sample in enumerate(files.samples)}
        self._rows = torch.tensor(
            [rows_by_path[sample.path] for sample in samples], dtype=torch.long
        )
        self._transform_indices = torch.tensor(
            list(map(get_dihedral_index, samples)), dtype=torch.long
        )
        pixel_indices = torch.arange(size * size).view(size, size)
        self._permutations = torch.stack(
            [
                apply_dihedral_transform(pixel_indices, transform)
                for transform in range(len(DIHEDRAL_TRANSFORMS))
            ]
        )
        knots = torch.eye(_KNOTS)[None, None]
        self._spline = interpolate(knots, (size, _KNOTS), mode="bicubic", align_corners=True)[0, 0]

    def __getitem__(self, request: BatchRequest) -> Batch:
        indices = torch.tensor(request.indices, dtype=torch.long)
        permutations = self._permutations[self._transform_indices[indices]]
        images = (
            self._pixels[self._rows[indices]]
            .gather(1, permutations.flatten(1))
            .view_as(permutations)[:, None]
        )
        if self.distortion:
            images = self._distort(images, compute_fingerprint(self.seed, request.epoch))
        targets = torch.empty(len(images), 0)
        return Batch(targets, images.expand(-1, 3, -1, -1), indices=request.indices)

    def _distort(self, images: Tensor, seed: int) -> Tensor:
        """Warp a whole episode at once: one image at a time would cost as much as the network."""
        generator, count = torch.Generator().manual_seed(seed), len(images)
        perturbation = (
            (2 * torch.rand(count, 2, 3, generator=generator) - 1) * _AFFINE * self.distortion
        )
        grid = affine_grid(torch.eye(2, 3) + perturbation, list(images.shape), align_corners=False)
        knots = torch.randn(count, 2, _KNOTS, _KNOTS, generator=generator) * _WARP * self.distortion
        grid += (self._spline @ knots @ self._spline.T).permute(0, 2, 3, 1)
        return 255 - grid_sample(255.0 - images, grid, align_corners=False).round().byte()
