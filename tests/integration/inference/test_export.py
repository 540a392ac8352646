"""`predict --format` and `--labels_from`, checked with third-party readers."""

import shutil

import numpy as np
import pytest
import torch
import yaml
from pycocotools.coco import COCO
from torchvision.datasets import VOCDetection
from torchvision.datasets.voc import ET_parse
from torchvision.ops import box_convert

from heatbox import load
from heatbox.data.datasets.directory import DirectoryCatalog
from heatbox.data.synthetic.scenes import ScenesCatalog
from tests.helpers.commands import run_command, run_expecting_error, snapshot_directory
from tests.helpers.fakes import write_lines, write_random_image
from tests.helpers.predicting import read_predictions

IMAGE_NAMES = ["bars/a.jpg", "bars/a.png", "dots/a.jpg", "dots/deep/<ö> & b.PNG"]


@pytest.fixture
def image_directory(tmp_path):
    for seed, name in enumerate(IMAGE_NAMES):
        write_random_image(tmp_path / "photos" / name, size=(90 + 20 * seed, 70), seed=seed)
    return tmp_path / "photos"


def run_predict(run, image_directory, *options):
    output_directory = image_directory.parent / "out"
    run_command(
        "predict", run, image_directory, "--out", output_directory, "--save", "none", *options
    )
    return output_directory, read_predictions(output_directory)


def test_exports_match_predictions_in_third_party_readers(trained, image_directory):
    output_directory, entries = run_predict(
        trained, image_directory, "--format", "coco,VOC,yolo", "--top", 2
    )
    coco = COCO(output_directory / "coco.json")
    assert len(coco.loadRes(coco.dataset["annotations"]).anns) == 8
    names = yaml.safe_load((output_directory / "yolo/data.yaml").read_text())["names"]
    assert list(names.values()) == (output_directory / "yolo/classes.txt").read_text().splitlines()
    stems = ["bars/a", "bars/a.png", "dots/a", "dots/deep/<ö> & b"]
    for image, stem, entry in zip(coco.imgs.values(), stems, entries, strict=True):
        labels, scores, boxes = zip(*(item.values() for item in entry["objects"]), strict=True)
        size = [entry["width"], entry["height"]]
        assert str(image_directory / image["file_name"]) == entry["image"]
        items = coco.imgToAnns[image["id"]]
        assert [(coco.cats[a["category_id"]]["name"], a["score"]) for a in items] == [
            *zip(labels, scores, strict=True)
        ]
        corners = box_convert(torch.tensor([a["bbox"] for a in items]), "xywh", "xyxy")
        np.testing.assert_allclose(corners, boxes, atol=0.01)

        voc = VOCDetection.parse_voc_xml(ET_parse(output_directory / f"voc/{stem}.xml").getroot())[
            "annotation"
        ]
        assert [int(voc["size"][side]) for side in ("width", "height")] == size
        assert [(o["name"], float(o["score"])) for o in voc["object"]] == [
            *zip(labels, scores, strict=True)
        ]
        corners = np.array([[*map(int, o["bndbox"].values())] for o in voc["object"]])
        np.testing.assert_allclose(corners - (1, 1, 0, 0), boxes, atol=0.51)

        rows = np.loadtxt(output_directory / f"yolo/labels/{stem}.txt")
        assert tuple(names[label] for label in rows[:, 0]) == labels
        corners = box_convert(torch.tensor(rows[:, 1:5] * (size * 2)), "cxcywh", "xyxy")
        np.testing.assert_allclose(corners, boxes, atol=0.01)
        np.testing.assert_allclose(rows[:, 5], scores)


@pytest.mark.parametrize("export", ["coco.json", "voc", "yolo"])
def test_export_loads_as_training_dataset(trained, image_directory, export):
    output_directory, entries = run_predict(
        trained, image_directory, "--format", export.split(".")[0], "--no_scores"
    )
    annotations = DirectoryCatalog(image_directory, output_directory / export).objects
    assert {
        str(image): [annotation.name for annotation in items]
        for image, items in annotations.items()
    } == {entry["image"]: [entry["objects"][0]["label"]] for entry in entries}
    assert all(
        len(path.read_text().split()) == 5 for path in output_directory.glob("yolo/labels/*/*.txt")
    )


