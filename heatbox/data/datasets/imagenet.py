"""ImageNet CLS-LOC (Russakovsky et al. 2015). Its official validation images are `test` here."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from timm.data.imagenet_info import ImageNetInfo

from heatbox.data.catalog import select_validation_ids
from heatbox.data.formats.voc_xml import read_voc_xml
from heatbox.data.loading.sample_index import SampleIndex
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.delimited import LookupTable, parse_float, parse_int, read_rows, validate_box
from heatbox.io.downloads import Archive, DatasetSource, extract_archives
from heatbox.io.images import is_image_name
from heatbox.records import Box, Classes, Instance, Sample, Split

_IMAGE_PATTERNS = ("ILSVRC/Data/CLS-LOC/{}", "Data/CLS-LOC/{}", "{}", "ILSVRC2012_img_{}")
_XML_PATTERNS = (
    "ILSVRC/Annotations/CLS-LOC/{}",
    "Annotations/CLS-LOC/{}",
    "Annotations/{}",
    "ILSVRC2012_bbox_{}_v3/val",
)
_DEVKIT = "ILSVRC2012_devkit_t12"
_VAL_ARCHIVE = "ILSVRC2012_img_val.tar"

SOURCE = DatasetSource(
    "ImageNet",
    subdirectories=(),
    markers=(
        *(p.format(split) for p in _IMAGE_PATTERNS for split in ("val", "train")),
        _VAL_ARCHIVE,
    ),
    archives=(Archive("imagenet-object-localization-challenge.zip"),),
    instructions=(
        "ImageNet requires a login and cannot be downloaded automatically. Set --data.root to "
        "Kaggle's imagenet-object-localization-challenge (the zip, or LOC_val_solution.csv with "
        "ILSVRC/Data/CLS-LOC/{train,val}), or to a directory with train/SYNSET/, val/ and "
        f"{_DEVKIT}/ from https://image-net.org. Evaluation requires only the validation images."
    ),
)

Objects = list[tuple[str, Box]]


def parse_wordnet_id(text: str) -> str:
    if not re.fullmatch(r"n\d{8}", text.lower()):
        raise ValueError(f"{text!r} is not a WordNet id")
    return text.lower()


def _parse_objects(text: str) -> Objects:
    """Parse the CSV's `id x0 y0 x1 y1 id x0 ...`."""
    words = text.split()
    if not words or len(words) % 5:
        raise ValueError(f"expected a WordNet id and 4 numbers per object, got {len(words)} values")
    groups = (words[start : start + 5] for start in range(0, len(words), 5))
    return [
        (parse_wordnet_id(key), (parse_float(a), parse_float(b), parse_float(c), parse_float(d)))
        for key, a, b, c, d in groups
    ]


class _ImageListing(NamedTuple):
    """One directory's images. Creating a `Sample` for each would take seconds."""

    directory: str
    labels: tuple[int, ...]
    ids: list[str]
    names: list[str]

    def partition(self, val_ids: set[str]) -> tuple[_ImageListing, _ImageListing]:
        train, val = self._replace(ids=[], names=[]), self._replace(ids=[], names=[])
        for key, name in zip(self.ids, self.names, strict=True):
            _, _, ids, names = val if key in val_ids else train
            ids.append(key)
            names.append(name)
        return train, val


def _build_sample_index(listings: list[_ImageListing]) -> SampleIndex:
    return SampleIndex(
        [key for listing in listings for key in listing.ids],
        [directory + name for directory, _, _, names in listings for name in names],
        [index for index, listing in enumerate(listings) for _ in listing.ids],
        [Sample("", "", listing.labels, ignore_exif=True) for listing in listings],
    )


