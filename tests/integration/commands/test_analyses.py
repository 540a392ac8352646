import json
import re
from importlib import import_module
from inspect import signature

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from heatbox import load
from heatbox.analyses.inputs import AnalyzedModel
from heatbox.analyses.sensitivity import compute_attributions, copy_for_deeplift
from heatbox.data.synthetic.scenes import ScenesCatalog, draw_scene
from heatbox_cli.analysis.registry import ANALYSES
from tests.helpers import fakes
from tests.helpers.commands import (
    MINIMAL,
    TINY,
    read_metrics,
    read_wandb_records,
    require_download,
    run_command,
    run_expecting_error,
)


@pytest.fixture(scope="module")
def bagnet(tmp_path_factory):
    run = tmp_path_factory.mktemp("bagnet") / "run"
    options = ("--run_dir", run, "--trainer.logger", "false")
    run_command("fit", "--config", "bagnet/scenes", "--config", TINY, *options)
    run_command("test", "--run_dir", run)
    return run


def analyze_models(name, directory, *arguments):
    run_command("analyze", name, *arguments, "--out", directory)
    return json.loads((directory / f"{name}.json").read_text())


@pytest.mark.parametrize("name", ANALYSES)
def test_registry_options_match_function_parameters(name):
    analysis = ANALYSES[name]
    function = getattr(import_module(f"heatbox.analyses.{analysis.module}"), f"analyze_{name}")
    inputs, *parameters = signature(function).parameters.values()
    assert inputs.annotation.__name__ == ("RunInputs" if analysis.is_single_run else "ModelInputs")
    assert {p.name for p in parameters} == {option.parameter for option in analysis.options}


@pytest.mark.parametrize(
    "line", ["errors run --images 0", "evidence run --size x", "units --run_dir run --count 33"]
)
def test_count_option_rejects_invalid_value(line, capsys):
    with pytest.raises(SystemExit):
        run_command("analyze", *line.split())
    *_, flag, value = line.split()
    assert re.search(f"{flag}: must be a positive integer.*, got {value}", capsys.readouterr().err)


def test_attributions_sum_to_logit_change(bagnet, trained):
    scene = Image.fromarray(draw_scene(np.random.default_rng(0), [1])[0]).resize((64, 64))
    pixels = torch.from_numpy(np.array(scene)).permute(2, 0, 1).float()[None]
    for run in (bagnet, trained):
        network = load(run, "cpu").network
        model = AnalyzedModel("model", network, network.classes)
        change = float((model(pixels) - model(torch.full_like(pixels, 128)))[0, 1])
        maps = compute_attributions(copy_for_deeplift(model), pixels, 1, step_count=64)
        for name in ("integrated gradients", "DeepLIFT"):
            assert float(maps[name].sum()) == pytest.approx(change, rel=0.1)


def test_bagnet_is_additive_if_no_patch_spans_two_masks(bagnet, trained, tmp_path):
    result = analyze_models(
        "interaction", tmp_path, bagnet, trained, "--cells", 4, 16, "--images", 12
    )
    bagnet_values, cam_values = result["by_cell_side"].values()
    assert np.ptp(bagnet_values["16"]["joint"]) > 0.1
    assert 10 * bagnet_values["16"]["mean_gap"] < min(
        bagnet_values["4"]["mean_gap"], cam_values["16"]["mean_gap"]
    )
    assert bagnet_values["16"]["correlation"] == pytest.approx(1)
    assert Image.open(tmp_path / "interaction.png").width > 400
    logged = {key for record in read_wandb_records(tmp_path, "history") for key in record["item"]}
    assert {"interaction/table.nrows", "interaction/chart1_table.nrows"} <= logged


def test_errors_and_scrambling_match_test_accuracy(bagnet, trained, tmp_path):
    errors = analyze_models("errors", tmp_path, "--run_dir", bagnet, "--run_dir", trained)
    torch.save(timm.create_model("vgg11").state_dict(), tmp_path / "vgg.pth")
    vgg = ("--vgg", "vgg11", "--vgg_weights", tmp_path / "vgg.pth", "--steps", 2, "--images", 2)
    assert "texture" in analyze_models("scrambling", tmp_path, bagnet, *vgg)["top1"][str(bagnet)]
    scrambled = analyze_models(
        "scrambling", tmp_path, bagnet, trained, "--steps", 0, "--images", 99, "--tiles", 2, 32
    )
    for run in (bagnet, trained):
        top1, by_kind = read_metrics(run)["test/top1"], scrambled["top1"][str(run)]
        assert np.average(errors["accuracy"][str(run)], weights=[7] * 5 + [6]) == pytest.approx(
            top1, abs=0.03
        )
        assert by_kind["original"] == pytest.approx(top1, abs=0.1)
        assert by_kind["2x2 tiles"] > by_kind["32x32 tiles"] + 0.2


