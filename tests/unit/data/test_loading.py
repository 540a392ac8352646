import os
import time

import albumentations
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

from datamodules import Scenes
from heatbox import HeatboxError
from heatbox.data.loading.batch_dataset import BatchDataset
from heatbox.data.loading.sample_index import SampleIndex
from heatbox.data.loading.samplers import (
    BatchRequest,
    TrainingBatchSampler,
    shard_evaluation_batches,
)
from heatbox.io.cache import TensorCache
from heatbox.io.images import Preprocessing
from heatbox.records import Classes, Instance, Sample
from heatbox.transforms.augmentation import Augmentation
from heatbox.utils.hashing import compute_fingerprint, serialize_parts
from tests.helpers.fakes import write_random_image

pytestmark = pytest.mark.usefixtures("cache")


def create_dataset(path, count=6, size=None, **options):
    samples = [Sample(str(n), str(path), (0,), (2,), size=size) for n in range(count)]
    return BatchDataset(samples, Classes(*[("a", "b", "c")] * 2), Preprocessing(32), **options)


def collect_crops(path, workers=0, rank=0, world_size=1, seed=0, epochs=2, views=None):
    augmentation = Augmentation(
        32, zoom=4, transforms={"OneOf": {"transforms": {"HorizontalFlip": None}}}
    )
    data = create_dataset(path, augmentation=augmentation, seed=seed, views=views)
    epoch = iter(range(epochs))
    sampler = TrainingBatchSampler(6, 3, seed, lambda: next(epoch), rank, world_size)
    loader = DataLoader(
        data, None, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )
    return [image.numpy().tobytes() for _ in range(epochs) for b in loader for image in b.images]


def test_augmentation_differs_by_sample_epoch_and_rank_and_follows_the_seed(tmp_path):
    path = write_random_image(tmp_path / "one.png")
    single_process_crops = collect_crops(path)
    assert len(set(single_process_crops)) == 12
    assert collect_crops(path, workers=2) == single_process_crops
    assert sorted(
        collect_crops(path, rank=0, world_size=2) + collect_crops(path, rank=1, world_size=2)
    ) == sorted(single_process_crops)
    assert not set(collect_crops(path, seed=1)) & set(single_process_crops)
    assert len(set(collect_crops(path, epochs=5, views=2))) == 12


@pytest.mark.parametrize(
    ("transforms", "cause"),
    [
        ({"HorizontalFlop": {}}, "HorizontalFlip"),
        ({"Blur": {"radius": 3}}, "radius"),
        ({"RandomRotate90": {"factor": 1}}, "factor"),
        ({"load": {"filepath_or_buffer": "pipeline.json"}}, "no transform load"),
        ({"Normalize": {}}, "normalizes"),
    ],
)
def test_invalid_transform_is_rejected(transforms, cause):
    with pytest.raises(HeatboxError, match=cause):
        Augmentation(32, transforms=transforms)


@given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 5))
def test_evaluation_visits_each_image_once(images, batch_size, world_size):
    shards = [
        shard_evaluation_batches(images, batch_size, rank, world_size) for rank in range(world_size)
    ]
    assert all(shards)
    assert sorted(p for shard in shards for request in shard for p in request.indices) == [
        *range(images)
    ]


@given(st.integers(5, 40), st.integers(1, 9), st.integers(1, 5))
def test_ranks_train_on_different_images_in_step(images, batch_size, world_size):
    shards = [
        TrainingBatchSampler(images, batch_size, 0, lambda: 0, rank, world_size)
        for rank in range(world_size)
    ]
    indices = [index for shard in shards for request in shard for index in request.indices]
    assert len(indices) == len(set(indices)) > images - 2 * world_size
    assert {len(list(shard)) for shard in shards} == {len(shards[0])}


@given(st.lists(st.tuples(st.text(max_size=4), st.integers(0, 2), st.booleans()), max_size=9))
def test_sample_index_round_trips_samples_and_fingerprint(rows):
    instances = (Instance(0, (1, 2, 3, 4)),)
    samples = [Sample(key, f"/{key}", (label,), (), instances * has) for key, label, has in rows]
    index = SampleIndex.from_samples(samples)
    assert (list(index), index[::-2]) == (samples, samples[::-2])
    assert compute_fingerprint(serialize_parts(index.list_ids())) == compute_fingerprint(
        *(s.id for s in samples)
    )


def test_datamodule_loads_batches_without_a_trainer():
    data = Scenes(train_images=6, val_images=3, batch_size=4)
    data.setup("fit")
    assert [tuple(batch.images.shape) for batch in data.train_dataloader()] == [
        (4, 3, 224, 224),
        (2, 3, 224, 224),
    ]
    assert [batch.indices for batch in data.val_dataloader()] == [[0, 1, 2]]


