"""A detector's false positives by error type (Hoiem et al. 2012)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from heatbox.analyses.gallery import GalleryItem, draw_gallery
from heatbox.analyses.inputs import RunInputs
from heatbox.analyses.result import AnalysisResult, Chart
from heatbox.errors import HeatboxError
from heatbox.protocol.voc_ap import FALSE_POSITIVE, IGNORED, compute_box_iou, match_detections
from heatbox.records import Classes, Detections, Instance, Sample
from heatbox.utils import device
from heatbox.utils.text import normalize_name

ERROR_TYPES = ("localization", "similar class", "other class", "background")
_MIN_OVERLAP_IOU = 0.1
_VOC_GROUPS = (
    "bird,cat,cow,dog,horse,sheep,person",
    "aeroplane,bicycle,boat,bus,car,motorbike,train",
    "chair,diningtable,sofa",
    "bird,aeroplane",
)
_MAX_TILES = 8


def compute_class_similarity(classes: Classes, groups: Sequence[str] | None) -> np.ndarray:
    """Return `(C, C)` booleans: whether two classes share a group. The default groups are VOC's."""
    similar, known_names = np.zeros((len(classes),) * 2, bool), classes.by_name()
    for group in groups or _VOC_GROUPS:
        names = [name for name in group.split(",") if groups or normalize_name(name) in known_names]
        labels = [classes.index(name) for name in names]
        similar[np.ix_(labels, labels)] = True
    return similar


def classify_false_positives(
    detections: Detections, instances: Sequence[Instance], similar: np.ndarray
) -> np.ndarray:
    """Return each detection's index in `ERROR_TYPES`, assuming that it is a false positive."""
    labels = np.array([instance.label for instance in instances], int)
    ious = compute_box_iou(detections.boxes, [instance.box for instance in instances])
    overlaps = ious >= _MIN_OVERLAP_IOU
    relations = detections.labels[:, None] == labels, similar[detections.labels][:, labels], True
    return np.select([(overlaps & related).any(1) for related in relations], [0, 1, 2], 3)


def analyze_false_positives(inputs: RunInputs, groups: Sequence[str] | None) -> AnalysisResult:
    """Classify the false positives among each class's top N detections, N being its object count.

    Args:
        groups: Comma-separated names of similar classes.
    """
    network = inputs.get_detector()
    names, similar = network.classes.names, compute_class_similarity(network.classes, groups)
    samples: list[Sample] = []
    rows, object_counts = [], np.zeros(len(names), int)
    for batch in inputs.iterate_batches(inputs.split):
        with device.autocast(batch.targets.device):
            detections = network.detect(batch.features, batch.proposals).detections  # type: ignore[arg-type]
        for ground_truth, normalized in zip(batch.ground_truths, detections or [], strict=True):
            instances = ground_truth.sample.instances
            scaled = normalized.to_pixels(ground_truth.size)
            np.add.at(object_counts, [i.label for i in instances if i.is_evaluated], 1)
            matches = match_detections(scaled, instances)
            types = classify_false_positives(scaled, instances, similar)
            rows.append((*normalized, matches, types, np.full(len(types), len(samples))))
            samples.append(ground_truth.sample)
    if not object_counts.any():
        raise HeatboxError(f"the {inputs.split} images have no boxes to match detections to")
    boxes, scores, labels, matches, types, images = map(np.concatenate, zip(*rows, strict=True))
    order = np.argsort(-scores, kind="stable")
    order = order[matches[order] != IGNORED]
    counts = {}
    for label in object_counts.nonzero()[0]:
        top = order[labels[order] == label][: object_counts[label]]
        class_types = types[top][matches[top] == FALSE_POSITIVE]
        counts[names[label]] = np.bincount(class_types, minlength=len(ERROR_TYPES)).tolist()
    total = np.sum(list(counts.values()), 0).tolist()
    table: list[list[Any]] = [["class", *ERROR_TYPES], *([n, *row] for n, row in counts.items())]
    table.append(["all", *total])
    errors = order[matches[order] == FALSE_POSITIVE][: 2 * object_counts.sum()]
    gallery_rows = {
        error_type: [
            GalleryItem(samples[images[n]], boxes[n], f"{names[labels[n]]} {scores[n]:.2f}")
            for n in errors[types[errors] == index][:_MAX_TILES]
        ]
        for index, error_type in enumerate(ERROR_TYPES)
    }
    values = {
        "all": dict(zip(ERROR_TYPES, total, strict=True)),
        "by_class": {n: dict(zip(ERROR_TYPES, row, strict=True)) for n, row in counts.items()},
    }
    return AnalysisResult(values, table, [_build_chart(types[errors])], draw_gallery(gallery_rows))


def _build_chart(types: np.ndarray) -> Chart:
    """Chart each type's fraction of the top false positives. `types` is sorted by score."""
    counts = np.unique(np.linspace(0, len(types), 21, dtype=int))[1:].tolist()
    series = {
        error_type: (counts, [float((types[:count] == index).mean()) for count in counts])
        for index, error_type in enumerate(ERROR_TYPES)
    }
    return Chart("line", "False positives", "top false positives", "fraction", series)
