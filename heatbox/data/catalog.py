"""The dataset catalog interface, and stratified validation splits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from heapq import nsmallest
from typing import Protocol

from heatbox.errors import HeatboxError
from heatbox.records import Classes, Sample, Split
from heatbox.utils.hashing import compute_fingerprint


class Catalog(Protocol):
    """A dataset's classes and lazily read splits. `train` has no bounding boxes or masks.

    To support detectors, `samples` also takes `located=True`, which includes them.
    """

    classes: Classes

    def samples(self, split: Split) -> Sequence[Sample]: ...


def carve(samples: Sequence[Sample], split: Split, val_fraction: float, seed: int) -> list[Sample]:
    """Return the `train` or `val` subset of `samples`, stratified by first label.

    The result depends on ids and `seed`, not on order. Every class keeps a training sample.
    """
    ids_by_class = defaultdict(list)
    for sample in samples:
        ids_by_class[sample.labels[:1]].append(sample.id)
    val_ids = select_validation_ids(ids_by_class, val_fraction, seed)
    return [sample for sample in samples if (sample.id in val_ids) == (split == "val")]


def select_validation_ids(
    ids_by_class: Mapping[tuple[int, ...], list[str]], val_fraction: float, seed: int
) -> set[str]:
    """Return the ids that `carve` assigns to `val`."""
    if not 0 <= val_fraction < 1:
        raise HeatboxError(f"val_fraction must be at least 0 and below 1, got {val_fraction}")
    val_ids: set[str] = set()
    remainder = 0.0  # carried over, so that small classes also sum to `val_fraction`
    for _, ids in sorted(ids_by_class.items()):
        remainder += val_fraction * len(ids)
        count = min(round(remainder), len(ids) - 1)
        remainder = min(remainder - count, 1)  # or many small classes would deplete the next one
        val_ids.update(nsmallest(count, ids, partial(compute_fingerprint, seed)))
    return val_ids
