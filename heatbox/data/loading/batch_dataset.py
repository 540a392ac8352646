"""Loads batches of images or cached features."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch.utils.data import Dataset

from heatbox.data.loading.sample_index import SampleIndex
from heatbox.data.loading.samplers import BatchRequest
from heatbox.errors import HeatboxError
from heatbox.interfaces import FeatureSpec
from heatbox.io.cache import Keys, PendingCacheWrite, TensorCache
from heatbox.io.images import (
    Pixels,
    Preprocessing,
    decode_image,
    get_oriented_size,
    open_image,
    read_single_channel,
)
from heatbox.io.integrity import verify_images
from heatbox.io.readers import read_bytes
from heatbox.maps import resize_mask_to_grid
from heatbox.records import IGNORE_LABEL, Batch, Classes, GroundTruth, Sample
from heatbox.transforms.augmentation import Augmentation
from heatbox.utils.hashing import compute_fingerprint

_VERSION = 1  # in the cache keys: raise it when decoding or augmentation changes


@dataclass
class BatchDataset(Dataset[Batch]):
    """A dataset whose item is a whole batch. With an augmentation, it is for training.

    Args:
        views: The number of augmented views of an image, or None for a new one in each epoch.
        needs_pixels: Return the images beside their cached features. Otherwise a batch with cache
            misses holds only the images of those.
    """

    samples: Sequence[Sample]
    classes: Classes
    preprocessing: Preprocessing
    augmentation: Augmentation | None = None
    views: int | None = None
    seed: int = 0
    needs_pixels: bool = False

    def __post_init__(self) -> None:
        self.samples = SampleIndex.from_samples(self.samples)
        self._pixels: TensorCache | None = None
        self._features: TensorCache | None = None
        self._source = self.preprocessing
        if self.augmentation:
            self._source = replace(self._source, size=self.augmentation.source_size)
        self._is_random = bool(self.augmentation and self.augmentation.is_random)
        if not self._is_random:
            self.views = 1

    @cached_property
    def digests(self) -> Keys:
        """The content digest of each sample's file, which addresses its cache entries."""
        return verify_images(SampleIndex.from_samples(self.samples).list_paths())

    def cache_pixels(self) -> None:
        """Cache each image after decoding and resizing."""
        shape = (self._source.size, self._source.size, 3)
        self._pixels = TensorCache.open(self.get_cache_key(), self.digests, shape, torch.uint8)

    def cache_features(self, spec: FeatureSpec, max_fraction: float = 1) -> None:
        """Cache a frozen encoder's features of each view, if `views` is set and they fit."""
        if self.views is not None:
            key: object = (self.get_cache_key(), spec.key)
            entry_keys = self.digests
            if self._is_random:
                key = (self.get_cache_key(), spec.key, (self.augmentation, self.seed))
                views, indices = range(self.views), range(len(self.samples))
                seeds = [[self._get_seed(view, index) for index in indices] for view in views]
                entry_keys = (np.array(seeds, np.uint64) ^ entry_keys).ravel()
            self._features = TensorCache.open(key, entry_keys, spec.shape, spec.dtype, max_fraction)

    @property
    def caches_features(self) -> bool:
        return self._features is not None

    def load_images(self, indices: Iterable[int]) -> torch.Tensor:
        """Return `(N, 3, size, size)` uint8 images, without augmentation."""
        images = [self._load_pixels(index, *read_file(self.samples[index])) for index in indices]
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)

    def __getitem__(self, request: BatchRequest) -> Batch:
        samples = [self.samples[index] for index in request.indices]
        files = list(map(read_file, samples))
        contents, keys = [content for content, _ in files], [key for _, key in files]
        batch = Batch(self._build_targets(samples), indices=request.indices)
        batch.questions = [sample.question.text for sample in samples if sample.question]
        if self.augmentation is None:
            batch.ground_truths = list(
                map(load_ground_truth, request.indices, samples, contents, strict=True)
            )
        # Images start at different views, so that an epoch is a mix of all of them.
        batch.views = views = [
            (request.epoch + index) % self.views if self.views else request.epoch
            for index in request.indices
        ]
        pixel_indices = list(range(len(samples)))
        if self._features and samples:
            indices = [
                view * len(self.samples) + index
                for view, index in zip(views, request.indices, strict=True)
            ]
            batch.features, missing = self._features.read(indices, keys)
            if missing:
                entries = self._features.select([indices[index] for index in missing])
                batch.pending_write = PendingCacheWrite(
                    entries, [keys[index] for index in missing], missing
                )
            if not self.needs_pixels:
                if not missing:
                    return batch
                pixel_indices = missing
        size = self.preprocessing.size
        images = np.empty((len(pixel_indices), size, size, 3), np.uint8)
        for image, batch_index in zip(images, pixel_indices, strict=True):
            index = request.indices[batch_index]
            pixels = self._load_pixels(index, contents[batch_index], keys[batch_index])
            if self.augmentation:
                pixels = self.augmentation(pixels, self._get_seed(views[batch_index], index))
            image[:] = pixels
        batch.images = torch.from_numpy(images).permute(0, 3, 1, 2)
        return batch

    def get_cache_key(self) -> object:
        return _VERSION, self._source

    def _get_seed(self, view: int, index: int) -> int:
        """Cacheable views follow the sample's id, so that removing an image changes no other."""
        return compute_fingerprint(self.seed, view, self.samples[index].id if self.views else index)

    def _build_targets(self, samples: list[Sample]) -> torch.Tensor:
        targets = np.zeros((len(samples), len(self.classes)), np.int8)
        for row, sample in zip(targets, samples, strict=True):
            row[list(sample.labels)], row[list(sample.ignored_labels)] = 1, IGNORE_LABEL
        return torch.from_numpy(targets)

    def _load_pixels(self, index: int, content: bytes, key: int) -> Pixels:
        if self._pixels and (cached := self._pixels.read_entry(index, key)) is not None:
            return cached.numpy()
        sample = self.samples[index]
        decoded = decode_image(
            sample.path,
            self._source.min_decode_size,
            content=content,
            ignore_exif=sample.ignore_exif,
        )
        pixels = self._source.resize(decoded.image)
        if self._pixels:
            self._pixels.write([index], [key], torch.from_numpy(pixels)[None])
        return pixels


def read_file(sample: Sample) -> tuple[bytes, int]:
    """Return a file's content, and its source key in the cache."""
    content = read_bytes(sample.path)
    return content, compute_fingerprint(content, sample.ignore_exif)


def load_ground_truth(index: int, sample: Sample, content: bytes) -> GroundTruth:
    size = get_oriented_size(open_image(sample.path, content), sample.path, sample.ignore_exif)
    if sample.size not in (None, size):
        raise HeatboxError(
            f"{sample.path} is {size} after EXIF rotation, but its annotation says {sample.size}"
        )
    if sample.mask is None:
        return GroundTruth(index, sample, size, None)
    mask = read_single_channel(sample.mask)
    if mask.shape[::-1] != size:
        raise HeatboxError(f"{sample.mask} is {mask.shape[::-1]}, but its image is {size}")
    return GroundTruth(index, sample, size, resize_mask_to_grid(mask))
