"""`fit`, `validate` and `test` on a run directory: outputs, errors and reference results."""

import json
import shutil
import sys

import pytest
import timm
import torch
import yaml
from PIL import Image
from pytorch_lightning import Trainer
from torchvision.transforms.functional import normalize, to_tensor

from datamodules import Scenes
from heatbox import load
from heatbox.data.datasets.cub import CUBCatalog
from heatbox.networks.backbone import Backbone
from lightning_modules import CAM
from tests.helpers import fakes
from tests.helpers.commands import (
    MINIMAL,
    MINIMAL_SCENES,
    ROOT,
    read_metrics,
    read_wandb_records,
    read_weights,
    run_command,
    run_expecting_error,
    run_subprocess,
    snapshot_directory,
)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def test_wandb_logs_config_curves_and_boxes_of_same_images_each_epoch(trained):
    config = yaml.safe_load((trained / "config.yaml").read_text())
    run_records = read_wandb_records(trained, "run")
    assert len({record["run_id"] for record in run_records}) == 1
    assert run_records[0]["config"]["update"]["model.lr"] == config["model"]["init_args"]["lr"]
    rows = [record["item"] for record in read_wandb_records(trained, "history")]
    epochs = config["trainer"]["max_epochs"]
    assert sum("val/max_box_acc" in row for row in rows) == epochs
    assert [row["test/top1"] for row in rows if "test/top1" in row] == [
        pytest.approx(read_metrics(trained)["test/top1"])
    ]
    image_rows = [row for row in rows if "val/pictures.count" in row]
    assert len(image_rows) == len(list((trained / "pictures").glob("val_epoch*.jpg"))) == epochs
    files = min((trained / "wandb").glob("offline-run-*")) / "files"
    ground_truth_digests = [
        [boxes["true"]["sha256"] for boxes in row["val/pictures.all_boxes"]] for row in image_rows
    ]
    assert ground_truth_digests == [ground_truth_digests[0]] * epochs
    image = Image.open(files / image_rows[-1]["val/pictures.filenames"][0])
    assert image.convert("L").getextrema()[1] > 128
    boxes = json.loads(
        (files / image_rows[-1]["val/pictures.all_boxes"][0]["true"]["path"]).read_text()
    )
    x0, y0, x1, y1 = get_first_validation_box(config)
    assert boxes["box_data"][0]["domain"] == "pixel"
    assert boxes["box_data"][0]["position"] == pytest.approx(
        {"minX": x0 * 1.4, "minY": y0 * 1.75, "maxX": x1 * 1.4, "maxY": y1 * 1.75}
    )


def get_first_validation_box(config):
    return Scenes(**config["data"]["init_args"]).catalog.samples("val")[0].instances[0].box


def test_reevaluation_replaces_one_split_and_appends_history(trained, run, capsys):
    before = read_metrics(shutil.copytree(trained, run))
    run_command("test", "--run_dir", run, "--model.threshold", "paper")
    assert "max_box_acc" in capsys.readouterr().out
    after = read_metrics(run)
    assert after["test/threshold"] == 0.2 != before["test/threshold"]
    assert after["test/max_box_acc"] == before["test/max_box_acc"]
    assert all(after[key] == before[key] for key in before if key.startswith("val/"))
    history = [
        json.loads(line) for line in (run / "metrics_history.jsonl").read_text().splitlines()
    ]
    assert [entry["config"]["model"]["init_args"]["threshold"] for entry in history[-2:]] == [
        "validation",
        "paper",
    ]
    assert history[-2]["metrics"].items() <= before.items()


def test_changed_map_option_reselects_threshold_on_validation_split(trained, run):
    shutil.copytree(trained, run)
    options = ("--run_dir", run, "--model.positive_weights", "false", "--trainer.logger", "false")
    run_command("test", *options)
    run_command("validate", *options)
    metrics = read_metrics(run)
    assert (
        metrics["test/threshold"]
        == metrics["val/threshold"]
        != read_metrics(trained)["val/threshold"]
    )


