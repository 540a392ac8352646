"""GC-Net and its stages, through the command line."""

import json
import shutil

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer

from datamodules import Scenes
from heatbox import load
from heatbox.checkpoint.serialization import load_module
from heatbox.data.synthetic import scenes
from heatbox.losses.classification import compute_negative_entropy
from heatbox.networks import LearnedGenerator
from heatbox.records import Batch
from lightning_modules import GCNet
from tests.helpers import fakes
from tests.helpers.commands import (
    FEW_SCENES,
    MINIMAL,
    ROOT,
    assert_same_weights,
    read_metrics,
    read_wandb_records,
    read_weights,
    run_command,
    run_expecting_error,
    run_subprocess,
    snapshot_directory,
)

INSTANT_GCNET = ("--config", "gcnet/scenes", *MINIMAL, *FEW_SCENES)
STAGE_OPTIONS = (
    "--model.generator", "learned", "--model.shape", "rotated_ellipse",
    "--stages.classifier.model.backbone", "test_resnet", "--stages.classifier.model.dropout", "0.5",
    "--stages.classifier.data.augment", "{HorizontalFlip: {p: 0.3}}",
    "--stages.classifier.trainer.max_epochs", "1", "--stages.generator.trainer.max_epochs", "1",
    "--stages.generator.data.train_shapes", "32", "--stages.generator.data.val_shapes", "9",
)  # fmt: skip


@pytest.fixture(scope="module")
def staged_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("gcnet") / "run"
    run_command("fit", *INSTANT_GCNET, *STAGE_OPTIONS, "--trainer.max_epochs", 2, "--run_dir", run)
    return run


def select_prefix(state, prefix):
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def test_frozen_classifier_and_generator_are_bit_identical(staged_run):
    for stage, prefix in (("classifier", "network.classifier"), ("generator", "generator")):
        before = select_prefix(read_weights(staged_run / "stages" / stage, "best"), "network.")
        after = select_prefix(read_weights(staged_run), f"{prefix}.module.")
        assert len(before) >= 10
        torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert read_weights(staged_run)["network.head.linear.weight"].abs().min() > 0


def test_loss_matches_paper_formula_without_dropout(staged_run):
    model = GCNet(
        "test_resnet", False, image_size=64, cut=1, head="pooled", generator="arctan",
        classifier=str(staged_run / "stages/classifier"), area_weight=2, background_weight=3,
    )  # fmt: skip
    data = Scenes(8, 4, 4)
    model.check(data)
    model.network = model.build_network(data.classes, pretrained=False)
    model.train()
    images, labels = torch.randint(256, (3, 3, 64, 64)).byte(), torch.tensor([0, 4, 2])
    features = model.network.encode(images)
    total = model.training_step(Batch(torch.eye(6)[labels], images, features))["loss"]

    classifier_network, shapes = (
        load(staged_run / "stages/classifier", "cpu").network,
        model.network.head(features),
    )
    x, y, width, height = shapes[:, :4, None, None, None].unbind(1)
    coordinates = (torch.arange(64) + 0.5) / 64
    p, q = (coordinates - x) / width, (coordinates[:, None] - y) / height
    mask = 0.5 - torch.atan(10 * ((p + q).abs() + (p - q).abs() - 1)) / torch.pi
    pixels = classifier_network.backbone.normalize(images)
    inside, outside = (
        classifier_network.classifier(
            classifier_network.backbone.model(pixels * m)[-1].mean((2, 3))
        )
        for m in (mask, 1 - mask)
    )
    entropy = torch.distributions.Categorical(logits=outside).entropy().mean()
    expected = torch.nn.functional.cross_entropy(inside, labels) + 3 * (np.log(6) - entropy)
    expected = expected + 2 * (width * height).mean()
    torch.testing.assert_close(total, expected, atol=1e-4, rtol=1e-4)
    weight = model.network.head.linear.weight
    actual_gradient, expected_gradient = (
        torch.autograd.grad(loss, weight)[0] for loss in (total, expected)
    )
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=1e-2)
    assert compute_negative_entropy(torch.zeros(2, 6)) == pytest.approx(0, abs=1e-6)


