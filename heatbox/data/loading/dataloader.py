"""Builds the DataLoader over a dataset whose items are whole batches."""

import gc
from collections.abc import Iterator
from typing import Protocol

import cv2
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from heatbox.data.loading.samplers import BatchRequest
from heatbox.utils.process import WORKER_START_METHOD, exit_with_parent


class BatchSampler(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[BatchRequest]: ...


class _ShardedSampler(DistributedSampler[BatchRequest]):
    """Marks batches as already sharded, so that Lightning does not shard them again."""

    def __init__(self, sampler: BatchSampler) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self.sampler)


def create_dataloader[Item](
    dataset: Dataset[Item], sampler: BatchSampler, worker_count: int = 0, pin_memory: bool = False
) -> DataLoader[Item]:
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=_ShardedSampler(sampler),
        num_workers=worker_count,
        multiprocessing_context=WORKER_START_METHOD if worker_count else None,
        persistent_workers=worker_count > 0,
        worker_init_fn=_initialize_worker,
        pin_memory=pin_memory,
        generator=torch.Generator(),  # otherwise starting a loader would advance dropout's
    )


def _initialize_worker(_: int) -> None:
    exit_with_parent()
    gc.freeze()  # a collection would write to the parent's objects, and so copy their pages
    cv2.setNumThreads(0)  # the workers are the parallelism
