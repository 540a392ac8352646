"""miniImageNet, from the split lists of Ravi and Larochelle (2017)."""

import os
import re
from functools import cache
from pathlib import Path

from heatbox.data.class_splits import FewShotCatalog, LabeledSamples
from heatbox.data.datasets import imagenet
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.delimited import read_rows
from heatbox.io.images import is_image_name
from heatbox.records import Classes, Sample, Split

_SPLITS: tuple[Split, ...] = ("train", "val", "test")


def open_mini_imagenet(root: Path, list_directory: Path) -> FewShotCatalog:
    """`root` is ImageNet, or contains images/ with the file names that the lists use."""
    parsers = str, imagenet.parse_wordnet_id
    rows = {split: list(read_rows(list_directory / f"{split}.csv", *parsers)) for split in _SPLITS}
    ids = tuple(sorted({synset for split_rows in rows.values() for _, synset in split_rows}))
    labels = {synset: label for label, synset in enumerate(ids)}
    class_split = {split: {labels[synset] for _, synset in rows[split]} for split in _SPLITS}
    for synset in ids:
        if sum(labels[synset] in split_labels for split_labels in class_split.values()) > 1:
            raise HeatboxError(f"{list_directory}: the class {synset} is in more than one list")
    train_directory = None
    if not (root / "images").is_dir():
        train_directory = imagenet.find_train_directory(imagenet.SOURCE.locate(root))
        if train_directory is None:
            raise HeatboxError(f"{root} contains neither images/ nor ImageNet's training images")

    @cache
    def list_images(directory: Path) -> list[str]:
        with wrap_read_errors(directory):
            names = filter(is_image_name, os.listdir(directory))
            return sorted(names, key=lambda name: (len(name), name))  # in numeric order

    def resolve_image(name: str, synset: str) -> Path:
        if train_directory is None:
            return root / "images" / name
        directory = train_directory / synset
        # A listed name ends in the image's 1-based index among its synset's files.
        if not (match := re.fullmatch(r"n\d{8}(\d{8})\.\w+", name)):
            return directory / name
        if not 0 < int(match[1]) <= len(names := list_images(directory)):
            raise HeatboxError(f"{directory} has {len(names)} images, too few for {name}")
        return directory / names[int(match[1]) - 1]

    splits = {
        split: [
            Sample(name, str(resolve_image(name, synset)), (labels[synset],), ignore_exif=True)
            for name, synset in dict.fromkeys(rows[split])
        ]
        for split in _SPLITS
    }
    return FewShotCatalog(LabeledSamples(Classes(ids, ids), splits), class_split)
