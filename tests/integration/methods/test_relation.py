"""Few-shot networks: layers, training, evaluation and prediction."""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import heatbox as api
from heatbox.data.synthetic.glyphs import draw_glyph
from heatbox.metrics.episodes import compute_episode_scores
from heatbox.networks import RelationNetwork
from heatbox.networks.layers.relation_module import (
    RelationModule,
    compute_cosine_logits,
    compute_euclidean_logits,
)
from heatbox.networks.relation import Conv4
from heatbox.records import Classes, Episode
from heatbox.transforms.glyph_normalization import GlyphPreprocessing
from tests.helpers.commands import (
    FEW_GLYPHS,
    read_metrics,
    run_command,
    run_expecting_error,
    run_subprocess,
    snapshot_directory,
)
from tests.helpers.oracles import compute_concatenated_relation

GLYPHS = ("fit", "--config", "relation/glyphs", *FEW_GLYPHS, "--trainer.logger", "false")
ONE_EPOCH = ("--trainer.max_epochs", 1, "--data.epoch_episodes", 60)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("relation") / "run"
    run_command(*GLYPHS, "--run_dir", run)
    run_command("test", "--run_dir", run)
    return run


@pytest.fixture
def run_copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


@pytest.fixture
def image_root(tmp_path):
    """Novel characters, with 1, 2 and 4 support images and 4 queries each."""
    for name, count in {"alpha": 1, "beta": 2, "gamma": 4}.items():
        for side, writers in (("support", range(count)), ("queries", range(10, 14))):
            (tmp_path / side / name).mkdir(parents=True)
            for writer in writers:
                draw_glyph(name, writer).save(tmp_path / side / name / f"{writer}.png")
    return tmp_path


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("side", [1, 2, 4, 5, 7, 8, 19])
def test_relation_module_matches_pairwise_concatenation(side, training):
    torch.manual_seed(side)
    module_under_test = RelationModule(6, side, 10, 8).double().train(training)
    for tensor in module_under_test.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.2 * torch.randn_like(tensor))
    reference, results = deepcopy(module_under_test), []
    maps = [torch.randn(count, 6, side, side).double().requires_grad_() for count in (3, 5)]
    for module, logits in (
        (module_under_test, module_under_test(*maps)),
        (reference, compute_concatenated_relation(reference, *maps)),
    ):
        gradients = torch.autograd.grad(logits.sin().sum(), [*maps, *module.parameters()])
        statistics = [v for k, v in module.state_dict().items() if "running" in k]
        results.append((logits, gradients, statistics))
    assert results[0][0].std() > 1e-3
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("size", "grey", "side", "inputs"), [(28, True, 5, 64), (84, False, 19, 576)]
)
def test_conv4_matches_paper_architecture(size, grey, side, inputs, training):
    torch.manual_seed(0)
    module_under_test = Conv4((64,) * 4, size, grey).train(training)
    for tensor in module_under_test.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.1 * torch.randn_like(tensor))
    reference, images = deepcopy(module_under_test), torch.randint(256, (3, 3, size, size)).byte()
    expected = 1 - (images.float().mean(1, keepdim=True) if grey else images) / 255
    for index, block in enumerate(reference.blocks):
        expected = block(expected).relu()
        expected = torch.nn.functional.max_pool2d(expected, 2) if index < 2 else expected
    assert expected.shape == (3, 64, side, side)
    actual = module_under_test(images)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        module_under_test.state_dict(),
        reference.state_dict(),
        atol=1e-3,
        rtol=1e-3,
        check_stride=False,
    )
    for maps in (actual, expected):
        maps.square().mean().backward()
    for first, second in zip(module_under_test.parameters(), reference.parameters(), strict=True):
        assert (first.grad - second.grad).norm() < 1e-2 * second.grad.norm()
    assert RelationModule(64, module_under_test.side, 64, 8).head[0].in_features == inputs