def test_targets_mark_ignored_labels(tmp_path):
    assert create_dataset(write_random_image(tmp_path / "one.png"))[
        BatchRequest([0])
    ].targets.tolist() == [[1, 0, -1]]


def test_image_size_that_differs_from_the_annotation_is_rejected(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    path = write_random_image(tmp_path / "turned.jpg", size=(100, 40), exif=exif)
    assert create_dataset(path, size=(40, 100))[BatchRequest([0])].ground_truths[0].size == (
        40,
        100,
    )
    with pytest.raises(HeatboxError, match=r"turned\.jpg is \(40, 100\)"):
        create_dataset(path, size=(100, 40))[BatchRequest([0])]


def test_pixel_cache_detects_a_changed_image_with_the_same_mtime(tmp_path):
    path = write_random_image(tmp_path / "one.bmp")
    data = create_dataset(path)
    data.cache_pixels()
    before, stat = data[BatchRequest([0])].images, path.stat()
    assert torch.equal(data[BatchRequest([0])].images, before)
    write_random_image(path, seed=1)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert torch.equal(
        data[BatchRequest([0])].images, create_dataset(path)[BatchRequest([0])].images
    )
    assert not torch.equal(data[BatchRequest([0])].images, before)


def open_cache(name, entry_keys, shape=(1000,), dtype=torch.uint8):
    return TensorCache.open(name, np.array(entry_keys, np.uint64), shape, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensor_cache_returns_only_complete_entries_from_the_same_source(dtype):
    cache, values = open_cache("key", [10, 11, 12], (2, 5), dtype), torch.rand(2, 2, 5).to(dtype)
    cache.write([2, 0], [7, 8], values)
    reordered_cache = open_cache("key", [13, 12, 10], (2, 5), dtype)
    stored_values, missing_indices = reordered_cache.read([1, 2, 0], [7, 8, 9])
    assert torch.equal(stored_values[:2], values)
    assert missing_indices == [2]
    assert cache.read_entry(2, 8) is None
    os.truncate(cache.path, 3 * (8 + values[0].nbytes) - 4)
    assert cache.read([0, 2], [8, 7])[1] == [1]


def test_full_cache_evicts_idle_files_and_keeps_live_ones(monkeypatch):
    monkeypatch.setenv("HEATBOX_CACHE_GB", "0.001")
    first = open_cache("first", range(600))
    assert open_cache("second", range(600)) is None
    os.utime(first.path, (0, 0))
    assert open_cache("second", range(600)) is not None
    assert not first.path.exists()
    assert first.read_entry(0, 0) is None


def test_full_cache_reassigns_idle_rows_without_mixing_their_entries(monkeypatch):
    monkeypatch.setenv("HEATBOX_CACHE_GB", "0.001")
    first = open_cache("key", range(900))
    first.write(range(900), [5] * 900, torch.ones(900, 1000, dtype=torch.uint8))
    assert open_cache("key", range(800, 1700)) is None
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    second = open_cache("key", range(800, 1700))
    assert second.read(range(900), [5] * 900)[1] == list(range(100, 900))
    assert first.path.stat().st_size <= 1e6


def test_single_channel_transform_returns_rgb():
    augmentation = Augmentation(8, transforms={"ToGray": {"num_output_channels": 1, "p": 1}})
    assert augmentation(np.zeros((8, 8, 3), np.uint8), seed=0).shape == (8, 8, 3)


def has_default_arguments(transform_class):
    try:
        transform_class()
    except TypeError, ValueError:
        return False
    return True


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_default_transform_runs_or_is_rejected_before_training():
    abstract_names = {"BasicTransform", "DualTransform", "ImageOnlyTransform", "Transform3D"}
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    rejected_names, applied_count = set(), 0
    for name, value in vars(albumentations).items():
        is_transform = isinstance(value, type) and issubclass(value, albumentations.BasicTransform)
        if not is_transform or name in abstract_names or not has_default_arguments(value):
            continue
        arguments = {"p": 1} | ({"x_max": 32, "y_max": 32} if name == "Crop" else {})
        try:
            augmentation = Augmentation(64, transforms={name: arguments})
        except HeatboxError:
            rejected_names.add(name)
            continue
        output = augmentation(image, seed=1)
        assert (output.shape, output.dtype) == (image.shape, np.uint8), name
        assert np.array_equal(output, augmentation(image, seed=1)), name
        applied_count += 1
    assert applied_count > 70
    conversions = {"Normalize", "ToFloat", "FromFloat", "ToTensorV2", "ToTensor3D"}
    need_other_inputs = {
        "BBoxSafeRandomCrop", "CoarseDropout3D", "ConstrainedCoarseDropout", "CubicSymmetry", "FDA",
        "HistogramMatching", "MaskDropout", "Mosaic", "OverlayElements",
        "PixelDistributionAdaptation", "RandomCropNearBBox",
    }  # fmt: skip
    assert rejected_names == conversions | need_other_inputs
