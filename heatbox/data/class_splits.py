"""Class-disjoint splits, for few-shot and zero-shot learning."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from heatbox.data.datasets.directory import DirectoryCatalog
from heatbox.data.splits import group_duplicates
from heatbox.errors import HeatboxError, format_suggestion
from heatbox.io.delimited import CLASS_HEADERS, read_cells
from heatbox.io.images import read_image_sizes
from heatbox.records import Classes, Sample, Split
from heatbox.utils.hashing import compute_fingerprint
from heatbox.utils.text import normalize_name

# A fraction of the classes, the path of a file that lists them, or their names.
ClassChoice = float | str | list[str | int]
ClassSplit = dict[Split, set[int]]

_DEFAULT_FRACTION = 0.2


@dataclass(frozen=True)
class LabeledSamples:
    """Single-label samples, by the dataset's own `splits`. Unassigned samples are in `train`."""

    classes: Classes
    splits: Mapping[Split, Sequence[Sample]]
    is_user_data: bool = False  # benchmarks are neither deduplicated nor verified

    def __post_init__(self) -> None:
        for sample in chain(*self.splits.values()):
            if len(sample.labels) != 1:
                raise HeatboxError(f"{sample.path} must have 1 label, got {len(sample.labels)}")

    @classmethod
    def from_directory(cls, catalog: DirectoryCatalog) -> LabeledSamples:
        splits: dict[Split, list[Sample]] = {"train": [], "val": [], "test": []}
        for sample, split in catalog.iterate_samples():
            splits[split or "train"].append(sample)
        return cls(catalog.classes, splits, is_user_data=True)

    def get_labels(self, split: Split) -> set[int]:
        return {sample.labels[0] for sample in self.splits.get(split, [])}

    def select_samples(self, labels: Collection[int]) -> list[Sample]:
        """Return the samples of the classes `labels`, without opening any file."""
        return sorted(s for s in chain(*self.splits.values()) if s.labels[0] in labels)

    def select_unique(self, labels: Collection[int], excluded: Iterable[int] = ()) -> list[Sample]:
        """Return the samples of `labels`, minus duplicates of each other or of `excluded` ones."""
        if not self.is_user_data:
            return self.select_samples(labels)
        groups = group_duplicates(self.select_samples({*labels, *excluded}))
        samples = [group[0] for group in groups if all(s.labels[0] in labels for s in group)]
        for sample in samples:
            read_image_sizes(sample.path)  # episodes may not sample a corrupt file for hours
        return samples


def split_classes(
    dataset: LabeledSamples,
    val: ClassChoice | None,
    test: ClassChoice | None,
    seed: int,
    min_class_count: int,
    default_split: ClassSplit | None = None,
) -> ClassSplit:
    """Partition the classes. A nonzero fraction selects at least `min_class_count` of them.

    If `val` or `test` is None, its classes are those in `default_split`, or else those that the
    dataset has in that split and not in `train`, or else a fraction of 0.2.
    """
    classes = dataset.classes
    choices: dict[Split, ClassChoice | None] = {"test": test, "val": val}
    result: ClassSplit = {
        split: _resolve_class_names(choice, classes, split)
        for split, choice in choices.items()
        if isinstance(choice, str | list)
    }
    if overlap := result.get("val", set()) & result.get("test", set()):
        raise HeatboxError(f"{classes.names[min(overlap)]!r} is in val_classes and test_classes")
    remaining = set(range(len(classes))).difference(*result.values())
    for split, choice in choices.items():
        novel = dataset.get_labels(split) - dataset.get_labels("train")
        default = remaining & (default_split[split] if default_split else novel)
        if choice is None and default:
            result[split], remaining = default, remaining - default
    for split, choice in choices.items():
        if split not in result:
            fraction = choice if isinstance(choice, float | int) else _DEFAULT_FRACTION
            if not 0 <= fraction < 1:
                raise HeatboxError(f"{split}_classes must be in [0, 1), got {fraction}")
            count = max(min_class_count, round(fraction * len(classes))) if fraction else 0
            order = sorted(remaining, key=lambda i: compute_fingerprint(seed, classes.ids[i]))
            result[split], remaining = set(order[:count]), set(order[count:])
    return result | {"train": remaining}


def _resolve_class_names(choice: str | list[str | int], classes: Classes, split: Split) -> set[int]:
    source, names, labels_by_name = f"{split}_classes", list(choice), classes.by_name()
    if isinstance(choice, str):
        source, names = choice, [name for _, cells in read_cells(Path(choice)) for name in cells]
        if names and normalize_name(str(names[0])) in set(CLASS_HEADERS) - set(labels_by_name):
            del names[0]
    prefixes = (key.partition(".")[0] for key in classes.ids)  # CUB's 005.Crested_Auklet is also 5
    labels_by_number = {int(p): label for label, p in enumerate(prefixes) if p.isdecimal()}
    labels = set()
    for name in names:
        label = labels_by_name.get(normalize_name(str(name)))
        # An unquoted number must match a full name, since YAML parses 010 as 8.
        if label is None and isinstance(name, str) and name.isdecimal():
            label = labels_by_number.get(int(name))
        if label is None:
            is_quoted = isinstance(name, str)
            hint = format_suggestion(str(name), classes.names) if is_quoted else " Quote numbers."
            raise HeatboxError(f"{source}: the dataset has no class {name!r}.{hint}")
        labels.add(label)
    return labels


def validate_novel_classes(
    classes: Classes, class_split: ClassSplit, split: Split, used_ids: Iterable[str], usage: str
) -> None:
    """Reject a class of `split` among `used_ids`. `usage` is "trained" or "validated"."""
    if overlap := {classes.ids[label] for label in class_split[split]}.intersection(used_ids):
        raise HeatboxError(
            f"the model was {usage} on the class {min(overlap)!r}, so it cannot be a {split} "
            "class: use the run's original class split"
        )


def get_previously_used_classes(class_split: ClassSplit, split: Split) -> set[int]:
    train, val = class_split["train"], class_split["val"]
    return {"train": set(), "val": train, "test": train | val}[split]


def describe_class_split(class_split: ClassSplit) -> str:
    train, val, test = class_split["train"], class_split["val"], class_split["test"]
    return f"Classes: {len(train)} train, {len(val)} val, {len(test)} test"


class FewShotCatalog:
    """A catalog whose splits have disjoint classes."""

    def __init__(self, dataset: LabeledSamples, class_split: ClassSplit) -> None:
        self.dataset, self.class_split, self.classes = dataset, class_split, dataset.classes

    def samples(self, split: Split) -> list[Sample]:
        excluded = get_previously_used_classes(self.class_split, split)
        return self.dataset.select_unique(self.class_split[split], excluded)
