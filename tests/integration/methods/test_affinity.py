import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

from heatbox import load
from heatbox.data.synthetic.scenes import SIZE, ScenesCatalog, draw_scene
from heatbox.losses.patch import partial_label_loss
from heatbox.maps import BoxRule, Heatmap, find_largest_box
from heatbox.networks.layers.lda import LinearDiscriminant
from heatbox.networks.vit_backbone import Tokens, ViTBackbone
from heatbox.ops.refinement import REFINED_SIZE, Refiner, apply_closing, compute_saliency
from heatbox.records import IGNORE_LABEL
from tests.helpers import fakes
from tests.helpers.commands import (
    DINO,
    FEW_SCENES,
    MINIMAL,
    MINIMAL_SCENES,
    TINY,
    read_metrics,
    read_weights,
    require_download,
    run_command,
    run_expecting_error,
)
from tests.helpers.fakes import write_random_image

RANDOM_VIT = (
    "--model.backbone",
    "test_vit",
    "--model.pretrained",
    "false",
    "--model.image_size",
    1,
)


def compute_mask_iou(mask, other):
    return (mask & other).sum() / (mask | other).sum()


@pytest.fixture(scope="module")
def multilabel_predictor(tmp_path_factory):
    require_download(DINO)
    run = tmp_path_factory.mktemp("affinity") / "run"
    options = ("--data.max_objects", 2, "--model.image_size", 140, "--trainer.max_epochs", 6)
    run_command("fit", "--config", "affinity/scenes", "--config", TINY, *options, "--run_dir", run)
    return load(run)


def test_multilabel_masks_separate_classes(multilabel_predictor):
    ious = []
    for seed in range(12):
        labels = [seed % 6, (seed + 2) % 6]
        image, mask = draw_scene(np.random.default_rng(seed), labels)
        for label in set(mask[mask > 0] - 1):
            result = multilabel_predictor(
                image, label=multilabel_predictor.network.classes.names[label]
            )
            ious.append(compute_mask_iou(result.mask(), mask == label + 1))
    assert np.mean(ious) > 0.55


def test_predictor_returns_one_box_per_instance(multilabel_predictor):
    counts = []
    for seed in range(8):
        halves = [draw_scene(np.random.default_rng([seed, side]), [3]) for side in (0, 1)]
        image = draw_scene(np.random.default_rng(seed), [])[0].copy()
        for (pixels, mask), (x, y) in zip(halves, [(8, 8), (104, 76)], strict=True):
            rows, columns = np.nonzero(mask)
            middle = pixels[rows.min() + 4 : rows.max() - 3, columns.min() + 4 : columns.max() - 3]
            image[y : y + 44, x : x + 48] = np.tile(middle, (3, 3, 1))[:44, :48]
        boxes = np.array([item.box for item in multilabel_predictor(image, label="dots").objects])
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        counts.append(sum(abs(centers - c).max(1).min() < 12 for c in [(32, 30), (128, 98)]))
    assert np.mean(counts) > 1.6


def test_instances_exclude_small_and_low_scoring_components():
    scores = np.zeros((224, 224))
    scores[10:90, 10:90], scores[120:160, 120:200] = 0.8, 1.0
    scores[200:204, 0:4], scores[10:60, 150:200] = 1.0, 0.5  # too small, and too low a score
    boxes = [
        find_largest_box(mask, (224, 224)) for mask in Heatmap(scores).split_instances(BoxRule(0.4))
    ]
    assert boxes == [(10, 10, 90, 90), (120, 120, 200, 160)]
    (empty_mask,) = Heatmap(scores * 0).split_instances(BoxRule(0.4))
    assert find_largest_box(empty_mask, SIZE) == (0, 0, *SIZE)


