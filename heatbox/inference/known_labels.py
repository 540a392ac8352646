"""Looks up images' known classes, which `predict` then localizes."""

import os
from pathlib import Path
from typing import Any

from heatbox.data.datasets.directory import DirectoryCatalog
from heatbox.data.formats.annotation import ImageAnnotation
from heatbox.data.formats.autodetect import Annotations, read_annotations
from heatbox.errors import HeatboxError
from heatbox.inference.predictor import LabelLookup
from heatbox.io.images import ImageSource
from heatbox.records import Classes
from heatbox.utils.text import normalize_name


def get_directory_labels(classes: Classes, root: Path) -> LabelLookup:
    """Label each image by its highest directory below `root` that names a class, or by `root`.

    Images in the directory `classes.negative_name` have no labels.
    """
    labels_by_name = _get_labels_by_name(classes)

    def get_labels(image: ImageSource) -> list[int]:
        assert isinstance(image, Path)
        directories = Path(os.path.abspath(image)).relative_to(root).parts[:-1]
        for name in map(normalize_name, [*directories, root.name]):
            if name in labels_by_name:
                return labels_by_name[name]
        raise HeatboxError(f"{image} is not in a directory that is named after a class")

    return get_labels


def get_annotation_labels(classes: Classes, root: Path, annotations: Path) -> LabelLookup:
    """Label each image below `root` by a table or annotation files.

    An image whose annotation lists no object, or only `classes.negative_name`, has no labels.
    """
    # As in training with `keep_empty`, an empty annotation then overrides the directory's name.
    keep_empty = classes.has_negatives and classes.negative_name is None
    names_by_image = _read_class_names(root, Path(os.path.abspath(annotations)), keep_empty)
    labels_by_name = _get_labels_by_name(classes)
    for name in sorted(set().union(*names_by_image.values())):
        if normalize_name(name) not in labels_by_name:
            classes.index(name)  # raises, with a suggestion

    def get_labels(image: ImageSource) -> list[int]:
        assert isinstance(image, Path)
        if (names := names_by_image.get(Path(os.path.abspath(image)))) is None:
            raise HeatboxError(f"{image} has no label in {annotations}")
        return sorted({label for name in names for label in labels_by_name[normalize_name(name)]})

    return get_labels


def _get_labels_by_name(classes: Classes) -> dict[str, list[int]]:
    labels_by_name = {name: [label] for name, label in classes.by_name().items()}
    if classes.negative_name is not None:
        labels_by_name.setdefault(normalize_name(classes.negative_name), [])
    return labels_by_name


def _read_class_names(root: Path, annotations: Path, keep_empty: bool) -> dict[Path, set[str]]:
    """Map each annotated image below `root` to its class names, which may be none."""
    image_annotations: list[ImageAnnotation] = []

    def read_and_record(*arguments: Any) -> Annotations:
        result = read_annotations(*arguments)
        image_annotations.extend(result.image_annotations)
        return result

    try:
        objects_by_image = DirectoryCatalog(root, annotations, read=read_and_record).objects
    except HeatboxError:
        # `DirectoryCatalog` requires a class, but a set of negative images is valid input here.
        if not image_annotations or any(annotation.objects for annotation in image_annotations):
            raise
        objects_by_image = {}
    annotated = {annotation.image for annotation in image_annotations if annotation.objects}
    empty = {annotation.image for annotation in image_annotations} - (
        annotated if keep_empty else objects_by_image.keys()
    )
    return {
        image: set() if image in empty else {item.name for item in objects_by_image[image]}
        for image in objects_by_image.keys() | empty
        if image.is_relative_to(root)
    }
