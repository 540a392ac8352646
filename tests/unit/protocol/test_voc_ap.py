"""VOC average precision, against the development kit."""

import csv
import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from torchvision import ops

from heatbox.data.datasets.voc import NAMES, VOCCatalog
from heatbox.protocol.voc_ap import PrecisionRecallCurves
from heatbox.records import Detections, Instance
from tests.helpers.commands import SHARED_DIRECTORY, requires_shared_data
from tests.helpers.detections import SEEDS, make_detections, sample_boxes


def compute_reference_ap(images, label):
    """Return both APs by the development kit's loop, in exact rational arithmetic."""
    rows = [
        (-score, n, index)
        for n, (detections, _) in enumerate(images)
        for index, score in enumerate(detections.scores)
        if detections.labels[index] == label
    ]
    total = sum(i.label == label and not i.difficult for _, instances in images for i in instances)
    matched, detection_count, points = set(), 0, []
    for _, n, index in sorted(rows):
        instances = [i for i in images[n][1] if i.label == label]
        box = torch.tensor(images[n][0].boxes[index : index + 1])
        ious = [float(ops.box_iou(box, torch.tensor([i.box]))) for i in instances]
        if ious and max(ious) >= 0.5:
            if instances[np.argmax(ious)].difficult:
                continue
            matched.add((n, np.argmax(ious)))
        detection_count += 1
        points.append((Fraction(len(matched), total), Fraction(len(matched), detection_count)))

    def interpolate(min_recall):
        return max((precision for recall, precision in points if recall >= min_recall), default=0)

    ap_11_point = sum(interpolate(Fraction(step, 10)) for step in range(11)) / 11
    area_ap = sum(interpolate(Fraction(hit, total)) for hit in range(1, total + 1)) / total
    return ap_11_point, area_ap


@given(SEEDS)
def test_ap_matches_development_kit(seed):
    rng, images = np.random.default_rng(seed), []
    for _ in range(4):
        instances = [
            Instance(int(rng.integers(2)), tuple(box), rng.random() < 0.2)
            for box in sample_boxes(rng, rng.integers(5), 5)
        ]
        count = rng.integers(9)
        scores = rng.integers(0, 6, count) / 5  # with ties
        detections = Detections(sample_boxes(rng, count, 5), scores, rng.integers(0, 2, count))
        images.append((detections, instances))
    for label, curve in PrecisionRecallCurves.from_detections(images).by_class.items():
        assert (curve.compute_11_point_ap(), curve.compute_area_ap()) == pytest.approx(
            compute_reference_ap(images, label)
        )


def test_ap_ignores_difficult_instances():
    normal, difficult = (0, 0, 10, 10), (20, 20, 30, 30)
    instances = [
        Instance(0, normal),
        Instance(0, difficult, True),
        Instance(1, difficult, crowd=True),
    ]
    instances.append(Instance(0, (3, 3, 3, 9)))
    images = [
        (make_detections((difficult, 0.9, 0), (normal, 0.5, 0)), instances),
        (make_detections(), []),
    ]
    assert PrecisionRecallCurves.from_detections(images).compute_mean_aps() == {
        "map": 1,
        "map_area": 1,
    }
    assert (
        PrecisionRecallCurves.from_detections(
            [(make_detections((difficult, 0.9, 0)), [])]
        ).compute_mean_aps()
        == {}
    )


@requires_shared_data
def test_ap_matches_golden_values():
    directory, rows = SHARED_DIRECTORY / "golden/voc_ap", {}
    with (directory / "detections.csv").open() as file:
        for image, name, score, *box in list(csv.reader(file))[1:]:
            box = np.array(box, float) - (1, 1, 0, 0)
            rows.setdefault(image, []).append((box, float(score), NAMES.index(name)))
    samples = VOCCatalog(SHARED_DIRECTORY / "data/voc/VOCdevkit/VOC2007").samples("test")
    curves = PrecisionRecallCurves.from_detections(
        (make_detections(*rows.get(s.id, [])), s.instances) for s in samples
    ).by_class
    expected = json.loads((directory / "expected.json").read_text())
    for label, name in enumerate(NAMES):
        assert curves[label].compute_11_point_ap() == pytest.approx(
            expected["eleven_point"][name], 1e-9
        )
        assert curves[label].compute_area_ap() == pytest.approx(expected["area"][name], 1e-9)
