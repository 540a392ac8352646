"""The contract of every method. It covers each recipe named METHOD/scenes or METHOD/glyphs."""

import shutil
import signal

import pytest

from heatbox.checkpoint.factory import load_network
from heatbox.networks import CamNetwork, SerializableModule
from heatbox.records import Classes
from heatbox.transforms.augmentation import Augmentation
from heatbox_cli.config.recipes import list_recipes, list_shipped_configs
from heatbox_cli.runs.run_directory import RunDirectory
from heatbox_cli.training.lightning_cli import HeatboxCLI
from heatbox_cli.training.stages import plan_stages
from tests.helpers.commands import (
    DINO,
    FEW_GLYPHS,
    MOBILENET,
    SYNTHETIC_RECIPES,
    TINY,
    assert_same_weights,
    interrupt_fit,
    read_metrics,
    read_wandb_records,
    require_download,
    run_command,
    run_subprocess,
)

RECIPES = list_recipes()


@pytest.fixture(scope="module", params=SYNTHETIC_RECIPES)
def command(request):
    if request.param.startswith("affinity/"):
        require_download(DINO)
    if request.param.startswith(("probe/", "concept/", "vqa/")):
        require_download(MOBILENET)
    size_options = FEW_GLYPHS if request.param.endswith("/glyphs") else ("--config", TINY)
    return "fit", "--config", request.param, *size_options, "--trainer.accelerator", "cpu"


@pytest.fixture(scope="module")
def run(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("contract") / "run"
    run_command(*command, "--run_dir", run)
    run_command("test", "--run_dir", run, "--trainer.accelerator", "cpu")
    return run


def test_every_method_has_synthetic_recipe():
    assert {name.split("/")[0] for name in SYNTHETIC_RECIPES} == {
        name.split("/")[0] for name in RECIPES
    }


def test_method_learns(run):
    metrics = read_metrics(run)
    if "test/accuracy" in metrics:
        assert metrics["test/accuracy_20way_5shot"] > metrics["test/accuracy_20way_1shot"] > 0.6
        return
    if "test/map" in metrics:
        assert metrics["test/map"] > 0.45
        return
    chance = 1 / len(load_network(run).classes)
    assert (
        metrics["test/top1"] > chance + 0.3
        if "test/top1" in metrics
        else metrics["test/label_ap"] > 0.6
    )
    assert metrics["test/gt_known_loc"] > metrics["test/centre_max_box_acc"] + 0.3


def test_reloaded_checkpoint_reproduces_validation_metrics(run):
    reloaded = {key: value for key, value in read_metrics(run).items() if key.startswith("val/")}
    assert any(reloaded.items() <= row.items() for row in RunDirectory(run).curves)


def test_resumed_fit_reproduces_weights(command, run, tmp_path):
    interrupt_fit([*command, "--run_dir", tmp_path], tmp_path, signal.SIGKILL)
    run_command(*command, "--run_dir", tmp_path)
    assert_same_weights(tmp_path, run)


def test_two_ranks_reproduce_test_metrics(run, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "run")
    (run_copy / "metrics.json").unlink()
    run_subprocess("test", "--run_dir", run_copy, "--config", "overlays/ddp_cpu")
    assert read_metrics(run_copy) == {
        k: v for k, v in read_metrics(run).items() if k.startswith("test/")
    }


def test_method_logs_visualizations(run):
    logged_keys = {key for record in read_wandb_records(run, "history") for key in record["item"]}
    assert {"val/pictures.filenames", "test/pictures.filenames"} <= logged_keys
    assert {"val_epoch000.jpg", "test.jpg"} <= {path.name for path in (run / "pictures").iterdir()}


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_builds_stages_network_and_augmentation(name, tmp_path):
    def build_network(cli):
        if not hasattr(cli.model, "build_network"):
            return cli.model.network
        for stage in plan_stages(cli, RunDirectory(tmp_path)):
            cli.model.receive(stage.name, build_network(stage.cli))
        cli.model._vocabulary = ["what"]  # VQA would read its vocabulary from the data
        network = cli.model.build_network(Classes(("a", "b"), ("a", "b")), pretrained=False)
        size, data = network.preprocessing.size, cli.datamodule
        assert Augmentation(size, data.zoom, data.augment).source_size >= size
        if network.search:
            network.head.is_tuned.fill_(True)
        return network

    cli = HeatboxCLI("fit", ["--config", str(list_shipped_configs()[name])])
    cli.build(RunDirectory(tmp_path))
    if classifier_name := cli.model.hparams.get("classifier"):  # avoids the download
        options = {"pretrained": False, "image_size": 32}
        cli.model.receive(
            "classifier", CamNetwork(Classes(("a", "b"), ("a", "b")), classifier_name, **options)
        )
    assert isinstance(build_network(cli), SerializableModule)


@pytest.mark.parametrize(
    "name", [name for name in list_shipped_configs() if name.startswith("overlays/")]
)
def test_overlay_builds(name, tmp_path):
    config_paths = (list_shipped_configs()[SYNTHETIC_RECIPES[0]], list_shipped_configs()[name])
    cli = HeatboxCLI("fit", [f"--config={path}" for path in config_paths])
    if name not in ("overlays/torchrun", "overlays/slurm"):  # test_distributed.py launches these
        cli.build(RunDirectory(tmp_path))
    assert cli.resolved != HeatboxCLI("fit", [f"--config={config_paths[0]}"]).resolved
