"""Linear heads on frozen features: probes, crops, objects, units, concepts and questions."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from datamodules import Folder, VQAFiles, Words
from heatbox import HeatboxError, load
from heatbox.data.synthetic.scenes import SIZE, ScenesCatalog
from heatbox.protocol.voc_ap import compute_box_iou
from tests.helpers import fakes
from tests.helpers.commands import (
    MOBILENET,
    TINY,
    read_metrics,
    require_download,
    run_analysis,
    run_command,
    run_expecting_error,
)

CPU_WITHOUT_LOGGER = ("--trainer.logger", "false", "--trainer.accelerator", "cpu")
CLASSES = ScenesCatalog({}).classes
DOTS = CLASSES.index("dots")


def fit_recipe(recipe, run, *options):
    require_download(MOBILENET)
    run_command("fit", "--config", recipe, *options, *CPU_WITHOUT_LOGGER, "--run_dir", run)
    return run


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    run = fit_recipe("probe/scenes", tmp_path_factory.mktemp("probe") / "run", "--config", TINY)
    run_command("test", "--run_dir", run)
    return run


@pytest.fixture(scope="module")
def scenes():
    return ScenesCatalog({"test": 41}).samples("test")


def test_crops_improve_accuracy_and_checkpoint_predicts(probe, scenes):
    top1 = run_analysis("crops", probe)["top1"]
    assert top1["whole"] == pytest.approx(read_metrics(probe)["test/top1"], abs=0.1)
    assert min(top1["true crop"], top1["both"]) > top1["whole"]
    results = load(probe / "analyses/crops.ckpt")([sample.path for sample in scenes])
    correct = [r.found[0].index == s.labels[0] for r, s in zip(results, scenes, strict=True)]
    assert np.mean(correct) == pytest.approx(top1["both"])


def test_class_heatmaps_cover_objects_of_that_class(probe):
    multiple_objects = ("--data.max_objects", "3", "--data.scene_seed", "1")
    for name, ranked in run_analysis("objects", probe, *multiple_objects)["objects"].items():
        assert ranked[0]["object"] == name
        assert ranked[0]["covered"] > ranked[0]["present"] / 2


def test_class_units_activate_on_objects_of_that_class(trained, scenes, tmp_path):
    probe = shutil.copytree(trained, tmp_path / "run")
    by_id, hits = {sample.id: sample for sample in scenes}, []
    units = run_analysis("units", probe, "--classes", "dots", "stripes", "--count", "3")["units"]
    for unit in units:
        for top in unit["top"]:
            ground_truth = by_id[top["image"]].boxes(CLASSES.index(unit["class"]))
            ious = compute_box_iou(np.multiply(top["box"], SIZE * 2), ground_truth)
            hits.append(ious.max(initial=0) > 0.1)
    assert np.mean(hits) > 0.5  # a sixth of the images have the class at all
    assert units[0]["weight"] == pytest.approx(
        float(load(probe).network.classifier.weight[DOTS].max())
    )
    assert "a detector" in run_expecting_error("analyze", "proposals", "--run_dir", probe)


def test_positive_and_negative_directories_train_a_detector(tmp_path):
    for sample in ScenesCatalog({"train": 120}).samples("train"):
        name = "Dots" if sample.labels == (DOTS,) else "Without"
        Image.open(sample.path).save(
            fakes.write_lines(tmp_path / "data" / name / Path(sample.path).name)
        )
    small = ("--model.backbone", MOBILENET, "--model.output_stride", "null", "--model.cut", "2")
    options = ("--data.root", tmp_path / "data", *small, "--model.image_size", "96")
    predictor, ious = load(fit_recipe("probe/two_folders", tmp_path / "run", *options)), []
    assert predictor.network.classes.names == ("Dots",)
    samples = ScenesCatalog({"test": 120}).samples("test")
    detected = [
        s for s, r in zip(samples, predictor([s.path for s in samples]), strict=True) if r.objects
    ]
    true_positive_count = sum(sample.labels == (DOTS,) for sample in detected)
    assert true_positive_count >= max(0.9 * len(detected), 8)  # of 20; only 3 score above 0.5
    for sample in samples:
        for box in sample.boxes(DOTS):
            ious.append(compute_box_iou([predictor(sample.path, "Dots").found[0].box], box).max())
    assert np.mean(ious) > 0.3  # the center box's IoU is about 0.1
    with pytest.raises(HeatboxError, match="needs a class 'none'"):
        Folder(str(tmp_path / "data"), negatives="none").setup("fit")


def test_text_probe_localizes_words(tmp_path):
    for n in range(100):
        fakes.write_random_image(tmp_path / f"photos/{n}.jpg", seed=n)
    options = ("--data.root", tmp_path / "photos", "--pictures.count", "4")
    run_command("test", "--run_dir", fit_recipe("probe/text", tmp_path / "run", *options))
    scores = read_metrics(tmp_path / "run")
    assert scores["test/label_ap"] > 0.9
    assert scores["test/gt_known_loc"] > scores["test/centre_max_box_acc"] + 0.3
    assert Image.open(tmp_path / "run/pictures/test.jpg").height > 2 * 224  # four, all with words
    splits = [Words(str(tmp_path / "photos")).read_split(s) for s in ("train", "val", "test")]
    assert len({sample.id for split in splits for sample in split}) == sum(map(len, splits)) == 100
    assert not any(sample.instances for sample in splits[0])


def write_vqa(root, split, answers, first_image_id):
    questions, annotations = [], []
    for n, texts in enumerate(answers, 2 * first_image_id):
        fakes.write_random_image(
            root / f"{split}2014/COCO_{split}2014_{n // 2:012d}.jpg", seed=n // 2
        )
        ids = {"image_id": n // 2, "question_id": n}
        questions.append(ids | {"question": f"Is it {split}?"})
        entries = [{"answer": answer} for answer in texts]
        annotations.append(ids | {"multiple_choice_answer": texts[-1], "answers": entries})
    fakes.write_lines(
        root / f"v2_OpenEnded_mscoco_{split}2014_questions.json",
        json.dumps({"questions": questions}),
    )
    return fakes.write_lines(
        root / f"v2_mscoco_{split}2014_annotations.json", json.dumps({"annotations": annotations})
    )


def test_vqa_files_split_by_image_and_rare_answers_count_as_errors(tmp_path):
    root = tmp_path / "data"
    write_vqa(root, "train", [["Yes."] * 10] * 21 + [["no"] * 10] * 8 + [["blue"] * 10], 0)
    annotations_path = write_vqa(
        root, "val", [["yes"] * 2 + ["no"] * 8, ["green"] * 10, ["yes"] * 10], 50
    )
    data = VQAFiles(str(root), answers=2, val_fraction=0.2)
    train, val = ({sample.path for sample in data.read_split(split)} for split in ("train", "val"))
    assert (data.classes.names[:-1], len(val), train & val) == (("no", "yes"), 3, set())
    assert data.catalog.vocabulary == ["is", "it", "train"]
    untrained = (
        "--model.backbone",
        "test_resnet",
        "--model.pretrained",
        "false",
        "--model.lr",
        "0.05",
    )
    options = (*untrained, "--model.image_size", "32", "--data.root", root, "--data.answers", "2")
    run_command(
        "fit",
        "--config",
        "vqa/folder",
        *options,
        *CPU_WITHOUT_LOGGER,
        "--run_dir",
        tmp_path / "run",
    )
    run_command("test", "--run_dir", tmp_path / "run")
    scores = read_metrics(tmp_path / "run")  # the model always answers yes
    assert (scores["test/top1"], scores["test/vqa_accuracy"]) == pytest.approx((1 / 3, 1.6 / 3))
    annotations_path.write_text(
        annotations_path.read_text().replace('"question_id": 100', '"question_id": 999')
    )
    assert f"{annotations_path} answers the question 999" in run_expecting_error(
        "test", "--run_dir", tmp_path / "run"
    )


def test_vqa_answer_depends_on_question_and_is_localized(scenes, probe, tmp_path):
    options = ("--trainer.max_epochs", "10", "--model.image_size", "96")
    run = fit_recipe("vqa/scenes", tmp_path / "run", "--config", TINY, *options)
    paths = [sample.path for sample in scenes]
    question = ("--question", "Lines, or spots?")
    run_command("predict", run, *paths, *question, "--out", tmp_path, "--save", "none")
    answers = [r["objects"][0] for r in json.loads((tmp_path / "predictions.json").read_text())]
    pairs = list(zip(answers, scenes, strict=True))
    correct = [a["label"] == ("spots" if s.labels[0] in (2, 3) else "lines") for a, s in pairs]
    assert np.mean(correct) > 0.75
    assert np.mean([compute_box_iou([a["box"]], s.instances[0].box) > 0.3 for a, s in pairs]) > 0.6
    results = load(run, question="What is the pattern called?")(paths)
    assert np.mean([r.found[0].label in CLASSES.names for r in results]) > 0.9
    for model, options, expected in (
        (run, (), "--question"),
        (run, ("--question", "Wie?"), "none of the words"),
        (probe, ("--question", "What?"), "for VQA"),
    ):
        assert expected in run_expecting_error(
            "predict", model, paths[0], "--out", tmp_path, *options
        )