def test_known_labels_are_localized(trained, image_directory):
    def predict_labels(*options):
        return [
            [o["label"] for o in e["objects"]]
            for e in run_predict(trained, image_directory, *options)[1]
        ]

    assert predict_labels("--label", "Zigzag") == [["zigzag"]] * 4
    assert predict_labels("--labels_from", "folders") == [["bars"], ["bars"], ["dots"], ["dots"]]
    table = write_lines(
        image_directory.parent / "known.csv", *(f"{name},checks;lattice" for name in IMAGE_NAMES)
    )
    assert [sorted(pair) for pair in predict_labels("--labels_from", table)] == [
        ["checks", "lattice"]
    ] * 4
    arguments = ("predict", trained, image_directory, "--out", image_directory.parent / "other")
    assert "Did you mean zigzag" in run_expecting_error(*arguments, "--label", "zigzg")
    write_random_image(image_directory / "unsorted/c.jpg")
    assert "c.jpg is not in a directory" in run_expecting_error(
        *arguments, "--labels_from", "folders"
    )

    scene, predictor = ScenesCatalog({"test": 1}).samples("test")[0], load(trained)
    predictor.top = 6
    for item in predictor(scene.path).objects:
        assert predictor(scene.path, label=item.label).objects[0].box == item.box


def test_export_preserves_user_files(trained, image_directory):
    output_directory, _ = run_predict(trained, image_directory, "--format", "coco,voc")
    (image_directory / IMAGE_NAMES[0]).unlink()
    run_predict(trained, image_directory, "--format", "coco,voc")
    assert len(list(output_directory.glob("voc/**/*.xml"))) == 3

    arguments = ("predict", trained, image_directory, "--out", output_directory, "--save", "none")
    before = snapshot_directory(output_directory)
    corrupt_image = write_lines(image_directory / "bars/0.jpg", "text")
    assert "0.jpg" in run_expecting_error(*arguments, "--format", "coco,voc")
    assert before.items() <= snapshot_directory(output_directory).items()
    assert len(COCO(output_directory / "coco.partial.json").imgs) == 3
    corrupt_image.unlink()

    run_predict(trained, image_directory, "--format", "yolo")
    shutil.copytree(image_directory, output_directory / "yolo/images")  # as YOLO training requires
    for edited_path in (output_directory / "voc/dots/a.xml", output_directory / "coco.json"):
        edited_path.write_text(edited_path.read_text().replace("1", "2"))
    before = snapshot_directory(output_directory)
    for name in ("voc", "coco", "yolo"):
        assert "choose another --out" in run_expecting_error(*arguments, "--format", name)
    assert snapshot_directory(output_directory) == before


def test_dataset_ignores_outputs_inside_its_root(trained, image_directory):
    before = DirectoryCatalog(image_directory).objects
    shutil.copytree(trained, image_directory / "run")
    run_command(
        "predict",
        trained,
        image_directory,
        "--out",
        image_directory / "bars",
        "--format",
        "coco,voc,yolo",
    )
    assert DirectoryCatalog(image_directory).objects == before
    assert len(COCO(image_directory / "bars/coco.json").imgs) == len(IMAGE_NAMES)


def test_labels_from_applies_to_subdirectory(trained, image_directory):
    table = write_lines(
        image_directory / "labels.csv", *(f"{name},{name[:4]}" for name in IMAGE_NAMES)
    )
    _, entries = run_predict(trained, image_directory / "dots", "--labels_from", table)
    assert [[item["label"] for item in entry["objects"]] for entry in entries] == [["dots"]] * 2


def test_overlong_output_name_fails_only_that_image(trained, image_directory, tmp_path):
    write_random_image(image_directory / f"{'n' * 250}.jpg")
    assert "too long" in run_expecting_error(
        "predict", trained, image_directory, "--out", tmp_path / "out"
    )
    assert len(read_predictions(tmp_path / "out")) == len(IMAGE_NAMES)
