"""Batch samplers that shard a split across ranks."""

from collections.abc import Callable, Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np

from heatbox.errors import HeatboxError
from heatbox.utils.hashing import compute_fingerprint


class BatchRequest(NamedTuple):
    """One batch to load. It carries the epoch, because loader workers outlive epochs."""

    indices: list[int]
    epoch: int = 0


class TrainingBatchSampler:
    """A permutation that depends only on seed and epoch, in equal shards.

    The remainder is dropped, as is a last batch of one sample, which batch norm cannot take.

    Args:
        min_samples: Permutations are concatenated until an epoch has this many samples.
    """

    def __init__(
        self,
        sample_count: int,
        batch_size: int,
        seed: int,
        get_epoch: Callable[[], int],
        rank: int = 0,
        world_size: int = 1,
        min_samples: int = 0,
    ) -> None:
        self.repeat_count = max(1, -(-min_samples // max(1, sample_count)))
        if sample_count * self.repeat_count < world_size:
            raise HeatboxError(
                f"{sample_count} training images are too few for {world_size} process(es)"
            )
        self.sample_count, self.batch_size, self.seed = sample_count, batch_size, seed
        self.get_epoch, self.rank, self.world_size = get_epoch, rank, world_size
        self.samples_per_rank = sample_count * self.repeat_count // world_size
        if self.samples_per_rank > batch_size > 1 and self.samples_per_rank % batch_size == 1:
            self.samples_per_rank -= 1

    def __len__(self) -> int:
        return -(-self.samples_per_rank // self.batch_size)

    def __iter__(self) -> Iterator[BatchRequest]:
        epoch = self.get_epoch()
        rng = np.random.default_rng(compute_fingerprint(self.seed, epoch))
        order = np.hstack([rng.permutation(self.sample_count) for _ in range(self.repeat_count)])
        shard = order[self.rank :: self.world_size][: self.samples_per_rank]
        for start in range(0, len(shard), self.batch_size):
            yield BatchRequest(shard[start : start + self.batch_size].tolist(), epoch)


def shard_evaluation_batches(
    sample_count: int, batch_size: int, rank: int = 0, world_size: int = 1
) -> list[BatchRequest]:
    """Return the batches for `rank`. Batch composition is independent of `world_size`.

    A rank with none gets one empty batch, so that it takes part in gathering the metrics.
    """
    batches = list(batched(range(sample_count), batch_size, strict=False))[rank::world_size]
    return [BatchRequest(list(indices)) for indices in batches or [()]]
