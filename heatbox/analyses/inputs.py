"""The inputs of analyses, and the operations on them that analyses share."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from tqdm import tqdm

from heatbox.errors import HeatboxError
from heatbox.interfaces import ImageData
from heatbox.io.images import Preprocessing, decode_image
from heatbox.networks import CamNetwork, Network, RCNNNetwork
from heatbox.networks.base import resize_images
from heatbox.networks.patch_classifier import PatchClassifier
from heatbox.networks.timm_classifier import TimmClassifier, match_class_indices
from heatbox.records import Batch, Classes, Sample, Split
from heatbox.utils.device import autocast, select_inference_batch_size
from heatbox.utils.hashing import compute_fingerprint


class AnalyzedModel(nn.Module):
    """Maps `(N, 3, H, W)` pixels in [0, 255], of any size, to logits for the dataset's classes.

    Attributes:
        class_indices: The network's index of each of the dataset's classes.
    """

    def __init__(self, name: str, network: Network | TimmClassifier, classes: Classes) -> None:
        super().__init__()
        self.name, self.size, self.network = name, network.preprocessing.size, network
        self.class_indices = match_class_indices(network.classes, classes, name)
        self.requires_grad_(False).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = resize_images(pixels, self.size)
        if isinstance(self.network, CamNetwork | PatchClassifier | TimmClassifier):
            logits = self.network.classify(pixels)  # skips the heatmaps
        else:
            logits = self.network.predict_pixels(pixels).logits
        return logits[:, self.class_indices].float()

    @torch.no_grad()
    def compute_logits(self, pixels: Tensor, use_fp32: bool = False) -> Tensor:
        """Return CPU logits. `use_fp32` keeps differences that mixed precision would round away."""
        device = pixels.device
        with torch.autocast(device.type, enabled=False) if use_fp32 else autocast(device):
            chunks = pixels.split(select_inference_batch_size(device))
            return torch.cat([self(chunk) for chunk in chunks]).cpu()


@dataclass(frozen=True)
class ImageSet:
    """Single-label images, decoded on demand and resized to one size for all models."""

    samples: Sequence[Sample]
    classes: Classes
    preprocessing: Preprocessing
    device: torch.device

    def __post_init__(self) -> None:
        if self.classes.multilabel:
            raise HeatboxError("this analysis needs one label per image, got a multi-label dataset")

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def labels(self) -> Tensor:
        return torch.tensor([sample.labels[0] for sample in self.samples])

    def with_preprocessing_of(self, model: AnalyzedModel) -> ImageSet:
        return replace(self, preprocessing=model.network.preprocessing)

    def load_pixels(self, sample: Sample) -> Tensor:
        """Return `(3, size, size)` uint8 pixels."""
        min_size = self.preprocessing.min_decode_size
        image = decode_image(Path(sample.path), min_size, ignore_exif=sample.ignore_exif).image
        return torch.from_numpy(self.preprocessing.resize(image)).permute(2, 0, 1)

    def iterate_batches(self, batch_size: int = 16) -> Iterator[Tensor]:
        """Yield `(N, 3, size, size)` float pixels on `device`."""
        for start in tqdm(range(0, len(self), batch_size), leave=False, disable=None):
            images = map(self.load_pixels, self.samples[start : start + batch_size])
            yield torch.stack([*images]).to(self.device, torch.float32)


class ModelInputs(NamedTuple):
    """The inputs of an analysis that compares classifiers on the same images."""

    models: Sequence[AnalyzedModel]
    images: ImageSet
    seed: int


class RunInputs(NamedTuple):
    """The inputs of an analysis of one run. `data` is set up for `split`."""

    network: Network
    data: ImageData
    iterate_batches: Callable[[Split], Iterator[Batch]]  # with ground truth and encoded features
    split: Split
    svm_cost: float  # the run's own, if it trains SVMs

    def get_detector(self) -> RCNNNetwork:
        if not isinstance(self.network, RCNNNetwork):
            raise HeatboxError(f"this analysis needs a detector, got {type(self.network).__name__}")
        return self.network


def sample_stratified(samples: Sequence[Sample], count: int | None, seed: int) -> list[Sample]:
    """Select `count` random samples, taking every class's first before any class's second."""
    class_counts: Counter[tuple[int, ...]] = Counter()
    ranked = []
    for sample in sorted(samples, key=lambda sample: compute_fingerprint(seed, sample.id)):
        class_counts[sample.labels] += 1
        ranked.append((class_counts[sample.labels], sample))
    return [sample for _, sample in sorted(ranked, key=lambda entry: entry[0])[:count]]


def mask_cells(image: Tensor, masks: Tensor, cell_size: int) -> Tensor:
    """Return N copies of a `(3, H, W)` image, each with the masked cells set to their mean color.

    Args:
        masks: `(N, rows, columns)` booleans, one for each cell of `cell_size` pixels.
    """
    row_count, column_count = masks.shape[1:]
    copies = image.repeat(len(masks), 1, 1, 1)
    grid = copies[..., : row_count * cell_size, : column_count * cell_size]
    grid = grid.unflatten(3, (-1, cell_size)).unflatten(2, (-1, cell_size))
    is_masked = masks.to(image.device)[:, None, :, None, :, None]
    grid.copy_(torch.where(is_masked, grid.mean((3, 5), keepdim=True), grid))
    return copies


def compute_correlation(x: ArrayLike, y: ArrayLike) -> float | None:
    """Return Pearson's r, or None if `x` or `y` is constant."""
    xy = np.array([x, y])
    return float(np.corrcoef(xy)[0, 1]) if np.ptp(xy, axis=1).all() else None
