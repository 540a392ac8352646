"""The base DataModule of few-shot datasets: episodes from splits with disjoint classes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import product
from typing import Any

from torch.utils.data import DataLoader

from datamodules.class_split import ClassSplitDataModule
from heatbox.data.class_splits import FewShotCatalog
from heatbox.data.loading.batch_dataset import BatchDataset
from heatbox.data.loading.episode_samplers import (
    EpisodeBatchSampler,
    EpisodeSampler,
    EpisodeSpec,
    group_by_class,
    validate_episode_spec,
)
from heatbox.data.loading.samplers import BatchRequest
from heatbox.errors import HeatboxError
from heatbox.records import Batch, Classes, Episode, Sample, Split
from heatbox.utils.distributed import get_run_seed
from heatbox.utils.hashing import compute_fingerprint

MAX_EPISODES = 100_000


class EpisodeDataModule(ClassSplitDataModule, ABC):
    """A training step is one episode. Evaluation serves each image once, and lists its episodes.

    Args:
        ways: Classes in a training episode.
        shots: Support images per class.
        queries: Query images per class.
        epoch_episodes: Training episodes per epoch, over all ranks.
        evaluate: The [ways, shots] settings to evaluate. By default, that of training.
        evaluation_queries: Query images per class in evaluation episodes.
        val_episodes: Validation episodes for each setting.
        test_episodes: Test episodes for each setting.
        episode_seed: Seeds the evaluation episodes, independently of the run's seed.
        batch_size: Images embedded at once in evaluation.
    """

    catalog: FewShotCatalog

    def __init__(
        self,
        ways: int = 5,
        shots: int = 1,
        queries: int = 5,
        epoch_episodes: int = 500,
        evaluate: list[tuple[int, int]] | None = None,
        evaluation_queries: int = 5,
        val_episodes: int = 200,
        test_episodes: int = 1000,
        episode_seed: int = 0,
        batch_size: int = 64,
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_size, epoch_images=0, **kwargs)
        self.train_spec = EpisodeSpec(ways, shots, queries)
        settings = evaluate or [(ways, shots)]
        self.evaluation_specs = [EpisodeSpec(*setting, evaluation_queries) for setting in settings]
        self.max_ways = max(spec.ways for spec in self.evaluation_specs)
        self._episode_counts = {"train": epoch_episodes, "val": val_episodes, "test": test_episodes}
        for name, count in zip(
            ("epoch", "val", "test"), self._episode_counts.values(), strict=True
        ):
            if not 0 < count <= MAX_EPISODES:
                raise HeatboxError(
                    f"{name}_episodes must be from 1 to {MAX_EPISODES:,}, got {count}"
                )
        self.episode_seed = episode_seed

    @abstractmethod
    def open_catalog(self) -> FewShotCatalog: ...

    def get_train_classes(self) -> Classes:
        return self.catalog.classes.select(self.catalog.class_split["train"])

    def setup(self, stage: str) -> None:
        if (
            stage != "test"
            and not self.samples
            and (test_classes := self.catalog.class_split["test"])
        ):
            # Checked by file names, so that `fit` opens no test image and still fails early.
            self._validate_split(
                "test",
                self.expand_samples("test", self.catalog.dataset.select_samples(test_classes)),
            )
        super().setup(stage)

    def read_split(self, split: Split) -> list[Sample]:
        samples = self.expand_samples(split, self.catalog.samples(split))
        if samples or split != "val":
            self._validate_split(split, samples)
        return samples

    def expand_samples(self, split: Split, samples: list[Sample]) -> list[Sample]:
        """Return the samples that episodes are drawn from, given those of the catalog."""
        return samples

    def sample_episodes(self, split: Split) -> dict[str, list[Episode]]:
        """Return the evaluation episodes of each setting, by its name."""
        members = list(group_by_class(self.samples[split]).values())
        seeds = [
            compute_fingerprint(self.episode_seed, split, n)
            for n in range(self._episode_counts[split])
        ]
        specs = self.evaluation_specs
        return {spec.name: list(map(EpisodeSampler(members, spec), seeds)) for spec in specs}

    def create_episode_sampler(self) -> EpisodeSampler:
        return EpisodeSampler(list(group_by_class(self.samples["train"]).values()), self.train_spec)

    def train_dataloader(self) -> DataLoader[Batch]:
        schedule = self._episode_counts["train"], get_run_seed(), self._get_epoch
        shard = self._get_rank_and_world_size()
        sampler = EpisodeBatchSampler(self.create_episode_sampler(), *schedule, *shard)
        return self._create_dataloader(self._create_split_dataset("train"), sampler)

    def iterate_uncached_batches(self) -> Iterator[Batch]:
        """Yield this rank's shard of every training view, if their features can be cached.

        Episodes overlap at random, so filling the cache from them would take many small batches.
        """
        if not (self.cache and self.input_spec.get_feature_spec(True)):
            return
        dataset = self._create_split_dataset("train")
        if isinstance(dataset, BatchDataset) and dataset.caches_features:
            for view, request in product(range(dataset.views or 1), self._shard_split("train")):
                yield dataset[BatchRequest(request.indices, view)]

    @property
    def _evaluation_batch_size(self) -> int:
        return self.batch_size

    def _validate_split(self, split: Split, samples: list[Sample]) -> None:
        indices_by_class = group_by_class(samples)
        for spec in [self.train_spec] if split == "train" else self.evaluation_specs:
            validate_episode_spec(indices_by_class, self.classes.names, spec, split)
