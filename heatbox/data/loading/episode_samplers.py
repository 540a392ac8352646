"""Samplers of few-shot episodes: N classes, with support and query images of each."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from heatbox.data.loading.samplers import BatchRequest
from heatbox.errors import HeatboxError
from heatbox.records import Episode, Sample
from heatbox.utils.hashing import compute_fingerprint


@dataclass(frozen=True)
class EpisodeSpec:
    """The number of classes, and of support and query images per class."""

    ways: int
    shots: int
    queries: int

    def __post_init__(self) -> None:
        if self.ways < 2 or min(self.shots, self.queries) < 1:
            raise HeatboxError(
                "an episode must have at least 2 ways, 1 shot and 1 query per class, "
                f"got {self.ways}, {self.shots} and {self.queries}"
            )

    @property
    def name(self) -> str:
        return f"{self.ways}way_{self.shots}shot"

    def split_episode(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return prototypes `(ways, ...)` and queries `(queries * ways, ...)` of an episode."""
        grid = embeddings.unflatten(0, (-1, self.ways))
        return grid[: self.shots].mean(0), grid[self.shots :].flatten(0, 1)


def group_by_class(samples: Sequence[Sample]) -> dict[int, list[int]]:
    """Return the sample indices of each class. Unlabeled samples are omitted."""
    indices_by_class = defaultdict(list)
    for index, sample in enumerate(samples):
        if sample.labels:
            indices_by_class[sample.labels[0]].append(index)
    return dict(sorted(indices_by_class.items()))


def validate_episode_spec(
    indices_by_class: dict[int, list[int]], names: Sequence[str], spec: EpisodeSpec, split: str
) -> None:
    """Raise `HeatboxError` if `split` has too few classes or images for episodes of `spec`."""
    counts = {names[label]: len(indices) for label, indices in indices_by_class.items()}
    if len(indices_by_class) < spec.ways:
        listing = ", ".join(map(repr, list(counts)[:5])) + ", ..." * (len(counts) > 5)
        raise HeatboxError(
            f"a {spec.ways}-way episode needs {spec.ways} classes, and the {split} split has "
            f"{len(indices_by_class)}" + (f": {listing}" if counts else "")
        )
    min_count = spec.shots + spec.queries
    if small_classes := [name for name, count in counts.items() if count < min_count]:
        name, *others = small_classes
        raise HeatboxError(
            f"{spec.shots} shot(s) and {spec.queries} queries need {min_count} images per class: "
            f"the {split} class {name!r} has {counts[name]}"
            + (f", and {len(others)} other classes have too few as well" if others else "")
        )


@dataclass(frozen=True)
class EpisodeSampler:
    """Maps a seed to an episode.

    Args:
        class_members: The sample indices of each class.
        families: Groups of similar classes, as indices into `class_members`.
        classes_per_family: Classes are drawn this many at a time from one family.
    """

    class_members: Sequence[Sequence[int]]
    spec: EpisodeSpec
    families: Sequence[Sequence[int]] = ()
    classes_per_family: int = 1

    def __call__(self, seed: int) -> Episode:
        rng, ways, shots = np.random.default_rng(seed), self.spec.ways, self.spec.shots
        family_count = -(-ways // self.classes_per_family)
        similar_classes = [
            int(index)
            for family in rng.permutation(len(self.families))[:family_count]
            for index in rng.permutation(self.families[family])[: self.classes_per_family]
        ]
        other_classes = rng.choice(len(self.class_members), ways, replace=False).tolist()
        classes = list(dict.fromkeys(similar_classes + other_classes))[:ways]
        count = shots + self.spec.queries
        grid = np.array([rng.choice(self.class_members[c], count, False) for c in classes]).T
        query_labels = np.tile(np.arange(ways), self.spec.queries)
        return Episode(grid[:shots], grid[shots:].ravel(), query_labels)


@dataclass
class EpisodeBatchSampler:
    """Training episodes, which depend only on seed, epoch and rank."""

    sample_episode: EpisodeSampler
    episode_count: int  # per epoch, over all ranks
    seed: int
    get_epoch: Callable[[], int]
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return -(-self.episode_count // self.world_size)

    def __iter__(self) -> Iterator[BatchRequest]:
        first_step = self.get_epoch() * len(self)
        for step in range(first_step, first_step + len(self)):
            episode_index = step * self.world_size + self.rank
            episode = self.sample_episode(compute_fingerprint(self.seed, episode_index))
            yield BatchRequest(episode.indices, episode_index)  # a new augmentation per episode
