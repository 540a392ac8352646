"""Generalized zero-shot splits: training has seen classes; evaluation also has unseen ones."""

from functools import cached_property

from heatbox.data.catalog import carve
from heatbox.data.class_splits import ClassSplit, LabeledSamples, get_previously_used_classes
from heatbox.errors import HeatboxError
from heatbox.records import Sample, Split

_SEEN_FRACTIONS: dict[Split, float] = {"test": 0.2, "val": 0.1}  # if the dataset lacks the split


class ZeroShotCatalog:
    """`class_split["train"]` are the seen classes. An unseen class's images are in one split."""

    def __init__(self, dataset: LabeledSamples, class_split: ClassSplit, seed: int) -> None:
        self.dataset, self.classes = dataset, dataset.classes
        self.class_split, self.seed = class_split, seed
        for split, labels in class_split.items():
            if len(labels) < 2 and (labels or split == "train"):
                names = [self.classes.names[label] for label in labels]
                raise HeatboxError(f"zero-shot requires at least 2 {split} classes, got {names}")
        if missing := class_split["train"] - dataset.get_labels("train"):
            name = self.classes.names[min(missing)]
            raise HeatboxError(f"the seen class {name!r} has no training image")

    def samples(self, split: Split) -> list[Sample]:
        if split == "train":
            return sorted(self._seen_samples[split])
        excluded = get_previously_used_classes(self.class_split, split)
        unseen_samples = self.dataset.select_unique(self.class_split[split], excluded)
        return sorted(self._seen_samples[split] + unseen_samples)

    @cached_property
    def _seen_samples(self) -> dict[Split, list[Sample]]:
        given_splits = {
            s.id: split for split, samples in self.dataset.splits.items() for s in samples
        }
        splits: dict[Split, list[Sample]] = {"train": [], "val": [], "test": []}
        for sample in self.dataset.select_unique(self.class_split["train"]):
            splits[given_splits[sample.id]].append(sample)
        for split, fraction in _SEEN_FRACTIONS.items():
            if not splits[split]:
                splits[split] = carve(splits["train"], "val", fraction, self.seed)
                splits["train"] = carve(splits["train"], "train", fraction, self.seed)
        return splits
