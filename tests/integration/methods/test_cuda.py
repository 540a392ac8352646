"""Tests that require a CUDA GPU."""

import json

import pytest
import torch

from benchmarks.common import write_photo
from tests.helpers.commands import (
    FEW_GLYPHS,
    MINIMAL_SCENES,
    SYNTHETIC_RECIPES,
    TINY,
    read_metrics,
    run_command,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

GPU_OPTIONS = ("--trainer.accelerator", "cuda", "--trainer.logger", "false")
FROM_SCRATCH = ("bagnet", "cam", "gcnet", "rcnn", "relation")


@pytest.mark.parametrize("recipe", SYNTHETIC_RECIPES)
def test_method_fits_on_gpu_and_matches_cpu_metrics(recipe, tmp_path):
    run, size_options = (
        tmp_path / "run",
        FEW_GLYPHS if recipe.endswith("glyphs") else ("--config", TINY),
    )
    random_init = ("--model.pretrained", "false") * (
        not recipe.startswith(("bag_of", *FROM_SCRATCH))
    )
    options = (*size_options, *random_init, *GPU_OPTIONS, "--data.workers", 2)
    run_command("fit", "--config", recipe, *options, "--run_dir", run)
    metrics = []
    for device in ("cuda", "cpu"):
        run_command("test", "--run_dir", run, "--trainer.accelerator", device)
        metrics.append(read_metrics(run))
    names = ("test/top1", "test/label_ap", "test/map", "test/accuracy")
    name = next(name for name in names if name in metrics[0])
    if not random_init:
        assert metrics[0][name] > 0.4
        assert metrics[0][name] == pytest.approx(metrics[1][name], abs=0.08)
    if not recipe.startswith(("relation", "vqa")):
        image_path = write_photo(tmp_path / "photo.jpg", 0)
        run_command("predict", run, image_path, "--out", tmp_path / "out", "--format", "coco")
        assert len(json.loads((tmp_path / "out/coco.json").read_text())["images"]) == 1


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("frozen", ["true", "false"])
def test_mixed_precision_maps_match_cpu_metrics(tmp_path, frozen, precision):
    run, options = tmp_path / "run", (*GPU_OPTIONS, "--model.frozen", frozen, "--data.views", 1)
    options += ("--trainer.precision", precision, "--trainer.max_epochs", 2)
    run_command("fit", *MINIMAL_SCENES, *options, "--run_dir", run)
    gpu_pxap = read_metrics(run)["val/pxap"]
    run_command(
        "validate", "--run_dir", run, "--trainer.accelerator", "cpu", "--trainer.precision", 32
    )
    assert read_metrics(run)["val/pxap"] == pytest.approx(gpu_pxap, abs=0.05)