def test_classifier_gradients_keep_full_precision_under_autocast(staged_run):
    network, gradients = load(staged_run, "cpu").network, []
    pixels = network.resize_for_classifier(
        torch.randint(256, (2, 3, 32, 32)).byte()
    ).requires_grad_()
    for use_autocast in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
            logits = network.classify(pixels)
        gradients += torch.autograd.grad(logits[:, 0].sum(), pixels)
    assert gradients[0].any()
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_stages_and_loss_terms_log_to_one_wandb_run(staged_run):
    logged = {key for record in read_wandb_records(staged_run, "history") for key in record["item"]}
    losses = {f"train/{name}_loss" for name in ("area", "object", "background")}
    assert losses | {"classifier/val/top1", "generator/val/dice", "val/loc_err_top1"} <= logged
    assert len(list(staged_run.rglob("offline-run-*"))) == 1
    scores = read_metrics(staged_run)
    assert scores["val/cla_err_top1"] == 1 - scores["val/top1"]
    assert scores["val/loc_err_top5"] == 1 - scores["val/top5_loc"]
    assert scores["val/gt_known_loc"] == scores["val/max_box_acc"]
    assert "val/threshold" not in scores


def test_finished_stages_are_reused_with_same_weights(staged_run, tmp_path):
    run = shutil.copytree(staged_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    state = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(state | {"finished": False}))
    before = snapshot_directory(run / "stages")
    command = ("fit", *INSTANT_GCNET, *STAGE_OPTIONS, "--trainer.max_epochs", 2, "--run_dir", run)
    assert "model.lr was" in run_expecting_error(*command, "--stages.classifier.model.lr", 0.5)
    run_command(*command)
    assert snapshot_directory(run / "stages") == before
    assert_same_weights(run, staged_run)


def test_checkpoint_predicts_shapes_without_stage_directories(staged_run, tmp_path):
    run = shutil.copytree(staged_run, tmp_path / "run", ignore=shutil.ignore_patterns("stages"))
    run_command("validate", "--run_dir", run, "--trainer.accelerator", "cpu")
    assert read_metrics(run) == read_metrics(staged_run)
    image = scenes.ScenesCatalog({"test": 1}).samples("test")[0].path
    run_command("predict", run, image, "--out", tmp_path / "out", "--save", "pictures,masks")
    (predicted,) = json.loads((tmp_path / "out/predictions.json").read_text())[0]["objects"]
    outline = np.clip(predicted["shape"]["outline"], 0, scenes.SIZE)
    assert predicted["shape"]["kind"] == "rotated_ellipse"
    assert predicted["box"] == pytest.approx([*outline.min(0), *outline.max(0)], abs=0.5)
    assert not any(isinstance(m, LearnedGenerator) for m in load(run).network.modules())
    assert "no threshold" in run_expecting_error(
        "predict", run, image, "--out", tmp_path, "--threshold", 0.3
    )
    generator = staged_run / "stages/generator"
    assert "holds a LearnedGenerator" in run_expecting_error(
        "predict", generator, image, "--out", tmp_path
    )


def test_stages_run_on_two_ranks(tmp_path):
    options = (
        "--config",
        "overlays/ddp_cpu",
        "--trainer.callbacks+=tests.helpers.spies.SampleRecorder",
    )
    run_subprocess("fit", *INSTANT_GCNET, *STAGE_OPTIONS, *options, "--run_dir", tmp_path, cwd=ROOT)
    first, second = (json.loads((tmp_path / f"seen_{rank}.json").read_text()) for rank in (0, 1))
    assert first["weights"] == second["weights"]
    assert not set(first["train"]) & set(second["train"])
    for run in (tmp_path, tmp_path / "stages/classifier", tmp_path / "stages/generator"):
        distributed_metrics = read_metrics(run)
        run_command("validate", "--run_dir", run, "--trainer.accelerator", "cpu")
        assert read_metrics(run) == pytest.approx(distributed_metrics, abs=1e-9)