def test_failed_and_dry_commands_leave_run_unchanged(trained, run, tmp_path):
    before = snapshot_directory(shutil.copytree(trained, run))
    cub = ("--data", "datamodules.CUB", "--data.root", fakes.write_cub(tmp_path))
    assert "different run" in run_expecting_error("fit", *MINIMAL_SCENES, "--run_dir", run)
    assert "6 single-label classes and the data 3" in run_expecting_error(
        "test", "--run_dir", run, *cub
    )
    assert "trained with cut 2" in run_expecting_error("test", "--run_dir", run, "--model.cut", 1)
    assert "colour" in run_expecting_error("test", "--run_dir", run, "--model.colour", 1)
    run_command("fit", "--config", run / "config.yaml", "--run_dir", run)
    run_command("fit", *MINIMAL_SCENES, "--trainer.fast_dev_run", "true", "--run_dir", run)
    run_command("test", "--run_dir", run, "--trainer.fast_dev_run", "true", "--save", "maps")
    assert snapshot_directory(run) == before


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((), "--config RECIPE"),
        (("--config", "cam/cubb"), "Did you mean cam/cub?"),
        (("--config", "cam/cub"), "--data.root"),
        (("--config", "cam/cub", "--data.root", "nowhere"), "nowhere does not exist"),
        (("--config", "cam/imagenet", "--data.root", ROOT / "docs"), "LOC_val_solution.csv"),
        (("--config", "cam/scenes", "--model.lrr", "1"), "lrr"),
        (("--config", "cam/scenes", "--epochs", "1"), "--epochs"),
        (("--config", "cam/scenes", "--model.pooling", "mean"), "mean"),
        (("--config", "cam/scenes", "--model.threshold", "20"), "below 1"),
        (("--config", "cam/scenes", "--data.batch_size", "0"), "batch_size"),
        (("--config", "cam/scenes", "--trainer.precision", "12"), "precision"),
        (("--config", ROOT / "LICENSE"), "LICENSE"),
    ],
)
def test_invalid_arguments_are_reported_before_run_directory_exists(
    run, arguments, expected_message
):
    assert expected_message in run_expecting_error("fit", *arguments, "--run_dir", run)
    assert not run.exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_corrupt_image_is_reported_and_fit_succeeds_after_repair(tmp_path, run, workers):
    root = fakes.write_cub(tmp_path)
    command = ("fit", "--config", "cam/cub", *MINIMAL, "--data.root", root, "--run_dir", run)
    command += ("--data.workers", workers)
    image = root / "images/002.Blue_Jay/bird 3.jpg"
    for path in root.glob("images/*/bird 1?.jpg"):  # `fit` must not read test images
        path.unlink()
    image.write_bytes(image.read_bytes()[:700])
    assert "bird 3.jpg" in run_expecting_error(*command)
    fakes.write_random_image(image)
    run_command(*command)
    assert "bird 10.jpg: No such file" in run_expecting_error("test", "--run_dir", run)
    assert not any(key.startswith("test/") for key in read_metrics(run))


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [(["--help"], "cam/cub_quick"), (["--data.help", "datamodules.CUB"], "--data.views")],
)
def test_help_requires_no_recipe(arguments, expected_text, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command("fit", *arguments)
    assert expected_text in capsys.readouterr().out


def test_fit_rejects_foreign_directory(run):
    fakes.write_lines(run / "config.yaml", "mine: 1")
    assert "not from heatbox" in run_expecting_error("fit", *MINIMAL_SCENES, "--run_dir", run)


def test_saving_maps_preserves_user_files(trained, run):
    user_file = fakes.write_lines(shutil.copytree(trained, run) / "test/notes.txt", "notes")
    assert "not heatbox's" in run_expecting_error("test", "--run_dir", run, "--save", "maps")
    assert user_file.exists()


def test_ckpt_path_applies_its_own_options_without_batch_limits(tmp_path):
    first_run, second_run = tmp_path / "first", tmp_path / "second"
    run_command("fit", *MINIMAL_SCENES, "--trainer.limit_test_batches", 1, "--run_dir", first_run)
    run_command(
        "fit",
        *MINIMAL_SCENES,
        "--model.pooling",
        "max",
        "--model.image_size",
        64,
        "--run_dir",
        second_run,
    )
    run_command("test", "--run_dir", second_run)
    run_command("test", "--run_dir", first_run, "--ckpt_path", second_run / "checkpoints/best.ckpt")
    assert read_metrics(first_run)["test/pxap"] == read_metrics(second_run)["test/pxap"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--trainer.val_check_interval", 100), "val_check_interval"),
        (("--trainer.limit_val_batches", 0.1), "limit_val_batches"),
        (("--trainer.precision", "bf16-true"), "bf16-mixed"),
        (("--trainer.default_root_dir", "elsewhere"), "--run_dir"),
        (("--model.dropout", 2), "dropout"),
        (("--model.cut", 0, "--data.batch_size", 1), "batch_size"),
        (("--data.augment", "{RandomCrop: {height: 99, width: 99}}"), "augment"),
        (("--checkpoints.monitor", "val/top2"), "val/top1"),
    ],
)
def test_unsupported_option_is_reported(run, options, expected_message):
    assert expected_message in run_expecting_error(
        "fit", *MINIMAL_SCENES, *options, "--run_dir", run
    )


