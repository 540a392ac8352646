"""Zero-shot classification: metrics, splits, attribute tables and prediction."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from datamodules import CUBAttributes, FolderAttributes
from heatbox.data.attributes import read_attributes
from heatbox.errors import HeatboxError
from heatbox.metrics.zero_shot import ZeroShotScores
from tests.helpers import fakes
from tests.helpers.commands import read_metrics, run_command, run_expecting_error, run_subprocess

COLORS = {f"paint {r}{g}{b}": (r, g, b) for r, g, b in product(range(3), repeat=3)}
UNSEEN = ["paint 012", "paint 120", "paint 201", "paint 221"]
FIT = (
    "fit", "--config", "relation/folder_zero_shot", "--model.backbone", "test_resnet",
    "--model.pretrained", "false", "--model.image_size", 32, "--model.relation_width", 64,
    "--data.test_classes", json.dumps(UNSEEN), "--data.epoch_images", 0, "--data.batch_size", 16,
    "--trainer.max_epochs", 4, "--model.lr", 0.01, "--trainer.logger", "false",
)  # fmt: skip


def write_table(path, names, header="class,red,green,blue", order=(0, 1, 2)):
    rows = (",".join([name, *(str(COLORS[name][c]) for c in order)]) for name in names)
    return fakes.write_lines(path, header, *rows)


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("paints"), np.random.default_rng(0)
    for name, levels in COLORS.items():
        (root / name).mkdir()
        for index in range(10):
            pixels = 30 + 95 * np.array(levels) + rng.integers(-20, 20, (8, 8, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    write_table(root / "attributes.csv", sorted(COLORS, reverse=True))
    return root


@pytest.fixture(scope="module")
def run(data_root, tmp_path_factory):
    run = tmp_path_factory.mktemp("zero_shot") / "run"
    data = ("--data.root", data_root, "--data.attributes", data_root / "attributes.csv")
    run_command(*FIT, *data, "--run_dir", run)
    run_command("test", "--run_dir", run)
    return run


@given(st.integers(0, 10_000), st.floats(-2, 2))
def test_scores_match_reference_implementation(seed, penalty):
    rng = np.random.default_rng(seed)
    labels = np.repeat([0, 1, 2, 4, 5], rng.integers(1, 9, 5))  # class 3 is validation's
    logits = rng.normal(size=(len(labels), 6)) + np.eye(6)[labels]

    def compute_accuracy(true_classes, candidates):
        adjusted = logits - penalty * (np.arange(6) < 3)
        predictions = np.array(candidates)[adjusted[:, candidates].argmax(1)]
        return np.mean([(predictions[labels == label] == label).mean() for label in true_classes])

    seen, unseen = (
        compute_accuracy(true_classes, [0, 1, 2, 4, 5]) for true_classes in ([0, 1, 2], [4, 5])
    )
    scores = ZeroShotScores(torch.tensor(logits), torch.tensor(labels), torch.arange(6) < 3)
    assert scores.compute_metrics(penalty) == pytest.approx(
        {
            "unseen_accuracy": compute_accuracy([4, 5], [4, 5]),
            "generalised_seen": seen,
            "generalised_unseen": unseen,
            "generalised_harmonic": 2 / (1 / seen + 1 / unseen) if seen and unseen else 0,
        }
    )
    best = scores.compute_metrics(scores.select_penalty())["generalised_harmonic"]
    assert best >= scores.compute_metrics(penalty)["generalised_harmonic"] - 1e-9


def test_unseen_classes_are_classified(run):
    assert read_metrics(run)["test/unseen_accuracy"] > 0.7
    assert read_metrics(run)["test/generalised_harmonic"] > 0.2
    assert (run / "pictures/test.jpg").exists()


def test_metrics_are_equal_on_two_ranks(run, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "run")
    run_subprocess("test", "--run_dir", run_copy, "--config", "overlays/ddp_cpu")
    assert read_metrics(run_copy) == read_metrics(run)


def test_splits_have_disjoint_images_and_unseen_classes(data_root):
    data = FolderAttributes(str(data_root), format="classes", test_classes=UNSEEN)
    splits = [data.catalog.samples(split) for split in ("train", "val", "test")]
    assert sorted(s.path for samples in splits for s in samples) == sorted(
        map(str, data_root.rglob("*.png"))
    )
    train, val, test = ({data.classes.names[s.labels[0]] for s in samples} for samples in splits)
    assert test - train == set(UNSEEN)
    assert len(val - train - test) == 5


def test_predict_accepts_attribute_columns_in_any_order(run, data_root, tmp_path):
    table_path = write_table(tmp_path / "new.csv", UNSEEN, "name,Blue,red,green", (2, 0, 1))
    queries = [data_root / name for name in UNSEEN]
    run_command(
        "predict", run, *queries, "--attributes", table_path, "--out", tmp_path, "--save", "none"
    )
    rows = json.loads((tmp_path / "predictions.json").read_text())
    accuracy = np.mean([row["objects"][0]["label"] in row["image"] for row in rows])
    assert accuracy == pytest.approx(read_metrics(run)["test/unseen_accuracy"], abs=0.03)
    write_table(table_path, UNSEEN, "name,blue,red,grain")
    message = run_expecting_error(
        "predict", run, *queries, "--attributes", table_path, "--out", tmp_path
    )
    assert "lacks the model's attribute 'green'" in message


def test_seen_class_is_rejected_as_unseen(run):
    assert "changed between seen and unseen" in run_expecting_error(
        "test", "--run_dir", run, "--data.test_classes", "0.5"
    )


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda text: text.replace("paint 110,1,1,0\n", ""), "no rows for the class 'paint 110'"),
        (lambda text: text.replace("110,1,1,0", '110,1,"1,200",0'), "thousands or decimals"),
        (lambda text: text + "mauve,1,0,1\n", "describes 'mauve', which has no images"),
        (lambda text: text + "Paint 000,1,0,1\n", "more than one row for 'Paint 000'"),
        (lambda text: text.replace("110,1,1,0", "110,1,,0"), "'paint 110': a value is missing"),
        (lambda text: text.replace("110,1,1,0", "110,1,1"), "'paint 110': it has 2 values"),
        (lambda text: text.replace("110,1,1,0", "110,1,1,nan"), "'paint 110': nan is not"),
    ],
)
def test_mismatched_attribute_table_is_rejected(change, expected, data_root, tmp_path):
    path = fakes.write_lines(tmp_path / "a.csv", change((data_root / "attributes.csv").read_text()))
    data = ("--data.root", data_root, "--data.attributes", path, "--data.format", "classes")
    assert expected in run_expecting_error(*FIT, *data, "--run_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "text",
    [
        "class,wings,size\nblue jay,1,0.5\ncat,0,2\n",
        "\ufeffMy animals;;\r\n\r\n;wings;size\r\nblue jay;1;0,5\r\n;;\r\ncat;0;2\r\n",
        "Animals, by size\nname\twings\tsize\t\nblue jay\tYes\t0.5\t\ncat\tno\t2\t\n",
        "Animals, by size\nname,wings,size\nblue jay,1,.5\ncat,0,2",
        ',0,1\n"blue jay",True,0.5\ncat,False,2.0\n',
        ",kind,wings,size\n0,blue jay,Y,0.5\n1,cat,N,2\n",
        '"wings","size"\n"blue jay",1,0.5\n"cat",0,2\n',
        "shape,x,y\nblue jay,1,0.5\ncat,0,2\n",
        "blue jay;1,0;0,5\ncat;0,0;2,0\n",
    ],
)
def test_attribute_table_formats_are_parsed(text, tmp_path):
    (tmp_path / "a.csv").write_text(text, newline="")
    attributes = read_attributes(tmp_path / "a.csv")
    assert (attributes.rows, attributes.values.tolist()) == (
        ("blue jay", "cat"),
        [[1, 0.5], [0, 2]],
    )


def test_cub_attribute_table_is_parsed(tmp_path):
    path = fakes.write_cub(tmp_path) / "attributes/class_attribute_labels_continuous.txt"
    fakes.write_lines(path, "0.0 1.5", "2 3", "4 5")
    fakes.write_lines(tmp_path / "attributes.txt", "1 has_bill::long", "2 has_wing::red")
    attributes = CUBAttributes(str(tmp_path)).read_default_table()
    assert (attributes.columns[1], attributes.values[2].tolist()) == ("has_wing::red", [4, 5])
    fakes.write_lines(path, "0.0 1.5", "2 3")
    with pytest.raises(HeatboxError, match="none for 'Crested Auklet'"):
        CUBAttributes(str(tmp_path)).read_default_table()
