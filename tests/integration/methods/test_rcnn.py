"""R-CNN through the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from datamodules import Folder
from heatbox import load
from heatbox.data.synthetic.scenes import ScenesCatalog
from heatbox.proposals import SelectiveSearch
from heatbox.protocol.voc_ap import PrecisionRecallCurves, compute_box_iou
from heatbox.records import Detections
from tests.helpers import fakes
from tests.helpers.commands import (
    TINY,
    read_metrics,
    read_wandb_records,
    read_weights,
    run_analysis,
    run_command,
    run_expecting_error,
    run_subprocess,
)

NO_LOGGING = ("--trainer.logger", "false", "--pictures.count", "0")
SMALL_MODEL = (
    "--model.backbone", "test_resnet", "--model.pretrained", "false", "--model.cut", "1",
    "--model.image_size", "48", "--model.proposals", "20", "--model.search_size", "64",
    "--model.width", "16", "--stages.finetune.trainer.max_epochs", "1",
    "--stages.finetune.data.epoch_images", "0", "--trainer.accelerator", "cpu", *NO_LOGGING,
)  # fmt: skip


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("rcnn") / "run"
    options = ("--trainer.max_epochs", "2", "--model.scorer", "svm", "--model.regression", "ridge")
    run_command("fit", "--config", "rcnn/scenes", "--config", TINY, *options, "--run_dir", run)
    run_command("test", "--run_dir", run, "--save", "detections")
    return run


@pytest.fixture(scope="module")
def scenes(run):
    return ScenesCatalog({"test": 41}, 3).samples("test")


def test_svms_detect_and_ridge_regression_improves_map(run, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "run")
    run_command("test", "--run_dir", run_copy, "--model.regression", "none", *NO_LOGGING)
    assert read_metrics(run)["test/map_area"] > read_metrics(run_copy)["test/map_area"] > 0.35
    assert "with layer fc7" in run_expecting_error(
        "test", "--run_dir", run_copy, "--model.layer", "fc6"
    )
    assert "no maps" in run_expecting_error("test", "--run_dir", run_copy, "--save", "maps")


def test_result_files_reproduce_map(run, scenes):
    rows = {sample.id: [] for sample in scenes}
    for label, name in enumerate(load(run).network.classes.names):
        for line in (run / f"test/comp4_det_test_{name}.txt").read_text().splitlines():
            image, *numbers = line.split()
            rows[image].append([*map(float, numbers), label])
    tables = [np.array(rows[sample.id]) for sample in scenes]
    detections = [
        Detections(t[:, 1:5] - (1, 1, 0, 0), t[:, 0], t[:, 5].astype(int)) for t in tables
    ]
    means = PrecisionRecallCurves.from_detections(
        zip(detections, (sample.instances for sample in scenes), strict=True)
    ).compute_mean_aps()
    assert means["map"] == pytest.approx(read_metrics(run)["test/map"], abs=0.005)


def test_curves_and_detections_are_logged_to_wandb(run):
    logged = {key for record in read_wandb_records(run, "history") for key in record["item"]}
    expected_keys = (
        "test/map",
        "finetune/train/box_loss",
        "test/precision_recall",
        "test/per_class",
    )
    assert all(any(key.startswith(name) for key in logged) for name in expected_keys)
    boxes = [json.loads(path.read_text()) for path in run.rglob("*.boxes2D.json")]
    assert {"dots", "bars"} <= {box["box_caption"] for layer in boxes for box in layer["box_data"]}


def test_predict_detects_and_exports_objects(run, scenes, tmp_path):
    paths = [sample.path for sample in scenes[:20]]
    run_command("predict", run, *paths, "--out", tmp_path, "--format", "coco")
    results, hits = json.loads((tmp_path / "predictions.json").read_text()), []
    for result, sample in zip(results, scenes, strict=False):
        target_boxes = [instance.box for instance in sample.instances]
        hits += [
            compute_box_iou([detections["box"]], target_boxes).max() >= 0.5
            for detections in result["objects"]
        ]
        min_score = round(read_metrics(run)["test/threshold"], 6)  # as scores are written
        assert all(detections["score"] >= min_score for detections in result["objects"])
    assert sum(hits) >= max(10, 0.6 * len(hits))
    assert len(json.loads((tmp_path / "coco.json").read_text())["annotations"]) == len(hits)
    predictor = load(run)
    assert predictor(paths[3]).as_dict() == predictor(paths[:5])[3].as_dict()
    assert {detections.label for detections in predictor(paths[0], label="bars").objects} == {
        "bars"
    }
    assert "no maps" in run_expecting_error(
        "predict", run, paths[0], "--out", tmp_path, "--save", "masks"
    )


def test_proposal_recall_matches_selective_search(run, scenes):
    search, best_ious = SelectiveSearch(150, 128), []
    for sample in scenes:
        best_ious += [
            *compute_box_iou([i.box for i in sample.instances], search(sample.path).boxes).max(1)
        ]
    recall = run_analysis("proposals", run)["recall"]
    assert recall[0] < recall[-1] == pytest.approx(np.mean(np.array(best_ious) >= 0.5))


def test_similar_classes_are_split_from_other_classes(run):
    ungrouped = run_analysis("false_positives", run)["all"]
    grouped = run_analysis(
        "false_positives", run, "--similar", "bars,stripes,checks,dots,lattice,zigzag"
    )
    assert (
        ungrouped["other class"]
        == grouped["all"]["similar class"]
        > 0
        == ungrouped["similar class"]
    )


def test_unit_top_regions_have_highest_activations(run, scenes):
    network = load(run, "cpu").network
    units = run_analysis("units", run, "--classes", "stripes", "--count", "4")["units"]
    ranked = network.svm.weight[network.classes.index("stripes")].argsort(descending=True)
    assert [unit["unit"] for unit in units] == ranked[:3].tolist()
    boxes, values = {}, {}
    for sample in scenes:
        pixels = torch.tensor(network.preprocessing.resize(Image.open(sample.path)))
        boxes[sample.id] = torch.tensor(network.search(sample.path).fractions)
        source = network.encode(pixels.permute(2, 0, 1)[None])
        values[sample.id] = network.extract_roi_features(source, boxes[sample.id][None], "fc7")[0]
    for unit in units:
        peaks = sorted(
            (float(value[:, unit["unit"]].max()) for value in values.values()), reverse=True
        )
        assert [top["value"] for top in unit["top"]] == pytest.approx(peaks[:4], rel=0.05)
        for top in unit["top"]:
            index = compute_box_iou([top["box"]], boxes[top["image"]].numpy()).argmax()
            value = float(values[top["image"]][index, unit["unit"]])
            assert top["value"] == pytest.approx(value, rel=0.05)


def test_segmentation_beats_chance(run):
    scores = run_analysis("segmentation", run, "--regions", "60")
    assert min(scores[kind]["miou"] for kind in ("full", "fg", "full+fg")) > 0.25  # 0.11 by chance
    assert (run / "analyses/segmentation_masks.jpg").exists()


@pytest.fixture
def data_root(tmp_path):
    """A dataset with empty images, a zero-area box, many small objects and a test-only class."""
    crowd = [("../nut", (x, y, x + 5, y + 5)) for x in range(1, 55, 6) for y in range(1, 35, 6)]
    object_lists = [[], [("cat", (9, 9, 8, 8))], [("cat", (5, 5, 40, 30))], crowd]
    for split, count in (("train", 8), ("val", 4), ("test", 4)):
        for n in range(count):
            fakes.write_random_image(tmp_path / f"data/{split}/{n} x.jpg", seed=[n, len(split)])
            objects = object_lists[n % 4] + [("rare", (1, 1, 9, 9))] * (split == "test")
            objects = [(name, (*box[:2], max(box[::2]), max(box[1::2]))) for name, box in objects]
            fakes.write_voc_xml(tmp_path / f"data/{split}/{n} x.xml", objects)
    return tmp_path / "data"


def test_edge_case_data_trains_and_finetuned_network_is_reused(data_root, tmp_path, capsys):
    fit = ("fit", "--config", "rcnn/folder", "--data.root", data_root, *SMALL_MODEL)
    run_command(*fit, "--run_dir", tmp_path / "a")
    assert "8 train" in capsys.readouterr().out
    run_command("test", "--run_dir", tmp_path / "a", "--save", "detections")
    assert 0 <= read_metrics(tmp_path / "a")["test/map"] < 1
    assert len(list((tmp_path / "a/test").glob("*.txt"))) == 3
    reuse_options = ("--model.finetuned", tmp_path / "a", "--model.layer", "pool")
    run_command(*fit, *reuse_options, "--run_dir", tmp_path / "b")
    assert not (tmp_path / "b/stages").exists()
    name = "network.head.fc6.weight"
    assert read_weights(tmp_path / "a")[name].equal(read_weights(tmp_path / "b")[name])
    assert "with grid 6" in run_expecting_error(
        *fit, *reuse_options, "--model.grid", "2", "--run_dir", tmp_path / "c"
    )
    assert "set --model.grid" in run_expecting_error(*fit, "--stages.finetune.model.grid", "2")
    fakes.write_voc_xml(data_root / "train/2 x.xml", [("cat", (6, 6, 30, 30))])
    assert "a different run" in run_expecting_error(*fit, "--run_dir", tmp_path / "a")


def test_warping_trains_on_two_ranks(data_root, tmp_path):
    warp = ("--model.regions", "warp", "--model.warp_size", "48", "--model.frozen", "false")
    ddp_options = ("--stages.finetune.model.sampled", "4", "--config", "overlays/ddp_cpu")
    fit = (
        "fit",
        "--config",
        "rcnn/folder",
        "--data.root",
        data_root,
        *SMALL_MODEL,
        *warp,
        *ddp_options,
    )
    run_subprocess(*fit, "--run_dir", tmp_path / "run")
    assert "val/map" in read_metrics(tmp_path / "run")
    assert read_weights(tmp_path / "run")["network.svm.weight"].any()


def test_proposal_cache_is_invalidated_by_images_and_settings(
    data_root, tmp_path, cache, monkeypatch
):
    search_calls, search = [], SelectiveSearch.propose_padded
    monkeypatch.setattr(
        SelectiveSearch, "propose_padded", lambda *args: search_calls.append(1) or search(*args)
    )
    untuned = ("--model.finetune", "false", "--model.layer", "backbone", "--model.scorer", "svm")
    fit = ("fit", "--config", "rcnn/folder", "--data.root", data_root, *SMALL_MODEL, *untuned)
    run_command(*fit, "--model.regression", "ridge", "--run_dir", tmp_path / "run")
    assert len(search_calls) == 12
    fakes.write_random_image(data_root / "val/0 x.jpg", seed=99)
    run_command("validate", "--run_dir", tmp_path / "run")
    assert len(search_calls) == 13
    run_command("validate", "--run_dir", tmp_path / "run", "--model.search_seed", "1")
    assert len(search_calls) == 17
    assert "without fine-tuning" in run_expecting_error(*fit, "--run_dir", tmp_path / "other")


def test_detector_trains_on_exported_boxes(trained, tmp_path):
    for sample in ScenesCatalog({"test": 12}).samples("test"):
        Image.open(sample.path).save(
            fakes.write_lines(tmp_path / "photos" / Path(sample.path).name)
        )
    fit = ("fit", "--config", "rcnn/folder", "--data.root", tmp_path / "photos", *SMALL_MODEL)
    assert "no boxes" in run_expecting_error(*fit, "--run_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    run_command(
        "predict", trained, tmp_path / "photos", "--out", tmp_path / "out", "--format", "yolo"
    )
    fit += ("--data.labels", tmp_path / "out/yolo")
    assert "only change color" in run_expecting_error(*fit, "--data.augment", "{Affine: {}}")
    run_command(*fit, "--run_dir", tmp_path / "run")
    assert read_weights(tmp_path / "run")["network.ridge.weight"].any()
    other_split = ("--model.finetuned", tmp_path / "run", "--data.val_fraction", "0.3")
    assert "might hold its training images" in run_expecting_error(
        *fit, *other_split, "--run_dir", tmp_path / "b"
    )


def test_class_directories_do_not_label_detection_samples(tmp_path):
    for n, objects in enumerate([[("cat", (1, 1, 9, 9))], [], None]):
        for name in ("cat", "dog"):
            fakes.write_random_image(tmp_path / f"{name}/{n}.jpg", seed=[n, ord(name[0])])
            if objects is not None:
                fakes.write_voc_xml(
                    tmp_path / f"{name}/{n}.xml", [(name, box) for _, box in objects]
                )
    data = Folder(str(tmp_path), val_fraction=0, test_fraction=0, keep_empty=True)
    assert [sample.labels for sample in data.annotated_train_samples] == [(0,), (), (1,), ()]
