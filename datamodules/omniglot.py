from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules.glyph_base import GlyphDataModule
from heatbox.data.class_splits import FewShotCatalog
from heatbox.data.datasets.omniglot import SplitProtocol, open_omniglot, read_one_shot_runs
from heatbox.data.loading.episode_samplers import EpisodeSampler
from heatbox.data.loading.glyph_dataset import get_dihedral_index
from heatbox.records import Episode, Sample, Split
from heatbox.utils.validation import validate_minimum


class Omniglot(GlyphDataModule):
    """Omniglot. `test` also scores Lake's one-shot runs, if their directories are below `root`.

    Args:
        root: The directory with images_background and images_evaluation, as zips or directories.
        download: Download the zips into the cache if `root` does not have them.
        split: "vinyals": 1,028, 172 and 423 characters. "lake": test on the evaluation alphabets,
            and validate on a few background characters.
        kin: Training classes are drawn this many at a time from one alphabet and orientation,
            which makes episodes harder.
    """

    def __init__(
        self,
        root: str | None = None,
        download: bool = False,
        split: SplitProtocol = "vinyals",
        kin: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        validate_minimum(1, kin=kin)
        self.root, self.download, self.split, self.kin = root, download, split, kin
        self._runs: list[Episode] = []

    def open_catalog(self) -> FewShotCatalog:
        return open_omniglot(self.root, self.download, self.split, self.max_ways)

    def format_summary(self) -> str:
        return (
            f"{super().format_summary()}, by the {self.split.capitalize()} split, before rotations"
        )

    def create_episode_sampler(self) -> EpisodeSampler:
        sampler, families = super().create_episode_sampler(), defaultdict(list)
        for index, indices in enumerate(sampler.class_members if self.kin > 1 else []):
            sample = self.samples["train"][indices[0]]
            families[sample.id.partition("/")[0], get_dihedral_index(sample)].append(index)
        return replace(sampler, families=list(families.values()), classes_per_family=self.kin)

    def read_split(self, split: Split) -> list[Sample]:
        samples = super().read_split(split)
        if split == "test" and self.root:
            run_samples, self._runs = read_one_shot_runs(Path(self.root), len(samples))
            samples += run_samples
        return samples

    def sample_episodes(self, split: Split) -> dict[str, list[Episode]]:
        # The Vinyals split trains on some of the alphabets that the runs are taken from.
        name = "lake_runs" if self.split == "lake" else "lake_runs_partly_seen"
        runs = {name: self._runs} if split == "test" and self._runs else {}
        return super().sample_episodes(split) | runs
