import numpy as np
import pytest
import torch

from heatbox.inference.images import load_image, stack_images
from heatbox.inference.predictor import Predictor
from heatbox.maps import BoxRule
from heatbox.metrics import exported_boxes
from heatbox.metrics.exported_boxes import ExportedBoxEvaluator
from heatbox.metrics.localization import PredictionOutput
from heatbox.networks import AffinityNetwork, CamNetwork
from heatbox.ops.postprocessing import InstancePostprocessor
from heatbox.records import Batch, Classes, GroundTruth, Instance, Prediction, Sample

CLASSES = Classes(("a", "b"), ("a", "b"))
RULE = BoxRule(0.5)
LARGE_BOX, SMALL_BOX, MISSED_BOX = (0, 0, 100, 100), (150, 150, 200, 200), (0, 150, 50, 200)


def create_batch(annotations, size=(224, 224), start=0, images=None):
    """`annotations` has each image's labels and instances."""
    ground_truths = [
        GroundTruth(index, Sample("", "", labels, instances=instances), size, None)
        for index, (labels, instances) in enumerate(annotations, start)
    ]
    return Batch(torch.zeros(len(annotations), 2), images, ground_truths=ground_truths)


def create_metrics(annotations, start=0):
    """Predict class 0 in each image, with a large and a small instance."""
    maps = torch.zeros(len(annotations), 2, 224, 224)
    maps[..., :100, :100] = maps[..., 150:200, 150:200] = 1
    logits = torch.tensor([1.0, 0]).expand(len(annotations), 2)
    metrics = ExportedBoxEvaluator(InstancePostprocessor(CLASSES, RULE, 0.5, locates=True))
    output = PredictionOutput(Prediction(logits, maps, RULE, False), [])
    metrics.update(output, create_batch(annotations, start=start))
    return metrics


ANNOTATIONS = [
    ((0,), (Instance(0, LARGE_BOX), Instance(0, SMALL_BOX), Instance(0, MISSED_BOX))),
    ((1,), (Instance(1, LARGE_BOX), Instance(0, SMALL_BOX, difficult=True))),
    ((), ()),  # a negative image: two false positives
    ((0,), ()),  # unannotated: skipped
]
# By descending score, class 0 has TP, FP, FP, TP, FP for 3 objects. Class 1 has no detection.
EXPECTED = {"box_precision": 2 / 5, "box_recall": 2 / 4, "box_ap": (1 + 2 / 4) / 3 / 2}


def test_metrics_score_every_instance():
    assert create_metrics(ANNOTATIONS).compute().metrics == pytest.approx(EXPECTED)


def test_metrics_do_not_depend_on_rank_order(monkeypatch):
    other_rank = create_metrics(ANNOTATIONS[:1])._images
    monkeypatch.setattr(exported_boxes, "all_gather_objects", lambda items: items + other_rank)
    assert create_metrics(ANNOTATIONS[1:], start=1).compute().metrics == pytest.approx(EXPECTED)


@pytest.mark.parametrize("annotations", [[], ANNOTATIONS[2:]])
def test_metrics_are_absent_without_ground_truth_boxes(annotations):
    assert create_metrics(annotations).compute().metrics == {}


@pytest.mark.parametrize(
    ("network_class", "options"), [(CamNetwork, {"frozen": False}), (AffinityNetwork, {})]
)
def test_predictor_boxes_score_perfectly_as_ground_truth(network_class, options, monkeypatch):
    monkeypatch.setattr("heatbox.utils.device.select_dtype", lambda device: torch.float32)
    torch.manual_seed(0)
    network = network_class(CLASSES, "test_vit", pretrained=False, image_size=128, **options)
    network.rule = BoxRule(0.7)
    images = np.random.default_rng(0).integers(256, size=(3, 60, 90, 3), dtype=np.uint8)
    annotations = [
        ((0,), tuple(Instance(item.index, item.box) for item in result.objects))
        for result in Predictor(network, "cpu")(images)
    ]
    pixels = stack_images((load_image(image, network.preprocessing)[0] for image in images), "cpu")
    batch = create_batch(annotations, (90, 60), images=pixels)
    metrics = ExportedBoxEvaluator(network.create_postprocessor())
    metrics.update(PredictionOutput(network.predict_batch(batch), []), batch)
    assert metrics.compute().metrics == pytest.approx(dict.fromkeys(EXPECTED, 1))
