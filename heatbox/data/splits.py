"""Generation of a custom dataset's missing splits, with no duplicate image across splits."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from heatbox.data.catalog import carve
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.readers import read_bytes
from heatbox.records import Sample, Split
from heatbox.utils.hashing import compute_fingerprint

_PRECEDENCE: tuple[Split, ...] = ("test", "val", "train")


def validate_fractions(fractions: Mapping[Split, float]) -> None:
    if min(fractions.values()) < 0 or not sum(fractions.values()) < 1:
        raise HeatboxError(
            "val_fraction and test_fraction must be at least 0 and sum to below 1, "
            f"got {fractions['val']} and {fractions['test']}"
        )


def group_duplicates(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Group samples by file content. Only files whose size is not unique are read."""
    file_sizes = {}
    for sample in samples:
        with wrap_read_errors(sample.path):
            file_sizes[sample.id] = os.path.getsize(sample.path)
    size_counts, groups = Counter(file_sizes.values()), defaultdict(list)
    for sample in samples:
        size = file_sizes[sample.id]
        digest = compute_fingerprint(read_bytes(sample.path)) if size_counts[size] > 1 else None
        groups[size, digest].append(sample)
    return list(groups.values())


def generate_splits(
    groups: Sequence[Sequence[Sample]],
    given_splits: Mapping[str, Split | None],
    fractions: Mapping[Split, float],
    seed: int,
    stratified: bool = True,
) -> tuple[dict[Split, list[Sample]], list[Sample]]:
    """Return each split's samples, and the duplicates dropped to keep the splits disjoint.

    Args:
        groups: The result of `group_duplicates`. No group spans two splits.
        given_splits: The split that the dataset specifies for each sample id, if any.
        fractions: The sizes of `val` and `test`, for whichever the dataset lacks.
    """
    splits: dict[Split, list[Sample]] = {"train": [], "val": [], "test": []}
    dropped, train_groups = [], {}
    for group in map(sorted, groups):
        split = min((given_splits[sample.id] or "train" for sample in group), key=_PRECEDENCE.index)
        dropped += [sample for sample in group if (given_splits[sample.id] or split) != split]
        members = [sample for sample in group if (given_splits[sample.id] or split) == split]
        if split == "train":
            train_groups[members[0].id] = members
        else:
            splits[split] += members
    labels = {
        key: {label for sample in group if stratified for label in sample.labels}
        for key, group in train_groups.items()
    }
    counts = Counter(label for group_labels in labels.values() for label in group_labels)
    # Stratify each group by its rarest class, so that rare classes reach every split.
    representatives = [
        group[0]._replace(labels=tuple(sorted(labels[key], key=lambda k: (counts[k], k))))
        for key, group in train_groups.items()
    ]
    remaining_fraction = 1.0
    for split in _PRECEDENCE[:2]:
        if not splits[split] and split not in given_splits.values():
            fraction = fractions[split] / remaining_fraction
            held_out = {sample.id for sample in carve(representatives, "val", fraction, seed)}
            train_labels = {k for s in representatives if s.id not in held_out for k in s.labels}
            for key in sorted(held_out):
                if labels[key] - train_labels:  # every class keeps a training image
                    train_labels |= labels[key]
                    held_out.remove(key)
            representatives = [sample for sample in representatives if sample.id not in held_out]
            splits[split] = [sample for key in held_out for sample in train_groups[key]]
            remaining_fraction -= fractions[split]
    splits["train"] = [sample for first in representatives for sample in train_groups[first.id]]
    return {split: sorted(samples) for split, samples in splits.items()}, dropped