def test_fit_without_run_dir_creates_new_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        run_command("fit", *MINIMAL_SCENES)
    first, second = sorted((tmp_path / "runs").iterdir())
    assert read_metrics(first) == read_metrics(second)
    torch.testing.assert_close(read_weights(first), read_weights(second), atol=0, rtol=0)


def test_voc_run_is_multilabel_and_resolves_relative_root(tmp_path, run, monkeypatch):
    fakes.write_voc(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    run_command(
        "fit", "--config", "cam/voc_quick", *MINIMAL, "--data.root", "data", "--run_dir", run
    )
    monkeypatch.chdir(run)
    run_command("test", "--run_dir", ".", "--save", "maps")
    assert {"test/label_ap", "test/gt_known_loc", "test/pxap"} <= set(read_metrics(run))
    assert "test/top1" not in read_metrics(run)
    assert len((run / "test/metadata/image_ids.txt").read_text().split()) == 6


def test_run_without_boxes_uses_paper_threshold(tmp_path, run):
    root = fakes.write_cub(tmp_path)
    (root / "bounding_boxes.txt").unlink()
    run_command("fit", "--config", "cam/cub_quick", *MINIMAL, "--data.root", root, "--run_dir", run)
    assert set(read_metrics(run)) == {"val/top1", "val/top5"}
    assert (load(run).rule.threshold, load(run).rule.relative_to) == (0.2, "peak")


def test_pretrained_classifier_run_needs_no_training_images_or_weights_file(tmp_path, run):
    root = fakes.write_imagenet(tmp_path / "data", "kaggle", "mapping", "csv")
    weights_path = tmp_path / "pretrained.pth"
    state = timm.create_model("test_resnet").state_dict()
    state["fc.bias"][217] = 100  # English springer, the second of the data's three classes
    torch.save(state, weights_path)
    model = ("--model.backbone", "test_resnet", "--model.weights", weights_path)
    run_command(
        "fit", "--config", "cam/imagenet_quick", *model, "--data.root", root, "--run_dir", run
    )
    weights_path.unlink()
    run_command("test", "--run_dir", run)
    assert read_metrics(run)["test/top1"] == 1 / 3
    assert load(run)(Image.new("RGB", (9, 9))).objects[0].label == "English springer"
    assert "no val images" in run_expecting_error("validate", "--run_dir", run)


@pytest.mark.parametrize("head", ["linear", "conv"])
def test_feature_cache_skips_backbone_and_preserves_weights(tmp_path, cache, monkeypatch, head):
    batch_sizes, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda self, x: batch_sizes.append(len(x)) or forward(self, x)
    )
    frozen = ("--model.frozen", "true", "--model.head", head, "--data.views", 2)
    frozen += ("--trainer.max_epochs", 4)
    counts = {}
    for name, cached in (("uncached", "false"), ("cold", "true"), ("warm", "true")):
        batch_sizes.clear()
        run_command(
            "fit", *MINIMAL_SCENES, *frozen, "--data.cache", cached, "--run_dir", tmp_path / name
        )
        counts[name] = sum(
            count for count in batch_sizes if count > 1
        )  # a batch of 1 probes shapes
    assert counts == {"uncached": 4 * 16 + 5 * 6, "cold": 2 * 16 + 6, "warm": 0}
    torch.testing.assert_close(
        read_weights(tmp_path / "warm"), read_weights(tmp_path / "cold"), atol=0, rtol=0
    )
    torch.testing.assert_close(
        read_weights(tmp_path / "uncached"), read_weights(tmp_path / "cold"), atol=1e-3, rtol=0.05
    )


