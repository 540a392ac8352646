"""The catalog of a custom dataset directory, in any supported annotation format."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

from heatbox.data.formats.annotation import ImageAnnotation, ObjectAnnotation
from heatbox.data.formats.autodetect import Annotations, Format, read_annotations
from heatbox.data.formats.directory_layout import (
    DirectoryLabel,
    infer_directory_labels,
    validate_class_directories,
)
from heatbox.data.formats.path_resolver import ImagePathResolver
from heatbox.data.splits import generate_splits, group_duplicates, validate_fractions
from heatbox.errors import HeatboxError
from heatbox.io.discovery import is_input_image, walk_files
from heatbox.io.images import read_image_sizes
from heatbox.io.integrity import UnreadableImagesError
from heatbox.maps import scale_boxes
from heatbox.records import Classes, Instance, Sample, Split
from heatbox.utils.text import normalize_name

__all__ = ["DirectoryCatalog", "Format"]

_FORMAT_NAMES = {
    "classes": "class directories", "csv": "a table", "voc": "VOC XML", "coco": "COCO JSON",
    "yolo": "YOLO text", "captions": "captions",
}  # fmt: skip
_PLUGIN_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm")
_ANNOTATION_SUFFIXES = (".csv", ".tsv", ".json", ".txt", ".xml", ".xlsx")
_MAX_LISTED_NAMES = 12
_NO_LABEL = DirectoryLabel(None, None)


class DirectoryCatalog:
    """A custom dataset. `datamodules.Folder` documents the other arguments.

    Args:
        excluded_file: A file to exclude from annotation detection.
        read: Detects and parses the annotations, with the signature of `read_annotations`.
    """

    def __init__(
        self,
        root: Path,
        labels: Path | None = None,
        format: Format = "auto",
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        split_seed: int = 0,
        keep_empty: bool = False,
        negatives: str | None = None,
        excluded_file: Path | None = None,
        read: Callable[..., Annotations] = read_annotations,
    ) -> None:
        if missing := [path for path in (root, labels) if path and not path.exists()]:
            raise HeatboxError(f"{missing[0]} does not exist")
        if root.is_file():
            root, labels = root.parent, labels or root
        self.root, self._seed, self._keep_empty = root, split_seed, keep_empty
        self._fractions: dict[Split, float] = {"val": val_fraction, "test": test_fraction}
        validate_fractions(self._fractions)
        root_files = [path for path in walk_files(root) if path != excluded_file]
        if not (images := list(filter(is_input_image, root_files))) and not labels:
            raise HeatboxError(f"there is no image in {root}")
        files, base = root_files, root
        if labels and labels.is_dir():
            files, base = list(walk_files(labels)), labels
        elif labels and labels.suffix.lower() not in (".yaml", ".yml"):
            files = [labels]
        self._parsed = read(files, base, ImagePathResolver(root, images), format, root_files)
        self.format = self._parsed.format
        if labels and self.format == "classes":
            raise HeatboxError(f"{labels} has no CSV, VOC, COCO or YOLO labels for these images")
        self._unsupported_images = [
            p for p in root_files if p.suffix.lower() in _PLUGIN_SUFFIXES and not is_input_image(p)
        ]
        unused = set(files if self.format == "classes" else ())
        unused -= {entry.source for entry in self._parsed.split_entries}
        self._unused_files = sorted(p for p in unused if p.suffix.lower() in _ANNOTATION_SUFFIXES)
        self._directory_labels = infer_directory_labels(root, images)
        if (format, self.format) == ("auto", "classes"):
            validate_class_directories(root, self._directory_labels.values())
        self._annotations: dict[Path, list[ImageAnnotation]] = defaultdict(list)
        for annotation in self._parsed.image_annotations:
            self._annotations[annotation.image].append(annotation)
        is_autodetected = format == "auto" and not labels
        self.objects = self._collect_objects(sorted({*images, *self._annotations}), is_autodetected)
        if negatives is not None:
            self._remove_negative_class(negatives)
        for annotation in self._parsed.split_entries:
            self._annotations[annotation.image].append(annotation)
        self._unlabeled_images = [image for image in images if image not in self.objects]
        self.classes = self._build_classes(negatives)
        self._labels = {key: label for label, key in enumerate(self.classes.ids)}

    @classmethod
    def from_options(cls, root: str | None, labels: str | None, *args: Any, **kwargs: Any) -> Self:
        """Create a catalog from a DataModule's options, whose paths may be relative."""
        if root is None:
            raise HeatboxError("--data.root is required: the directory that contains the images")
        labels_path = Path(labels).absolute() if labels else None
        return cls(Path(root).absolute(), labels_path, *args, **kwargs)

    def iterate_samples(self) -> Iterator[tuple[Sample, Split | None]]:
        """Yield each labeled sample and its given split, without opening any image."""
        for image, objects in self.objects.items():
            key = image.relative_to(self.root if image.is_relative_to(self.root) else image.anchor)
            present = {self._labels[normalize_name(obj.name)] for obj in objects}
            easy = {self._labels[normalize_name(obj.name)] for obj in objects if not obj.difficult}
            labels = easy if self.classes.multilabel else present
            ignored_labels = tuple(sorted(present - labels))
            sample = Sample(key.as_posix(), str(image), tuple(sorted(labels)), ignored_labels)
            yield sample, self._get_given_split(image)

    def samples(self, split: Split, located: bool = False) -> list[Sample]:
        samples = self._splits[0][split]
        return samples if split == "train" and not located else list(map(self._add_boxes, samples))

    @cached_property
    def given_splits(self) -> set[Split | None]:
        return set(map(self._get_given_split, self.objects))

    def format_summary(self) -> str:
        """Describe the format, classes, split sizes and skipped files."""
        splits, duplicates = self._splits
        counts = Counter(label for sample in chain(*splits.values()) for label in sample.labels)
        names = [f"{name} ({counts[label]})" for label, name in enumerate(self.classes.names)]
        if (omitted_count := len(names) - _MAX_LISTED_NAMES) > 0:
            names[_MAX_LISTED_NAMES:] = [f"and {omitted_count} more"]
        generated = {"val", "test"} - self.given_splits
        sizes = [f"{len(splits[s])} {s}{' (generated)' * (s in generated)}" for s in splits]
        with_boxes = sum(any(obj.box for obj in objects) for objects in self.objects.values())
        task = ", multi-label" if self.classes.multilabel else ""
        tables = self._parsed.files if self.format in ("csv", "coco", "captions") else []
        source = " ".join([_FORMAT_NAMES[self.format], *(f"({path.name})" for path in tables[:3])])
        lines = [
            f"{self.root}: {len(self.objects)} images labeled by {source}, {with_boxes} with boxes",
            f"{len(self.classes)} class(es){task}: {', '.join(names)}",
            f"Splits: {', '.join(sizes)}",
        ]
        skipped: dict[str, Sequence[object]] = {
            "image(s) with no label": self._unlabeled_images,
            "image(s) that Pillow cannot open": self._unsupported_images,
            "file(s) not read as labels": self._unused_files,
            "annotation file(s) with no image": self._parsed.orphaned_files,
            "duplicate(s) of images in another split": [sample.path for sample in duplicates],
        }
        lines += [f"Skipped: {len(v)} {kind}, such as {v[0]}" for kind, v in skipped.items() if v]
        lines += [
            f"Indistinguishable classes, which always co-occur: {', '.join(g[:_MAX_LISTED_NAMES])}"
            for g in self._group_cooccurring_classes()
        ]
        return "\n  ".join(lines)

    def _group_cooccurring_classes(self) -> list[list[str]]:
        ids_by_label, groups = defaultdict(list), defaultdict(list)
        for sample in self.samples("train"):
            for label in sample.labels:
                ids_by_label[label].append(sample.id)
        for label, ids in sorted(ids_by_label.items()):
            groups[tuple(ids)].append(self.classes.names[label])
        return [names for names in groups.values() if len(names) > 1]

    def _collect_objects(
        self, images: Sequence[Path], is_autodetected: bool
    ) -> dict[Path, list[ObjectAnnotation]]:
        """Label unannotated images by directory, if most annotations agree with directory names."""
        objects = {i: [o for a in self._annotations.get(i, []) for o in a.objects] for i in images}
        names = {i: self._directory_labels.get(i.parent, _NO_LABEL).class_name for i in images}
        agreements = [
            normalize_name(name) in _get_class_ids(objects[image])
            for image, name in names.items()
            if name and objects[image]
        ]
        # With `keep_empty`, the annotations are exhaustive.
        use_directories = self.format == "classes" or (
            not self._keep_empty and 2 * sum(agreements) > len(agreements)
        )
        is_multiclass = len(set(names.values()) - {None}) > 1
        is_inferred = is_autodetected and self._parsed.is_label_column_inferred
        if is_inferred and is_multiclass and not use_directories:
            raise HeatboxError(
                f"either the directories or {self._parsed.files[0]} may define the classes: set "
                "--data.format to classes or csv"
            )
        for image, name in names.items():
            # With a single class, an annotation with no objects denotes a negative image.
            is_unlabeled = not objects[image] and (is_multiclass or image not in self._annotations)
            if name and use_directories and is_unlabeled:
                objects[image] = [ObjectAnnotation(name)]
        annotated = self._annotations if self._keep_empty else ()
        return {i: objects[i] for i in images if objects[i] or i in annotated}

    def _remove_negative_class(self, name: str) -> None:
        class_ids = _get_class_ids(chain(*self.objects.values()))
        if (negative_id := normalize_name(name)) not in class_ids or len(class_ids) < 2:
            raise HeatboxError(
                f"{self.root} needs a class {name!r} (--data.negatives) and at least one other, "
                f"got {', '.join(sorted(class_ids)[:_MAX_LISTED_NAMES])}"
            )
        for objects in self.objects.values():
            objects[:] = [obj for obj in objects if normalize_name(obj.name) != negative_id]

    def _build_classes(self, negative_name: str | None) -> Classes:
        """Name each class by its most frequent spelling."""
        spellings = Counter(obj.name.strip() for obj in chain(*self.objects.values()))
        if not spellings:
            raise HeatboxError(f"{self.root} has no image labeled by {_FORMAT_NAMES[self.format]}")
        by_id = {normalize_name(n): n for n in sorted(spellings, key=lambda n: (spellings[n], n))}
        ids = tuple(sorted(by_id, key=_get_natural_sort_key))
        names = tuple(by_id[key] for key in ids)
        label_counts = {len(_get_class_ids(objects)) for objects in self.objects.values()}
        multilabel = self._keep_empty or label_counts != {1}
        return Classes(ids, names, multilabel, negative_name=negative_name)

    def _get_given_split(self, image: Path) -> Split | None:
        sources = {a.split: a.source for a in self._annotations.get(image, []) if a.split}
        if len(sources) > 1:
            splits = " and in ".join(f"{split} ({source})" for split, source in sources.items())
            raise HeatboxError(f"{image} is in {splits}")
        return next(iter(sources), self._directory_labels.get(image.parent, _NO_LABEL).split)

    @cached_property
    def _splits(self) -> tuple[dict[Split, list[Sample]], list[Sample]]:
        self._verify_headers()
        entries = list(self.iterate_samples())
        groups = group_duplicates([sample for sample, _ in entries])
        given = {sample.id: split for sample, split in entries}
        # Splits that are independent of the phrases let a new phrase reuse the cached features.
        stratified = self.format != "captions"
        splits, duplicates = generate_splits(groups, given, self._fractions, self._seed, stratified)
        train_labels = {label for s in splits["train"] for label in s.labels + s.ignored_labels}
        missing = set(self._labels.values()) - train_labels
        if train_labels and missing and not self._keep_empty:
            name = self.classes.names[min(missing)]
            raise HeatboxError(f"{self.root}: the class {name!r} has no training image")
        return splits, duplicates

    def _verify_headers(self) -> None:
        """Check the header of every image, and that its size matches its annotation."""
        causes = []
        for image in self.objects:
            try:
                self._read_annotated_size(image)
            except HeatboxError as error:
                causes.append(str(error))
        if causes:
            raise UnreadableImagesError(sorted(causes))

    def _read_annotated_size(self, image: Path) -> tuple[tuple[int, int], bool]:
        """Return the image size that the boxes refer to, and whether it ignores EXIF rotation."""
        stored, upright = read_image_sizes(image)
        for _, objects, source, _, size in self._annotations.get(image, []):
            if any(obj.box for obj in objects) and size not in (None, upright, (1, 1)):
                if size != stored:
                    raise HeatboxError(f"{image} has size {upright}, but {source} specifies {size}")
                return stored, True
        return upright, False

    def _add_boxes(self, sample: Sample) -> Sample:
        size, ignore_exif = self._read_annotated_size(image := Path(sample.path))
        instances = []
        for annotation in self._annotations.get(image, []):
            for name, box, difficult, crowd in annotation.objects:
                if box and (label := self._labels.get(normalize_name(name))) is not None:
                    x0, y0, x1, y1 = scale_boxes(box, annotation.size or size, size)[0].tolist()
                    instances.append(Instance(label, (x0, y0, x1, y1), difficult, crowd))
        return sample._replace(instances=tuple(instances), ignore_exif=ignore_exif)


def _get_class_ids(objects: Iterable[ObjectAnnotation]) -> set[str]:
    return {normalize_name(obj.name) for obj in objects}


def _get_natural_sort_key(name: str) -> list[tuple[int, str]]:
    """Sort 2 before 10."""
    parts = re.findall(r"(\d{0,18})(\D*)", name)
    return [(int(digits or 0), digits + text) for digits, text in parts]