def test_fixed_metrics_rank_by_definition():
    classes, queries = np.random.default_rng(0).normal(size=(2, 9, 12)).astype("f")
    classes *= np.arange(1, 10, dtype="f")[:, None]
    maps = [torch.from_numpy(vectors).view(9, 3, 2, 2) for vectors in (classes, queries)]
    distances = np.linalg.norm(queries[:, None] - classes, axis=2)
    cosines = queries @ classes.T / np.linalg.norm(classes, axis=1)
    assert (compute_euclidean_logits(*maps).argsort(1).numpy() == (-distances).argsort(1)).all()
    assert (compute_cosine_logits(*maps).argsort(1).numpy() == cosines.argsort(1)).all()


def test_confidence_interval_is_over_episodes():
    episodes = [Episode(None, None, np.array([0, 1]))] * 4
    predictions = [[0, 1], [0, 0], [1, 0], [0, 1]]  # accuracies 1, 1/2, 0 and 1
    scores = compute_episode_scores(
        "a", episodes, [torch.eye(2)[prediction] for prediction in predictions]
    )
    assert scores == pytest.approx({"a": 0.625, "a_ci95": 1.96 * 0.478714 / 2})


def test_glyph_normalization_ignores_position_scale_and_background():
    glyph, resize = draw_glyph("a", 0).convert("RGB"), GlyphPreprocessing(26).resize
    page = Image.new("RGB", (400, 300), "white")
    page.paste(glyph.resize((192, 192), Image.Resampling.NEAREST), (205, 3))
    faint = glyph.point(lambda level: 140 + level // 4)
    expected, other = resize(glyph).astype(int), resize(draw_glyph("b", 0).convert("RGB"))
    shaded = Image.fromarray(
        (np.asarray(page) * np.linspace(0.5, 1, 400)[:, None]).astype(np.uint8)
    )
    for variant in (page, faint, shaded, ImageOps.invert(glyph)):
        assert np.abs(resize(variant) - expected).mean() < 0.15 * np.abs(other - expected).mean()
    assert (resize(Image.new("RGB", (9, 9), "grey")) == 255).all()


def test_poses_make_scores_rotation_invariant():
    torch.manual_seed(0)
    images = torch.randint(256, (5, 3, 18, 18)).byte()
    for poses, is_invariant in ((8, True), (1, False)):
        network = RelationNetwork(Classes((), ()), image_size=18, poses=poses).eval()
        first, second = (
            network.compare(*network.encode(x).split([2, 3]))
            for x in (images, images.rot90(1, (2, 3)).flip(2))
        )
        assert torch.allclose(first, second, atol=1e-6, rtol=0) == is_invariant


def test_evaluation_embeds_each_image_once(run_copy, monkeypatch):
    counts, forward = [], Conv4.forward
    monkeypatch.setattr(Conv4, "forward", lambda s, x: counts.append(len(x)) or forward(s, x))
    run_command("test", "--run_dir", run_copy)
    assert sum(counts) == 10 * 10 * 4  # characters, drawings and rotations


def test_transductive_scores_leave_inductive_scores_unchanged(run, run_copy):
    run_command("test", "--run_dir", run_copy, "--model.transductive", "true")
    inductive, both = read_metrics(run), read_metrics(run_copy)
    assert inductive.items() < both.items()
    assert not any("transductive" in key for key in inductive)
    key = "accuracy_20way_1shot"
    assert 0.4 < both[f"test/transductive_{key}"] != both[f"test/{key}"]


def test_transductive_scores_use_per_rank_batch_statistics(run_copy):
    arguments = ("test", "--run_dir", run_copy, "--model.transductive", "true")
    run_command(*arguments)
    expected = read_metrics(run_copy)
    (run_copy / "metrics.json").unlink()
    conversion = "--trainer.callbacks+=tests.helpers.spies.SynchronizedBatchNorm"
    run_subprocess(*arguments, "--config", "overlays/ddp_cpu", conversion)
    assert read_metrics(run_copy) == {k: v for k, v in expected.items() if k.startswith("test/")}


@pytest.mark.parametrize(
    "options", [("metric", "euclidean"), ("metric", "cosine"), ("objective", "squared_error")]
)
def test_alternative_metrics_and_objectives_learn(options, tmp_path):
    choice = (f"--model.{options[0]}", options[1], "--model.cosine_weight", 0)
    run_command(*GLYPHS, *choice, "--run_dir", tmp_path)
    assert read_metrics(tmp_path)["val/accuracy_20way_1shot"] > 0.5


@pytest.mark.parametrize("options", [("--model.frozen", "false"), ("--model.pool", "true")])
def test_timm_backbones_train(options, tmp_path):
    backbone = ("--model.backbone", "test_resnet", "--model.pretrained", "false")
    small = ("--model.image_size", 64, "--data.epoch_episodes", 3, "--data.evaluate", "[[3, 2]]")
    options = (*backbone, *small, "--model.frozen", "true", *options)
    run_command(*GLYPHS, *ONE_EPOCH, *options, "--run_dir", tmp_path)
    assert 0 < read_metrics(tmp_path)["val/accuracy_3way_2shot"] <= 1


def test_ranks_sample_different_episodes_and_keep_equal_weights(tmp_path):
    recorder = ("--trainer.callbacks+=tests.helpers.spies.SampleRecorder", "--data.distortion", 0)
    ddp = ("--config", "overlays/ddp_cpu", "--trainer.max_epochs", 1, "--data.epoch_episodes", 6)
    run_subprocess(*GLYPHS, *ddp, *recorder, "--run_dir", tmp_path)
    first, second = (json.loads((tmp_path / f"seen_{rank}.json").read_text()) for rank in range(2))
    assert len(first["train"]) == len(second["train"]) == 3 * 20 * 3
    assert len(set(first["train"]) & set(second["train"])) < 30
    assert first["weights"] == second["weights"]


def test_predict_classifies_novel_classes(run, image_root):
    output_directory = image_root / "out"
    options = ("--support", image_root / "support", "--out", output_directory, "--top", 3)
    run_command("predict", run, image_root / "queries", *options)
    rows = json.loads((output_directory / "predictions.json").read_text())
    assert sum(f"/{row['objects'][0]['label']}/" in row["image"] for row in rows) >= 11
    assert {tuple(actual) for row in rows for actual in row["objects"]} == {("label", "score")}
    assert sum(actual["score"] for actual in rows[0]["objects"]) == pytest.approx(1, abs=1e-4)
    assert len(list((output_directory / "pictures").rglob("*.jpg"))) == 12


def test_query_scores_are_independent_of_batch_and_support_format(run, image_root):
    queries = sorted((image_root / "queries").rglob("*.png"))
    repeated = {
        f.name: 2 * [*map(Image.open, f.iterdir())] for f in (image_root / "support").iterdir()
    }
    first, second = (
        api.load(run, support=support) for support in (image_root / "support", repeated)
    )
    first.top = second.top = 3
    for query, batch_result in zip(queries, first(queries), strict=True):
        expected = {actual.label: actual.score for actual in batch_result.objects}
        assert {f.label: f.score for f in second(query).objects} == pytest.approx(
            expected, abs=0.02
        )


def test_predict_rejects_invalid_support(run, trained, image_root):
    support, arguments = (
        image_root / "support",
        (image_root / "queries", "--out", image_root / "out"),
    )
    assert "needs --support" in run_expecting_error("predict", run, *arguments)
    assert "few-shot models" in run_expecting_error(
        "predict", trained, *arguments, "--support", support
    )
    arguments = ("predict", run, *arguments, "--support", support)
    assert "only classifies" in run_expecting_error(*arguments, "--format", "coco")
    (support / "delta").mkdir()
    assert "'delta' has no image" in run_expecting_error(*arguments)
    (support / "delta/bad.png").write_text("not an image")
    assert "bad.png" in run_expecting_error(*arguments)
    assert not (image_root / "out").exists()


def test_invalid_evaluation_options_are_rejected(run_copy):
    before = snapshot_directory(run_copy)
    assert "no maps" in run_expecting_error("test", "--run_dir", run_copy, "--save", "maps")
    assert "limit_test_batches" in run_expecting_error(
        "test", "--run_dir", run_copy, "--trainer.limit_test_batches", 1
    )
    assert "'test_0000/rot000' has 10" in run_expecting_error(
        "test", "--run_dir", run_copy, "--data.evaluate", "[[5, 6]]"
    )
    assert snapshot_directory(run_copy) == before
