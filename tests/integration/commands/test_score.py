import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from heatbox.maps import scale_boxes
from heatbox.protocol.contours import compute_iou_per_threshold, find_contour_boxes
from heatbox.protocol.map_files import read_map, read_metadata
from heatbox.scoring import score_maps
from heatbox.utils import process
from tests.helpers import oracles
from tests.helpers.commands import (
    SHARED_DIRECTORY,
    read_metrics,
    requires_shared_data,
    run_command,
    run_expecting_error,
)
from tests.helpers.fakes import write_lines


def get_directory_options(root, *names):
    return [
        argument for name in ("maps", "metadata", *names) for argument in (f"--{name}", root / name)
    ]


@pytest.fixture
def run_score(capsys):
    def run(root, *names):
        capsys.readouterr()
        run_command("score", *get_directory_options(root, *names))
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def saved_maps(tmp_path):
    """Write two heatmaps of one square, which matches the box of the first image only."""
    scores = np.zeros((224, 224))
    scores[56:112, 56:112] = 1
    write_lines(tmp_path / "metadata/image_ids.txt", "a/1.jpg", "a/2.jpg")
    write_lines(tmp_path / "metadata/image_sizes.txt", "a/1.jpg,400,200", "a/2.jpg,400,200")
    write_lines(
        tmp_path / "metadata/localization.txt", "a/1.jpg,100,50,200,100", "a/2.jpg,0,0,50,50"
    )
    (tmp_path / "maps/a").mkdir(parents=True)
    for name in ("1.jpg", "2.jpg"):
        np.save(tmp_path / "maps/a" / f"{name}.npy", scores)
    return tmp_path


@requires_shared_data
@pytest.mark.parametrize(("name", "extra"), [("box_accuracy", ()), ("pixel_ap", ("masks",))])
def test_scores_match_golden_values(run_score, name, extra):
    root = SHARED_DIRECTORY / "golden" / name
    expected, scores = json.loads((root / "expected.json").read_text()), run_score(root, *extra)
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-14)


@requires_shared_data
def test_iou_per_threshold_matches_golden_values():
    root = SHARED_DIRECTORY / "golden/box_accuracy"
    expected = np.load(root / "best_iou_per_cut.npz")
    for index, entry in enumerate(read_metadata(root / "metadata", with_masks=False)):
        true_boxes = scale_boxes(entry.boxes, entry.size).astype(np.int64)
        ious = compute_iou_per_threshold(
            find_contour_boxes(read_map(root / "maps", entry.id).levels), true_boxes
        )
        for version, actual in zip(("v1", "v2"), ious, strict=True):
            assert np.array_equal(actual.astype(expected[version].dtype), expected[version][index])


def test_scores_of_saved_maps_match_run_metrics(trained, run_score):
    scores = run_score(trained / "test", "masks")
    assert len(scores) == 6
    assert scores == {name: read_metrics(trained)[f"test/{name}"] for name in scores}


def test_run_metrics_match_naive_protocol(trained):
    rows = [
        line.split(",") for line in (trained / "test/metadata/localization.txt").read_text().split()
    ]
    ious = []
    for key, *box in rows:
        true_boxes = [
            int(int(value) * 224 / side) for value, side in zip(box, (160, 128) * 2, strict=True)
        ]
        ious.append(
            oracles.compute_best_ious(np.load(trained / "test/maps" / f"{key}.npy"), [true_boxes])[
                :, 0
            ]
        )
    curve, results = (np.array(ious) >= 0.5).mean(0), read_metrics(trained)
    assert results["test/threshold"] == results["val/threshold"]
    assert results["test/max_box_acc"] == curve.max()
    assert results["test/gt_known_loc"] == curve[round(results["val/threshold"] * 1000)]


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";") + ";;\n",
        lambda text: text.replace(",", "\t").replace("\n", "\n\n"),
        lambda text: "Boxes, as of March 2027\n\nid,x,y\n" + text.replace(",", ", "),
        lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    ],
)
def test_score_accepts_metadata_dialects(saved_maps, run_score, reformat):
    for name in ("image_sizes.txt", "localization.txt"):
        path = saved_maps / "metadata" / name
        path.write_bytes(reformat(path.read_text()).encode())
    assert run_score(saved_maps)["max_box_acc"] == 0.5


@pytest.mark.parametrize("kind", ["png", "png16", "rgb", "small", "logits", "float32"])
def test_score_accepts_other_map_formats(saved_maps, run_score, kind):
    path = saved_maps / "maps/a/1.jpg.npy"
    scores = np.load(path)
    path.unlink()
    if kind in ("png", "png16", "rgb"):
        dtype = np.uint16 if kind == "png16" else np.uint8
        image = Image.fromarray((scores * np.iinfo(dtype).max).astype(dtype))
        (image.convert("RGB") if kind == "rgb" else image).save(saved_maps / "maps/a/1.png")
    else:
        arrays = {
            "small": scores[::8, ::8],
            "logits": scores * 9 - 4,
            "float32": scores.astype("f"),
        }
        np.save(path, arrays[kind])
    assert run_score(saved_maps)["max_box_acc"] == 0.5


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "maps/a/2.jpg.npy").unlink(), "no map a/2.jpg.npy"),
        (lambda root: write_lines(root / "maps/a/2.jpg.npy", "text"), "2.jpg.npy"),
        (lambda root: np.save(root / "maps/a/2.jpg.npy", np.full((9, 9), np.nan)), "NaN"),
        (lambda root: np.save(root / "maps/a/2.jpg.npy", np.zeros((9, 9, 3))), "2-D"),
        (lambda root: shutil.rmtree(root / "metadata"), "image_sizes.txt"),
        (lambda root: write_lines(root / "metadata/image_ids.txt"), "lists no image"),
        (
            lambda root: write_lines(root / "metadata/localization.txt", "a/l.jpg,1,2,3,4"),
            "a/l.jpg",
        ),
        (lambda root: write_lines(root / "metadata/localization.txt", "a/1.jpg,1,2,x,4"), "line 1"),
        (
            lambda root: write_lines(root / "metadata/localization.txt", "a/1.jpg,1,2,3,4"),
            "no row for a/2.jpg",
        ),
        (
            lambda root: write_lines(root / "metadata/localization.txt", "a/1.jpg,9,2,3,4"),
            "ends before",
        ),
        (lambda root: write_lines(root / "metadata/localization.txt", "a/1.jpg,m.png,"), "--masks"),
    ],
)
def test_score_error_names_invalid_input(saved_maps, corrupt, message):
    corrupt(saved_maps)
    assert message in run_expecting_error("score", *get_directory_options(saved_maps))


def test_allocator_is_configured_by_command_but_not_by_library(saved_maps, run_score, monkeypatch):
    monkeypatch.setattr(process, "configure_allocator", configure_allocator := Mock())
    score_maps(saved_maps / "maps", saved_maps / "metadata")
    configure_allocator.assert_not_called()
    run_score(saved_maps)
    configure_allocator.assert_called_once()