def test_saliency_uses_class_token_attention():
    torch.manual_seed(0)
    backbone, attention_weights = ViTBackbone("test_vit", 120, pretrained=False), []
    images = torch.randint(256, (2, 3, 128, 128)).byte()
    tokens = Tokens.unpack(backbone(images))
    last = backbone.model.blocks[-1].attn
    last.fused_attn = False
    last.attn_drop.register_forward_hook(lambda _, __, weights: attention_weights.append(weights))
    plain = backbone.model.forward_features(backbone.normalize(images))
    attention = attention_weights[0][:, :, 0, 1:]
    attention = (attention / attention.sum(2, keepdim=True)).mean(1)[..., None]
    expected = (plain[:, 0], plain[:, 1:], compute_saliency(plain[:, 1:], attention))
    torch.testing.assert_close(tuple(tokens), expected, atol=5e-3, rtol=2e-3)


def test_refiner_expands_part_to_object_edges():
    torch.manual_seed(0)
    inside = torch.zeros(REFINED_SIZE, REFINED_SIZE, dtype=torch.bool)
    inside[26:72, 12:58] = True  # its edges run through the patches
    cells = torch.nn.functional.avg_pool2d(inside[None].float(), REFINED_SIZE // 16).view(-1, 1)
    patches = torch.randn(2, 32)[(cells[:, 0] > 0.5).long()] + 0.3 * torch.randn(256, 32)
    refiner = Refiner(patches[None], (inside * 200).byte().expand(1, 3, -1, -1))
    part = torch.zeros(1, 1, 7, 7)
    part[..., 2, 1] = 1
    scores = refiner.expand_to_objects(part, saliency=torch.ones(1, 256, 1))
    assert compute_mask_iou(scores > 0.5, cells > 0.5) > 0.95
    assert compute_mask_iou(refiner.upsample_bilateral(scores) > 0.5, inside) > 0.97


def test_closing_fills_only_narrow_gaps():
    components = torch.zeros(100, 100)
    components[20:60, 10:30] = components[20:60, 33:50] = components[20:60, 60:80] = 1
    assert apply_closing(components, 0).equal(components)
    closed = apply_closing(components, 0.04)
    components[20:60, 30:33] = 1
    assert closed.equal(components)


@given(st.integers(0, 1000))
def test_partial_label_loss_allows_positive_and_ignored_labels(seed):
    rng = torch.Generator().manual_seed(seed)
    classes, masks = torch.randn(3, 5, 4, generator=rng), torch.rand(3, 5, 1, generator=rng)
    targets = torch.tensor([[1, 0, 1, 0], [0, IGNORE_LABEL, 0, 1], [0, 0, 0, 0]])
    losses = [
        np.average(-classes[n].softmax(1)[:, allowed].sum(1).log(), weights=masks[n, :, 0])
        for n, allowed in enumerate([[0, 2], [1, 3], [0, 1, 2, 3]])
    ]
    assert partial_label_loss(classes, masks, targets) == pytest.approx(np.mean(losses), abs=1e-5)


def test_single_class_dataset_trains_without_boxes(tmp_path):
    for n in range(5):
        write_random_image(tmp_path / f"raccoons/{n}.JPG", seed=n, format="JPEG")
    options = ("--data.root", tmp_path / "raccoons", "--data.epoch_images", 40)
    run_command(
        "fit", "--config", "affinity/folder", *RANDOM_VIT, *options, "--run_dir", tmp_path / "r"
    )
    result = load(tmp_path / "r")(tmp_path / "raccoons/0.JPG")
    assert {item.label for item in result.objects} == {"raccoons"}
    assert 0 < result.objects[0].score < 1


def test_weights_and_threshold_do_not_depend_on_boxes(tmp_path, monkeypatch):
    command = ("fit", "--config", "affinity/scenes", *RANDOM_VIT, *FEW_SCENES)
    command += ("--trainer.check_val_every_n_epoch", 4)
    run_command(*command, "--run_dir", tmp_path / "with")
    samples = ScenesCatalog.samples
    monkeypatch.setattr(
        ScenesCatalog,
        "samples",
        lambda *a: [s._replace(instances=(), mask=None) for s in samples(*a)],
    )
    run_command(*command, "--run_dir", tmp_path / "without")
    assert "val/gt_known_loc" in set(read_metrics(tmp_path / "with")) - set(
        read_metrics(tmp_path / "without")
    )
    runs = [tmp_path / "with", tmp_path / "without"]
    torch.testing.assert_close(*(read_weights(run, "best") for run in runs), atol=0, rtol=0)
    assert load(runs[0]).rule == load(runs[1]).rule


def test_evaluation_requires_the_classifiers_generated_split(tmp_path):
    require_download(DINO)
    for index in range(20):
        fakes.write_random_image(tmp_path / "data" / "ab"[index % 2] / f"{index}.png", seed=index)
    data, cam, run = ("--data.root", tmp_path / "data"), tmp_path / "cam", tmp_path / "run"
    run_command(
        "fit", "--config", "cam/folder", *MINIMAL, *data, "--data.epoch_images", 0, "--run_dir", cam
    )
    options = ("--model.classifier", cam, "--model.image_size", 112, "--data.split_seed", 1)
    run_command("fit", "--config", "affinity/folder", *data, *options, "--run_dir", run)
    assert f"{cam} was fitted on" in run_expecting_error("test", "--run_dir", run)
    run_command("test", "--run_dir", run, "--data.split_seed", 0)


def test_refined_classifier_needs_no_training(trained, tmp_path):
    require_download(DINO)
    options = ("--model.classifier", trained, "--model.image_size", 168, "--run_dir", tmp_path)
    run_command("fit", "--config", "affinity/scenes", "--config", TINY, *options)
    refined, plain = read_metrics(tmp_path), read_metrics(trained)
    assert refined["val/top1"] == pytest.approx(plain["val/top1"], abs=0.1)
    assert refined["val/pxap"] > refined["val/centre_pxap"] + 0.3
    assert torch.load(tmp_path / "checkpoints/best.ckpt", weights_only=True)["global_step"] == 0
    run_command("validate", "--run_dir", tmp_path)
    assert read_metrics(tmp_path) == refined
    assert (
        load(tmp_path)(ScenesCatalog({"test": 1}).samples("test")[0].path).objects[0].label
        == "bars"
    )


def test_fit_rejects_invalid_options(tmp_path):
    command = ("fit", "--config", "affinity/scenes", *FEW_SCENES, "--run_dir", tmp_path / "a")
    assert "not a plain ViT" in run_expecting_error(*command, "--model.backbone", "resnet18")
    assert "WordNet" in run_expecting_error(*command, "--model.classifier", "resnet18.a1_in1k")
    command = ("fit", *MINIMAL_SCENES, "--run_dir", tmp_path / "b", "--model.map_layers", "[layer]")
    assert "needs map_source" in run_expecting_error(*command)
    assert "Did you mean layer" in run_expecting_error(*command, "--model.map_source", "layercam")


def test_linear_discriminant_accumulates_batches():
    rng = np.random.default_rng(0)
    labels = np.arange(90) % 3
    features = rng.normal(size=(90, 5)) @ rng.normal(size=(5, 5)) + labels[:, None]
    head = LinearDiscriminant(5, 3)
    for rows in np.array_split(np.arange(90), 4):
        head.observe(torch.tensor(features[rows]), torch.eye(3)[labels[rows]])
    means = np.array([features[labels == label].mean(0) for label in range(3)])
    covariance = np.cov((features - means[labels]).T, bias=True) + 0.25 * features.var(
        0
    ).mean() * np.eye(5)
    densities = np.array(
        [multivariate_normal(mean, covariance).logpdf(features) for mean in means]
    ).T
    logits = head(torch.tensor(features)).numpy()
    margins = [(scores - scores[:, :1]).ravel() for scores in (logits, densities)]
    assert np.corrcoef(*margins)[0, 1] > 0.999999
