"""Which objects `predict` returns: negative images, `min_score`, and the network's input."""

import json
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
import yaml

from heatbox import HeatboxError, load
from heatbox.checkpoint.serialization import write_network
from heatbox.inference.predictor import Predictor
from heatbox.networks import (
    AffinityNetwork,
    CamNetwork,
    Network,
    RCNNNetwork,
    RefinedClassifier,
    RelationNetwork,
    SerializableModule,
)
from heatbox.records import Classes
from tests.helpers.commands import MINIMAL, run_command, run_expecting_error
from tests.helpers.fakes import write_lines, write_random_image, write_voc_xml
from tests.helpers.predicting import (
    ALL_OUTPUTS,
    TINY_BACKBONE,
    read_labels,
    read_predictions,
    write_images,
    write_model,
)

OUTPUT_DIRECTORY = Path("out")
CLASSES = Classes(("cat", "dog"), ("cat", "dog"))
TINY_VIT = {"backbone": "test_vit", "pretrained": False, "image_size": 64}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predict_labels(model, *options):
    run_command("predict", model, "images", "--out", OUTPUT_DIRECTORY, "--save", "none", *options)
    return read_labels(OUTPUT_DIRECTORY)


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (["cat", "dog", "Good"], ("--data.negatives", "good"), (True, "good")),
        (["cat", "dog", ""], ("--data.keep_empty", "true"), (True, None)),
        (["cat", "dog", "cat;dog"], ("--data.keep_empty", "true"), (False, None)),
    ],
)
def test_checkpoint_records_negatives(rows, options, expected):
    images = write_images(Path("images"), 9)
    lines = (f"{image.name},{rows[index % 3]}" for index, image in enumerate(images))
    write_lines(Path("images/labels.csv"), "image,label", *lines)
    data = ("--data.root", "images", "--data.epoch_images", 0, *options)
    run_command(
        "fit", "--config", "cam/folder", *MINIMAL, *data, "--trainer.logger", "false",
        "--run_dir", "run",
    )  # fmt: skip
    classes = load(Path("run/checkpoints/best.ckpt").rename("model.ckpt")).network.classes
    assert (classes.has_negatives, classes.negative_name) == expected
    stored = torch.load("model.ckpt", weights_only=True)["heatbox"]
    assert list(stored["classes"]) == ["ids", "names", "multilabel"]


def test_negative_image_has_no_objects_in_any_output():
    model = write_model(Path("model.ckpt"), scores=[0.2, 0.4], has_negatives=True)
    write_random_image(Path("images/a.png"))
    assert predict_labels(model, *ALL_OUTPUTS) == [[]]
    coco = json.loads((OUTPUT_DIRECTORY / "coco.json").read_text())
    assert (len(coco["images"]), coco["annotations"]) == (1, [])
    assert ElementTree.parse(OUTPUT_DIRECTORY / "voc/a.xml").find("object") is None
    assert (OUTPUT_DIRECTORY / "yolo/labels/a.txt").read_text() == ""
    assert (OUTPUT_DIRECTORY / "pictures/a.png.overlay.jpg").exists()
    with pytest.raises(HeatboxError, match="no objects"):
        load(model)("images/a.png").mask()


@pytest.mark.parametrize(
    ("scores", "has_negatives", "options", "expected"),
    [
        ([0.2, 0.4], False, (), ["dog"]),
        ([0.6, 0.4], True, (), ["cat"]),
        ([0.2, 0.4], True, ("--top", 1), ["dog"]),
        ([0.2, 0.4], True, ("--label", "cat"), ["cat"]),
        ([0.2, 0.4], True, ("--min_score", 0.1), ["dog", "cat"]),
        ([0.2, 0.4], True, ("--min_score", 0.1, "--top", 1), ["dog"]),
        ([0.2, 0.4], False, ("--min_score", 0.5), []),
        ([0.7, 0.9], False, ("--min_score", 0.9), ["dog"]),
        ([0.2, 0.4], False, ("--min_score", 0.3, "--label", "cat"), []),
        ([0.2, 0.4], False, ("--min_score", 0.3, "--tight_loose"), ["dog", "dog"]),
    ],
)
def test_multilabel_selection_follows_options(scores, has_negatives, options, expected):
    model = write_model(Path("model.ckpt"), scores=scores, has_negatives=has_negatives)
    write_random_image(Path("images/a.png"))
    assert predict_labels(model, *options) == [expected]


def test_known_negatives_have_no_objects():
    options = {"scores": [0.9, 0.8], "has_negatives": True, "negative_name": "good"}
    model = write_model(Path("model.ckpt"), **options)
    write_random_image(Path("images/Good/a.png"))
    write_random_image(Path("images/dog/b.png"))
    assert predict_labels(model, "--labels_from", "folders") == [[], ["dog"]]
    table = write_lines(Path("labels.csv"), "image,label", "a.png,cat", "b.png,good")
    assert predict_labels(model, "--labels_from", table) == [["cat"], []]


def test_empty_annotation_has_no_objects():
    model = write_model(Path("model.ckpt"))
    write_images(Path("images"), 2)
    write_voc_xml(Path("voc/00.xml"), [])
    write_voc_xml(Path("voc/01.xml"), [("dog", (1, 1, 9, 9))])
    assert predict_labels(model, "--labels_from", "voc") == [[], ["dog"]]
    write_voc_xml(Path("voc/01.xml"), [])
    assert predict_labels(model, "--labels_from", "voc") == [[], []]
    Path("voc/01.xml").unlink()
    assert "01.png has no label" in run_expecting_error(
        "predict", model, "images", "--out", OUTPUT_DIRECTORY, "--labels_from", "voc"
    )