@pytest.mark.parametrize("frozen", ["true", "false"])
def test_mixed_precision_keeps_float32_weights(run, frozen):
    options = ("--trainer.precision", "bf16-mixed", "--model.frozen", frozen, "--data.views", 1)
    run_command("fit", *MINIMAL_SCENES, *options, "--trainer.max_epochs", 2, "--run_dir", run)
    assert {value.dtype for value in read_weights(run).values()} == {torch.float32, torch.int64}
    assert read_metrics(run)["val/pxap"] > 0


def test_fine_tuning_matches_reference_training_loop(tmp_path, run):
    root, weights_path = fakes.write_cub(tmp_path), tmp_path / "initial.pth"
    torch.manual_seed(0)
    backbone = timm.create_model("test_resnet")
    torch.save(backbone.state_dict(), weights_path)
    fit = (
        "fit",
        "--config",
        "cam/cub",
        *MINIMAL,
        "--data.root",
        root,
        "--model.weights",
        weights_path,
    )
    fit += ("--model.cut", 0, "--model.head", "linear", "--model.optimizer", "sgd")
    fit += ("--model.lr", 0.1, "--model.backbone_lr", 0.01, "--model.weight_decay", 0)
    fit += ("--data.zoom", 1, "--data.augment", "null", "--data.batch_size", 27)
    fit += ("--model.warmup", 0, "--trainer.precision", 32)
    run_command(*fit, "--trainer.max_epochs", 0, "--run_dir", tmp_path / "untrained")
    run_command(*fit, "--trainer.max_epochs", 2, "--run_dir", run)
    backbone.reset_classifier(3)
    initial_weights, config = read_weights(tmp_path / "untrained"), backbone.pretrained_cfg
    backbone.fc.load_state_dict(
        {key: initial_weights[f"network.classifier.{key}"] for key in ("weight", "bias")}
    )
    samples = CUBCatalog(root).samples("train")
    resized_images = [
        Image.open(sample.path)
        .convert("RGB")
        .resize((32, 32), Image.Resampling[config["interpolation"].upper()])
        for sample in samples
    ]
    pixels = normalize(
        torch.stack([to_tensor(image) for image in resized_images]), config["mean"], config["std"]
    )
    *backbone_parameters, head_weight, head_bias = backbone.parameters()
    groups = [
        {"params": backbone_parameters, "lr": 0.01},
        {"params": [head_weight, head_bias], "lr": 0.1},
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            backbone(pixels), torch.tensor([s.labels[0] for s in samples]), label_smoothing=0.1
        ).backward()
        optimizer.step()
        scheduler.step()
    weights = read_weights(run)
    for key, value in backbone.state_dict().items():
        heatbox_key = (
            key.replace("fc.", "classifier.") if key.startswith("fc.") else f"backbone.model.{key}"
        )
        torch.testing.assert_close(weights[f"network.{heatbox_key}"], value, atol=1e-4, rtol=1e-3)


def test_lightning_trainer_reproduces_cli_metrics(trained):
    model = CAM.load_from_checkpoint(trained / "checkpoints/best.ckpt", map_location="cpu")
    data = Scenes(**yaml.safe_load((trained / "config.yaml").read_text())["data"]["init_args"])
    (metrics,) = Trainer(logger=False, devices=1).test(model, data)
    assert metrics["test/pxap"] == pytest.approx(read_metrics(trained)["test/pxap"], abs=0.01)


def test_wheel_runs_outside_checkout_with_user_callbacks_package(tmp_path):
    python = [sys.executable, "-m"]
    run_subprocess("hatchling", "build", "-t", "wheel", "-d", tmp_path, program=python, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    script = fakes.write_lines(
        tmp_path / "site/run.py", "from heatbox_cli.main import main", "main()"
    )
    fakes.write_lines(
        tmp_path / "work/callbacks/custom.py",
        "import heatbox_cli.config.recipes, pytorch_lightning",
        "class PrintConfigs(pytorch_lightning.Callback):",
        "    def on_fit_end(self, *_): print(heatbox_cli.config.recipes.CONFIGS)",
    )
    arguments = ("fit", *MINIMAL_SCENES, "--trainer.callbacks+=callbacks.custom.PrintConfigs")
    arguments += ("--run_dir", "run")
    output = run_subprocess(*arguments, program=[sys.executable, script], cwd=tmp_path / "work")
    assert str(tmp_path / "site/configs") in output
    assert (tmp_path / "work/run/pictures/val.jpg").exists()
