"""Omniglot (Lake, Salakhutdinov and Tenenbaum 2015), its two standard splits and one-shot runs."""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Literal

import numpy as np

from heatbox.data.class_splits import ClassSplit, FewShotCatalog, LabeledSamples, split_classes
from heatbox.errors import HeatboxError
from heatbox.io.delimited import read_cells, read_rows
from heatbox.io.discovery import is_hidden
from heatbox.io.downloads import Archive, DatasetSource, extract_archives
from heatbox.io.images import is_image_name
from heatbox.records import Classes, Episode, Sample, Split

SplitProtocol = Literal["vinyals", "lake"]

_URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
_DIRECTORIES: dict[Split, str] = {"train": "images_background", "test": "images_evaluation"}
_MD5 = ("68d2efa1b9178cc56df9314c21c6e718", "6b91aef0f799c5bb55b94e3f2daec811")
SOURCE = DatasetSource(
    "Omniglot",
    subdirectories=("omniglot-py", "python", "omniglot"),
    markers=tuple(_DIRECTORIES.values()),
    archives=tuple(
        Archive(f"{name}.zip", f"{_URL}/{name}.zip", md5)
        for name, md5 in zip(_DIRECTORIES.values(), _MD5, strict=True)
    ),
    instructions=(
        "Pass --data.download true, or get images_background.zip and images_evaluation.zip from "
        "https://github.com/brendenlake/omniglot and set --data.root to the directory that "
        "contains them, zipped or extracted."
    ),
)
# The split of Vinyals et al. (2016). All other characters are for training.
_VINYALS_PREFIXES: dict[Split, tuple[str, ...]] = {
    "val": ("Armenian/", "Bengali/", "Early_Aramaic/", "Hebrew/", "Mkhedruli_(Georgian)/"),
    "test": (
        "Kannada/", "Keble/", "Malayalam/", "Manipuri/", "Mongolian/", "Oriya/", "Sylheti/",
        "Old_Church_Slavonic_(Cyrillic)/", "Syriac_(Serto)/", "Tengwar/", "Tibetan/", "ULOG/",
        *(f"Gurmukhi/character{number}" for number in range(42, 46)),
    ),
}  # fmt: skip
_LAKE_VAL_FRACTION = 0.06


def open_omniglot(
    root: str | None, download: bool, protocol: SplitProtocol, ways: int
) -> FewShotCatalog:
    """Open the characters, named ALPHABET/characterNN. "lake" has at least `ways` for `val`."""
    directory = SOURCE.locate(root, download)
    dataset = _read_characters(directory)
    if protocol == "lake":
        test = None if dataset.get_labels("test") else 0  # no images_evaluation
        return FewShotCatalog(dataset, split_classes(dataset, _LAKE_VAL_FRACTION, test, 0, ways))
    if root and (list_directory := Path(root) / "splits" / "vinyals").is_dir():
        return FewShotCatalog(dataset, _read_class_split(list_directory, dataset.classes))
    ids = dataset.classes.ids
    class_split: ClassSplit = {
        split: {label for label, key in enumerate(ids) if key.startswith(prefixes)}
        for split, prefixes in _VINYALS_PREFIXES.items()
    }
    if not all(class_split.values()):
        raise HeatboxError(
            f"{root} lacks the alphabets that the Vinyals split holds out, such as Hebrew and "
            "Kannada. It requires both images_background and images_evaluation; --data.split lake "
            "accepts any alphabets."
        )
    class_split["train"] = set(range(len(ids))).difference(*class_split.values())
    return FewShotCatalog(dataset, class_split)


def _read_characters(directory: Path) -> LabeledSamples:
    images: dict[Split, dict[str, list[Path]]] = {}
    for split, name in _DIRECTORIES.items():
        path, archive = directory / name, directory / f"{name}.zip"
        if not path.is_dir() and archive.is_file():
            path = extract_archives([archive]) / name
        path = path / name if (path / name).is_dir() else path  # some tools extract it nested
        images[split] = {
            f"{character.parent.name}/{character.name}": sorted(
                file for file in character.iterdir() if is_image_name(file.name)
            )
            for alphabet in _list_directories(path)
            for character in _list_directories(alphabet)
        }
    if overlap := images["train"].keys() & images["test"].keys():
        raise HeatboxError(f"{directory} has {min(overlap)} in both background and evaluation sets")
    ids = tuple(sorted(images["train"] | images["test"]))
    labels = {key: label for label, key in enumerate(ids)}
    splits = {
        split: [
            Sample(f"{key}/{path.name}", str(path), (labels[key],))
            for key, paths in characters.items()
            for path in paths
        ]
        for split, characters in images.items()
    }
    return LabeledSamples(Classes(ids, ids), splits)


def _list_directories(directory: Path) -> Iterator[Path]:
    return (path for path in directory.glob("*/") if not is_hidden(path.name))


def _read_class_split(list_directory: Path, classes: Classes) -> ClassSplit:
    """Read lines of ALPHABET/characterNN, which may end in a rotation."""
    labels = {key: label for label, key in enumerate(classes.ids)}
    class_split: ClassSplit = {"train": set(), "val": set(), "test": set()}
    for split, members in class_split.items():
        path = list_directory / f"{split}.txt"
        for line_number, cells in read_cells(path, whitespace=True):
            if (key := "/".join(PureWindowsPath(cells[0]).parts[:2])) not in labels:
                raise HeatboxError(f"{path}, line {line_number}: unknown character {key!r}")
            if any(labels[key] in class_split[other] for other in class_split if other != split):
                raise HeatboxError(f"{path}, line {line_number}: {key} is in another split too")
            members.add(labels[key])
    return class_split


def _parse_file_name(cell: str) -> str:
    return PureWindowsPath(cell).name


def read_one_shot_runs(root: Path, start_index: int) -> tuple[list[Sample], list[Episode]]:
    """Return the samples of Lake's runs, if any, and episodes that index from `start_index`."""
    samples: list[Sample] = []
    episodes = []
    runs = (sorted(root.glob(f"{'*/' * depth}run[0-9][0-9]/")) for depth in range(4))
    for run in next(filter(None, runs), []):
        label_file = run / "class_labels.txt"
        rows = read_rows(label_file, _parse_file_name, _parse_file_name, whitespace=True)
        pairs = sorted(row for row in rows if is_image_name(row[0]))
        support = sorted(p.name for p in (run / "training").glob("*") if is_image_name(p.name))
        if not pairs or any(name not in support for _, name in pairs):
            raise HeatboxError(f"{label_file} must pair each test image with an image in training/")
        paths = [run / "training" / name for name in support]
        paths += [run / "test" / name for name, _ in pairs]
        indices = start_index + len(samples) + np.arange(len(paths))
        query_labels = np.array([support.index(name) for _, name in pairs])
        support_indices, query_indices = np.split(indices, [len(support)])
        episodes.append(Episode(support_indices[None], query_indices, query_labels))
        samples += [Sample(p.relative_to(run.parent).as_posix(), str(p), ()) for p in paths]
    return samples, episodes