class ImageNetCatalog:
    """Bounding box coordinates are not converted, as in the standard evaluation protocol."""

    def __init__(self, directory: Path, val_fraction: float = 0.01, split_seed: int = 0) -> None:
        self.directory, self.val_fraction, self.split_seed = directory, val_fraction, split_seed
        self.classes = self._read_classes()
        self._labels = {key: label for label, key in enumerate(self.classes.ids)}

    def samples(self, split: Split, located: bool = False) -> Sequence[Sample]:
        if split == "test":
            return self._read_test_samples()
        samples = self._train_val_splits[split]
        return samples if split == "train" and not located else self._annotate(samples, "train")

    def _find_path(self, patterns: Iterable[str], split: str = "") -> Path | None:
        return _find_path(self.directory, patterns, split)

    def _read_classes(self) -> Classes:
        if mapping_file := self._find_path(["LOC_synset_mapping.txt"]):
            names = LookupTable[str](mapping_file, parse_wordnet_id, str, whitespace=True).rows
        else:
            info, train = ImageNetInfo(), find_train_directory(self.directory)
            descriptions = dict(zip(info.label_names(), info.label_descriptions(), strict=True))
            synsets = [path.name for path in _list_synset_directories(train)] if train else []
            names = {key: descriptions.get(key, key) for key in synsets} or descriptions
        return Classes(tuple(names), tuple(name.split(",")[0] for name in names.values()))

    def _get_label(self, key: str, source: object) -> int:
        if key not in self._labels:
            raise HeatboxError(f"{source}: {key} is not one of the {len(self._labels)} classes")
        return self._labels[key]

    def _list_images(self, directory: Path) -> list[_ImageListing]:
        """List the images per synset subdirectory, and those directly inside with no label."""
        listings = []
        for path in (directory, *_list_synset_directories(directory)):
            labels = () if path is directory else (self._get_label(path.name, path),)
            if names := sorted(filter(is_image_name, os.listdir(path))):
                ids = [name.rpartition(".")[0] for name in names]
                listings.append(_ImageListing(f"{path}{os.sep}", labels, ids, names))
        return listings

    @cached_property
    def _train_val_splits(self) -> dict[Split, SampleIndex]:
        directory = find_train_directory(self.directory)
        listings = self._list_images(directory) if directory else []
        for listing in listings:
            if not listing.labels:
                path = listing.directory + listing.names[0]
                raise HeatboxError(f"the training image {path} is not in a synset directory")
        ids_by_class = {listing.labels: listing.ids for listing in listings}
        val_ids = select_validation_ids(ids_by_class, self.val_fraction, self.split_seed)
        pairs = [listing.partition(val_ids) for listing in listings]
        train, val = [train for train, _ in pairs], [val for _, val in pairs]
        return {"train": _build_sample_index(train), "val": _build_sample_index(val)}

    def _read_test_samples(self) -> list[Sample]:
        directory = self._find_path(_IMAGE_PATTERNS, "val")
        if directory is None and (archive := self._find_path([_VAL_ARCHIVE])):
            directory = extract_archives([archive])
        if directory is None:
            raise HeatboxError(f"{self.directory} has no validation images. {SOURCE.instructions}")
        samples = sorted(_build_sample_index(self._list_images(directory)), key=lambda s: s.id)
        present = {sample.id for sample in samples}
        if id_file := self._find_path(["ILSVRC/ImageSets/CLS-LOC/val.txt"]):
            expected = [key for key, _ in read_rows(id_file, str, parse_int, whitespace=True)]
        elif id_file := self._find_path(["LOC_val_solution.csv"]):
            expected = [key for key, _ in read_rows(id_file, str, _parse_objects)]
        if id_file and (missing := [key for key in expected if key not in present]):
            raise HeatboxError(
                f"{directory} lacks {len(missing)} of the images in {id_file}, such as {missing[0]}"
            )
        samples = self._annotate(samples, "val")
        if any(sample.instances for sample in samples):
            for sample in samples:
                if not sample.instances:
                    raise HeatboxError(f"{sample.path} has no bounding box, unlike other images")
        return [s if s.labels else s._replace(labels=(self._get_devkit_label(s),)) for s in samples]

    def _annotate(self, samples: Sequence[Sample], split: str) -> list[Sample]:
        """Add bounding boxes and missing labels, from the CSV file or else the XML files."""
        table = self._find_path(["LOC_{}_solution.csv"], split)
        xml_directory = self._find_path(_XML_PATTERNS, split)
        rows: dict[str, Objects] = {}
        if table and samples:
            ids = {sample.id for sample in samples} if split == "train" else None
            rows = LookupTable(table, str, _parse_objects, keys=ids).rows
        annotated = []
        for sample in samples:
            source, objects = table, rows.get(sample.id, [])
            if not table and xml_directory:
                synset = Path(sample.path).parent.name if split == "train" else ""
                source = xml_directory / synset / f"{sample.id}.xml"
                if source.exists():
                    xml = read_voc_xml(source)
                    objects = [(obj.name, obj.box) for obj in xml.objects if obj.box]
                    # Training boxes only select a threshold, so a wrong size must not fail a run.
                    sample = sample._replace(size=xml.size if split == "val" else None)
            if split == "train":
                objects = [(key, box) for key, box in objects if key in self._labels]
            instances = tuple(
                Instance(self._get_label(key, source), validate_box(source, *box))
                for key, box in objects
            )
            labels = sample.labels or tuple(instance.label for instance in instances[:1])
            if split == "val" and any(instance.label != labels[0] for instance in instances):
                raise HeatboxError(f"{source} assigns more than one class to {sample.path}")
            annotated.append(sample._replace(labels=labels, instances=instances))
        return annotated

    def _get_devkit_label(self, sample: Sample) -> int:
        match = re.fullmatch(r"ILSVRC2012_val_(\d{8})", sample.id)
        if not (match and 0 < int(match[1]) <= len(self._devkit_synsets)):
            raise HeatboxError(
                f"{sample.path} has no label: it is not in a synset directory, and there is no "
                f"LOC_val_solution.csv, XML or {_DEVKIT} that names it in {self.directory}"
            )
        return self._get_label(self._devkit_synsets[int(match[1]) - 1], sample.path)

    @cached_property
    def _devkit_synsets(self) -> list[str]:
        """The WordNet id of each validation image. The devkit numbers classes in its own order."""
        from scipy.io import loadmat  # slow to import, and rarely needed
        from scipy.io.matlab import MatReadError

        devkit = self._find_path([_DEVKIT, f"{_DEVKIT}.tar.gz"])
        if devkit is None:
            return []
        devkit = devkit if devkit.is_dir() else extract_archives([devkit]) / _DEVKIT
        with wrap_read_errors(devkit / "data/meta.mat", KeyError, IndexError, MatReadError):
            synsets = loadmat(str(devkit / "data/meta.mat"), squeeze_me=True)["synsets"]
            keys = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        ground_truth = devkit / "data/ILSVRC2012_validation_ground_truth.txt"
        with wrap_read_errors(ground_truth, KeyError):
            return [keys[row[0]] for row in read_rows(ground_truth, parse_int)]


def find_train_directory(directory: Path) -> Path | None:
    return _find_path(directory, _IMAGE_PATTERNS, "train")


def _find_path(directory: Path, patterns: Iterable[str], split: str) -> Path | None:
    paths = (directory / pattern.format(split) for pattern in patterns)
    return next((path for path in paths if path.exists()), None)


def _list_synset_directories(directory: Path) -> list[Path]:
    with os.scandir(directory) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and not e.name.startswith("."))
