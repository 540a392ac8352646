"""The base DataModule of image datasets: verified splits, and sharded, cached loaders."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from datamodules.base import ShardedDataModule
from heatbox.data.catalog import Catalog
from heatbox.data.fingerprints import compute_boxes_id, compute_content_id, compute_data_id
from heatbox.data.loading.batch_dataset import BatchDataset, load_ground_truth
from heatbox.data.loading.dataloader import BatchSampler, create_dataloader
from heatbox.data.loading.detection_dataset import DetectionDataset
from heatbox.data.loading.sample_index import SampleIndex
from heatbox.data.loading.samplers import BatchRequest
from heatbox.errors import HeatboxError
from heatbox.interfaces import InputSpec
from heatbox.io.cache import Keys
from heatbox.io.images import decode_image
from heatbox.io.integrity import IMAGE_DIGESTS, UnreadableImagesError, verify_images
from heatbox.io.readers import read_bytes
from heatbox.records import Batch, Classes, Sample, Split
from heatbox.transforms.augmentation import Augmentation, has_spatial_transform
from heatbox.utils.device import select_inference_batch_size, select_worker_count
from heatbox.utils.distributed import get_run_seed
from heatbox.utils.validation import validate_minimum

_MAX_TEST_CACHE_FRACTION = 0.1  # a run reads its test features once, so only other runs gain
_SPLITS: dict[str, tuple[Split, ...]] = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
}


class ImageDataModule(ShardedDataModule, ABC):
    """Serves a catalog's images as `input_spec` describes, which the LightningModule sets.

    Args:
        batch_size: Images per step in each process.
        zoom: Training images are resized to this multiple of the image size, then randomly cropped.
        augment: albumentations transforms that follow the crop, as `Name: {argument: value}`.
        views: Reuse this many augmented views of each image, so that a frozen backbone's features
            can be cached. By default, each epoch has new ones.
        epoch_images: A smaller training split is repeated until an epoch has this many images.
        workers: Loader processes per rank. By default, selected from the device and the CPU count.
        cache: Cache resized images and frozen features under HEATBOX_CACHE.
    """

    def __init__(
        self,
        batch_size: int = 32,
        zoom: float = 1.0,
        augment: dict[str, dict[str, Any] | None] | None = None,
        views: int | None = None,
        workers: int | None = None,
        cache: bool = True,
        epoch_images: int = 0,
    ) -> None:
        super().__init__()
        validate_minimum(1, batch_size=batch_size, views=views)
        validate_minimum(0, workers=workers)
        self.batch_size, self.zoom, self.views = batch_size, zoom, views
        self.augment = augment or {}
        self.workers, self.cache, self.epoch_images = workers, cache, epoch_images
        self.samples: dict[Split, Sequence[Sample]] = {}
        self.digests: dict[Split, Keys] = {}  # of the content of each sample's file
        self.input_spec = InputSpec()
        self.encoding_seconds = 0.0

    @abstractmethod
    def open_catalog(self) -> Catalog:
        """Locate the dataset. Every rank calls this; only one downloads or extracts it."""

    @cached_property
    def catalog(self) -> Catalog:
        return self.open_catalog()

    @property
    def classes(self) -> Classes:
        return self.catalog.classes

    def format_summary(self) -> str | None:
        """Return a description of the dataset, which `fit` prints."""
        return None

    def verify_all_splits(self) -> None:
        """Before a new run, verify the images on which the generated splits depend."""

    def setup(self, stage: str) -> None:
        """Read the splits of `stage`, and verify their images.

        Raises:
            UnreadableImagesError: Names every image that would fail in the middle of the run.
        """
        causes = []
        for split in _SPLITS[stage]:
            if split not in self.samples:
                self.samples[split] = self.read_split(split)
            if split != "val" and not self.samples[split]:
                raise HeatboxError(f"the {type(self).__name__} data has no {split} images")
            if split not in self.digests:
                try:
                    self.digests[split] = self._verify_split(split)
                except UnreadableImagesError as error:
                    causes += error.causes
        if causes:
            raise UnreadableImagesError(causes)

    def _verify_split(self, split: Split) -> Keys:
        samples = SampleIndex.from_samples(self.samples[split])
        digests, causes = verify_images(samples.list_paths()), []
        for index, sample in enumerate(samples if split != "train" else []):
            if sample.size or sample.mask:
                try:
                    load_ground_truth(index, sample, read_bytes(sample.path))
                except HeatboxError as error:
                    causes.append(str(error))
        if causes:
            raise UnreadableImagesError(causes)
        return digests

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint records the images that trained and selected it, to detect test leakage."""
        digests = {
            split: torch.from_numpy(np.unique(self.digests[split]).view(np.int64))
            for split in _SPLITS["fit"]
            if split in self.digests
        }
        return super().state_dict() | {IMAGE_DIGESTS: digests}

    def read_split(self, split: Split) -> Sequence[Sample]:
        return self.catalog.samples(split)

    @cached_property
    def annotated_train_samples(self) -> Sequence[Sample]:
        """The training samples with their boxes and masks. Weak supervision never reads them."""
        read_samples: Any = self.catalog.samples
        if "located" not in signature(read_samples).parameters:
            return self.read_split("train")
        samples: Sequence[Sample] = read_samples("train", located=True)
        return samples

    def has_spatial_transform(self) -> bool:
        return self.zoom != 1 or has_spatial_transform(self.augment)

    def is_generated_split(self, split: Split) -> bool:
        """Return whether `split` is held out from the training images, as none was given."""
        return False

    def load_image(self, split: Split, index: int, min_size: int) -> Image.Image:
        sample = self.samples[split][index]
        return decode_image(sample.path, min_size, ignore_exif=sample.ignore_exif).image

    def compute_fingerprint(self) -> int:
        return compute_data_id(self.classes, *self._index_fit_splits())

    def compute_content_fingerprint(self) -> int:
        digests = [self.digests[split] for split in _SPLITS["fit"] if split in self.digests]
        return compute_content_id(digests, *self._index_fit_splits())

    def compute_box_fingerprint(self) -> int:
        return compute_boxes_id(self.annotated_train_samples)

    def _index_fit_splits(self) -> list[SampleIndex]:
        return [SampleIndex.from_samples(self.samples.get(split, [])) for split in _SPLITS["fit"]]

    def train_dataloader(self) -> DataLoader[Batch]:
        sample_count = len(self.samples["train"])
        sampler = self.create_train_sampler(sample_count, self.batch_size, self.epoch_images)
        return self._create_dataloader(self._create_split_dataset("train"), sampler)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._create_dataloader(self._create_split_dataset("val"), self._shard_split("val"))

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._create_dataloader(
            self._create_split_dataset("test"), self._shard_split("test")
        )

    def create_annotated_dataloader(self, split: Split) -> DataLoader[Batch]:
        """Return any split with its ground truth, and without augmentation."""
        samples = self.annotated_train_samples if split == "train" else self.samples[split]
        sampler = self.create_evaluation_sampler(len(samples), self._evaluation_batch_size)
        return self._create_dataloader(self._create_dataset(samples, split, False), sampler)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        start = time.perf_counter()
        batch = self.input_spec.fill_misses(batch)
        self.encoding_seconds += time.perf_counter() - start
        return batch

    @property
    def _evaluation_batch_size(self) -> int:
        return min(self.batch_size, select_inference_batch_size(self.input_spec.device))

    def _shard_split(self, split: Split) -> list[BatchRequest]:
        return self.create_evaluation_sampler(len(self.samples[split]), self._evaluation_batch_size)

    def _create_split_dataset(self, split: Split) -> Dataset[Batch]:
        needs_boxes = split == "train" and self.input_spec.proposal_generator
        samples = self.annotated_train_samples if needs_boxes else self.samples[split]
        return self._create_dataset(samples, split, for_training=split == "train")

    def _create_dataset(
        self, samples: Sequence[Sample], split: Split, for_training: bool
    ) -> BatchDataset:
        spec, size = self.input_spec, self.input_spec.preprocessing.size
        augmentation = Augmentation(size, self.zoom, self.augment) if for_training else None
        arguments = (samples, self.classes, spec.preprocessing, augmentation, self.views)
        arguments_with_seed = (*arguments, get_run_seed(), spec.needs_pixels(for_training))
        dataset = (
            DetectionDataset(*arguments_with_seed, spec.proposal_generator)
            if spec.proposal_generator
            else BatchDataset(*arguments_with_seed)
        )
        if samples is self.samples.get(split):
            dataset.digests = self.digests[split]  # saves a second `stat` of every file
        if self.cache and isinstance(dataset, DetectionDataset):
            dataset.cache_proposals()
        if self.cache and (feature_spec := spec.get_feature_spec(for_training)):
            dataset.cache_features(feature_spec, _MAX_TEST_CACHE_FRACTION if split == "test" else 1)
        if self.cache and split != "test" and (dataset.needs_pixels or not dataset.caches_features):
            dataset.cache_pixels()
        return dataset

    def _create_dataloader(
        self, dataset: Dataset[Batch], sampler: BatchSampler
    ) -> DataLoader[Batch]:
        worker_count, device = self.workers, self.input_spec.device
        if worker_count is None:
            worker_count = select_worker_count(
                device, self.trainer.num_devices if self.trainer else 1
            )
        return create_dataloader(dataset, sampler, worker_count, pin_memory=device.type == "cuda")