def test_incompatible_options_are_rejected_before_training(staged_run, tmp_path):
    generator, classifier = staged_run / "stages/generator", staged_run / "stages/classifier"
    learned = ("--model.generator", "learned", "--model.generator_run")
    cub_run = tmp_path / "birds"
    cub_root = fakes.write_cub(tmp_path / "cub")
    run_command(
        "fit", "--config", "cam/cub", *MINIMAL, "--data.root", cub_root, "--run_dir", cub_run
    )
    for options, message in [
        ((*learned, generator), "must be rectangle, got rotated_ellipse"),
        ((*learned, classifier), "a learned mask generator is needed"),
        (("--model.generator_run", generator), "needs --model.generator learned"),
        (("--model.classifier", generator), "a CAM classifier is needed"),
        (("--model.classifier", cub_run), "does not fit the data"),
        (("--model.classifier", "resnet18.a1_in1k"), "goes by WordNet ids"),
        (("--model.classifier", "no/such/run"), "is not a run directory"),
        (("--model.backbone", "resnet_18"), "timm has no model"),
        (("--data.max_objects", 2), "multi-label"),
        (("--model.area_weight", -1), "at least 0"),
        (("--stages.classifier.trainer.devices", 2), "for the whole run"),
        (("--stages.clasifier.model.lr", 1), "Did you mean classifier"),
        (("--model.generator", "learned", "--stages.generator.model.rate", 1), "stages.generator"),
    ]:
        assert message in run_expecting_error(
            "fit", *INSTANT_GCNET, *options, "--run_dir", tmp_path / "run"
        )
        assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--model.object_weight", 0, "--model.background_weight", 0), "collapsed to nothing"),
        (("--model.head", "moments", "--model.lr", 0), "collapsed to the whole image"),
    ],
)
def test_shape_collapse_is_reported(staged_run, tmp_path, capsys, options, expected_message):
    base_options = ("--model.head", "pooled", "--model.lr", 1, "--model.classifier")
    run_command(
        "fit",
        *INSTANT_GCNET,
        *base_options,
        staged_run / "stages/classifier",
        *options,
        "--run_dir",
        tmp_path,
    )
    assert expected_message in capsys.readouterr().out.partition("metric, %")[2]


def test_fast_dev_run_runs_stages_and_saves_nothing(tmp_path):
    run_command(
        "fit",
        *INSTANT_GCNET,
        *STAGE_OPTIONS,
        "--trainer.fast_dev_run",
        1,
        "--run_dir",
        tmp_path / "r",
    )
    assert not (tmp_path / "r").exists()


def test_module_trains_with_plain_trainer_and_existing_classifier(staged_run):
    model = GCNet(
        "test_resnet", False, image_size=64, classifier=str(staged_run / "stages/classifier")
    )
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer, data = Trainer(max_epochs=1, **options), Scenes(8, 4, 4)
    trainer.validate(model, data)  # inference mode must not affect later gradients
    trainer.fit(model, data)
    assert model.network.head.linear.weight.abs().max() > 0


def test_generator_generalizes_to_unseen_shapes(tmp_path):
    options = ("--trainer.max_epochs", 1, "--data.train_shapes", 3200, "--data.test_shapes", 200)
    run_command("fit", "--config", "gcnet/generator", *options, "--run_dir", tmp_path)
    run_command("test", "--run_dir", tmp_path)
    assert read_metrics(tmp_path)["test/dice"] > 0.85
    mask = load_module(tmp_path, LearnedGenerator, "")(torch.tensor([[0.3, 0.6, 0.4, 0.5, 0]]), 100)
    assert mask[0, 0, 38:82, 13:47].min() > 0.5 > mask[0, 0, :, 54:].max()