@pytest.mark.parametrize(
    ("names", "data", "expected"),
    [
        (("cat",), None, (True, None)),
        (("cat", "dog"), None, (False, None)),
        (("cat", "dog"), ("Folder", {"negatives": "good"}), (True, "good")),
        (("cat", "dog"), ("Folder", {"keep_empty": True}), (True, None)),
        (("cat", "dog"), ("Captions", {}), (True, None)),
        (("cat", "dog"), ("VOC", {}), (False, None)),
    ],
)
def test_older_checkpoint_infers_negatives(names, data, expected):
    path = write_model(Path("run/checkpoints/best.ckpt"), names, [0.1] * len(names))
    checkpoint = torch.load(path, weights_only=True)
    del checkpoint["heatbox"]["negatives"]
    torch.save(checkpoint, path)
    if data:
        config = {"data": {"class_path": f"datamodules.{data[0]}", "init_args": data[1]}}
        write_lines(Path("run/config.yaml"), yaml.safe_dump(config))
    for model in ("run", path):
        classes = load(model).network.classes
        assert (classes.has_negatives, classes.negative_name) == expected


def test_refined_classifier_inherits_negatives():
    classifier = load(write_model(Path("a.ckpt"), scores=[0.1, 0.2], has_negatives=True)).network
    classes = Classes(CLASSES.ids, CLASSES.names, multilabel=True)
    write_network(RefinedClassifier(classes, classifier=classifier, **TINY_VIT), Path("b.ckpt"))
    assert load("b.ckpt")(write_random_image(Path("a.png"))).objects == []


def create_predictor(method):
    torch.manual_seed(0)
    if method == "relation":
        support = dict(zip(CLASSES.names, write_images(Path("support"), 2), strict=True))
        return Predictor(RelationNetwork(CLASSES), support=support)
    if method == "affinity":
        return Predictor(AffinityNetwork(CLASSES, **TINY_VIT))
    if method == "rcnn":
        network = RCNNNetwork(CLASSES, proposals=4, **TINY_BACKBONE)
        boxes = torch.tensor([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]).numpy()
        network.search = SimpleNamespace(
            propose_padded=lambda _: boxes
        )  # avoids Numba's compilation
        return Predictor(network)
    return Predictor(CamNetwork(CLASSES, **TINY_BACKBONE))


@pytest.mark.parametrize("method", ["cam", "affinity", "relation", "rcnn"])
def test_min_score_filters_every_method(method):
    predictor, image = create_predictor(method), write_random_image(Path("a.png"))
    predictor.top, predictor.min_score = 9, 0
    objects = predictor(image).as_dict()["objects"]
    predictor.min_score = best = objects[0]["score"]
    expected = [item for item in objects if item["score"] == best]
    assert predictor(image).as_dict()["objects"] == expected != objects
    predictor.min_score = 1
    assert predictor(image).objects == []


def test_detector_applies_threshold_and_known_negatives():
    predictor, image = create_predictor("rcnn"), write_random_image(Path("a.png"))
    predictor.min_score = 0
    assert predictor(image).objects
    assert next(predictor.stream([image], lambda _: [])).objects == []
    predictor.rule = predictor.rule.parse(0.99)
    assert predictor(image).objects == []


@pytest.mark.parametrize("value", [-0.1, 50, float("nan"), "high"])
def test_min_score_rejects_invalid_value(value, capsys):
    with pytest.raises(HeatboxError, match="min_score must be"):
        create_predictor("cam").min_score = value
    with pytest.raises(SystemExit):
        run_command("predict", "model", "images", "--out", OUTPUT_DIRECTORY, "--min_score", value)
    assert "--min_score" in capsys.readouterr().err.splitlines()[-1]


def test_nan_scores_are_not_written():
    write_random_image(Path("images/a.png"))
    assert predict_labels(write_model(Path("model.ckpt"), scores=[0.6, 0.1])) == [["cat"]]
    model = write_model(Path("model.ckpt"), scores=[float("nan"), 0.1])
    assert "NaN" in run_expecting_error("predict", model, "images", "--out", OUTPUT_DIRECTORY)
    assert read_predictions(OUTPUT_DIRECTORY)[0]["objects"][0]["score"] == 0.6


NETWORK_TYPES = [
    network_type
    for network_type in SerializableModule.by_name.values()
    if issubclass(network_type, Network) and not network_type.__abstractmethods__
]


@pytest.mark.parametrize(
    "network_type", NETWORK_TYPES, ids=lambda network_type: network_type.__name__
)
def test_network_rejects_invalid_images(network_type):
    network = network_type.__new__(network_type)  # validation precedes any use of the weights
    torch.nn.Module.__init__(network)
    images = torch.zeros(2, 3, 64, 64, dtype=torch.uint8)
    for invalid in [
        images / 255,
        images.long(),
        images.permute(0, 2, 3, 1),
        images[0],
        images[:, :1],
        images.numpy(),
    ]:
        with pytest.raises(HeatboxError, match=r"uint8 tensor of shape \(B, 3, H, W\), got"):
            network(invalid)