def test_masking_by_evidence_lowers_probability_more_than_random_masking(bagnet, trained, tmp_path):
    result = analyze_models(
        "sensitivity", tmp_path, bagnet, trained, "--images", 12, "--share", 0.25
    )
    assert result["cells_masked"][::5] == [0, 16]
    for curves in result["probability"].values():
        assert len(curves) == 5
        assert curves[f"evidence of {bagnet}"][-1] < curves["random"][-1] - 0.15


def test_top_patches_overlap_their_objects(bagnet, tmp_path):
    result = analyze_models("patches", tmp_path, bagnet, "--count", 2)["patches"][str(bagnet)]
    scenes = ScenesCatalog({"test": 41})
    samples, hits = {sample.id: sample for sample in scenes.samples("test")}, []
    for label, name in enumerate(scenes.classes.names):
        assert all(samples[patch["image"]].labels != (label,) for patch in result[name]["other"])
        for patch in result[name]["own"]:
            mask = np.asarray(Image.open(samples[patch["image"]].mask).resize((64, 64), 0))
            x0, y0, x1, y1 = patch["box"]
            hits.append((mask[y0:y1, x0:x1] == label + 1).mean())
    assert np.mean(hits) > 0.6
    analyze_models("evidence", tmp_path, bagnet, "--images", 2)
    assert {"patches_model1.jpg", "evidence_images.jpg"} <= {p.name for p in tmp_path.iterdir()}


def test_timm_classifier_is_analyzed_on_imagenet(tmp_path):
    require_download("resnet18.a1_in1k")
    root = fakes.write_imagenet(tmp_path / "imagenet", "sorted", "mapping")
    data = ("--data.root", root, "--images", 1, "--steps", 2)
    result = analyze_models("sensitivity", tmp_path, "resnet18.a1_in1k", *data)
    assert result["cells_masked"][-1] == 100
    assert len(result["probability"]["resnet18.a1_in1k"]) == 4


def test_invalid_inputs_are_rejected_without_output(bagnet, trained, tmp_path):
    for arguments, expected in (
        (("errors", bagnet), "2 models or more, got 1"),
        (("evidence", trained), "needs a BagNet"),
        (("interaction", bagnet, "--cells", 40), "from 2 to 21 pixels, got [40]"),
        (("patches", bagnet, "--data.max_objects", 2), "multi-label"),
        (("patches", "resnet18", "--config", "relation/glyphs"), "fixed classes, got Glyphs"),
        (("scrambling", bagnet, "--tiles", 33), "nearly divide 64, got 33"),
        (("patches", bagnet, "--trainer.logger", "false"), "got --trainer.logger"),
    ):
        assert expected in run_expecting_error("analyze", *arguments, "--out", tmp_path)
    assert not list(tmp_path.iterdir())


def test_gcnet_is_analyzed_through_its_classifier_on_its_own_val_split(tmp_path):
    data = ("--data.root", fakes.write_cub(tmp_path), "--data.val_fraction", 0.3)
    common = (*MINIMAL, *data, "--trainer.logger", "false")
    cam, gcnet = tmp_path / "cam", tmp_path / "gcnet"
    run_command("fit", "--config", "cam/cub_quick", *common, "--run_dir", cam)
    model = ("--model.classifier", cam, "--model.image_size", 64, "--model.generator", "analytic")
    run_command("fit", "--config", "gcnet/cub_quick", *common, *model, "--run_dir", gcnet)
    result = analyze_models("interaction", tmp_path, gcnet, cam, "--split", "val")
    actual, expected = (values["8"]["joint"] for values in result["by_cell_side"].values())
    assert actual == pytest.approx(expected, rel=0.01, abs=1e-6)
    other_split = ("--split", "val", "--data.split_seed", 1, "--out", tmp_path)
    assert "training images" in run_expecting_error("analyze", "errors", gcnet, cam, *other_split)
