import pytest
import timm
import torch
from torch import nn

from heatbox import HeatboxError
from heatbox.losses.classification import label_loss
from heatbox.networks import CamNetwork
from heatbox.networks.layers.conv_bn_fusion import fuse_for_inference
from heatbox.optim.factory import create_optimizer
from heatbox.records import Classes
from heatbox_cli.training.distributed import TimmSyncBatchNorm

CLASSES = Classes(("n03888257", "n01440764"), ("parachute", "tench"))
IMAGENET_INDICES = [701, 0]


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(0)


def create_images(size=64, count=3):
    return torch.randint(256, (count, 3, size, size), dtype=torch.uint8)


def create_cam(backbone="test_resnet", **options):
    return CamNetwork(CLASSES, backbone, **{"pretrained": False, "image_size": 64} | options)


def randomize_norms(model):
    """Initial norms are the identity, which would hide an incorrect fusion."""
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    return model.eval()


@pytest.mark.parametrize(
    ("backbone", "options", "side"),
    [
        ("test_resnet", {}, 2),
        ("test_resnet", {"output_stride": 8}, 8),
        ("test_resnet", {"cut": 1, "head": "conv", "head_channels": 8}, 4),
        ("test_efficientnet", {"cut": 2}, 8),
        ("test_convnext", {}, 2),
        ("mobilenetv3_small_050", {}, 2),
        ("test_vit", {}, 4),
        ("test_vit", {"cut": 1}, 4),
        ("test_vit3", {}, 4),
        ("pit_ti_224", {}, 2),
        ("pvt_v2_b0", {}, 2),
        ("swin_tiny_patch4_window7_224", {}, 2),
        ("swin_tiny_patch4_window7_224", {"cut": 1}, 4),
    ],
)
def test_cam_maps_average_to_logits_and_use_every_trainable_weight(backbone, options, side):
    network = create_cam(backbone, frozen=False, **options).eval()
    prediction = network(create_images())
    assert prediction.maps.shape == (3, 2, side, side)
    averaged = prediction.maps.mean((2, 3)) + network.classifier.bias
    torch.testing.assert_close(averaged, prediction.logits, atol=1e-4, rtol=1e-4)
    network.logits(network.encode(create_images(), for_training=True)).sum().backward()
    assert all(p.grad is not None for p in network.parameters() if p.requires_grad)


def test_vit_feature_map_excludes_class_and_register_tokens():
    network, batch = create_cam("vit_small_patch14_reg4_dinov2", image_size=28), create_images(28)
    backbone = network.backbone
    expected = backbone.model.forward_intermediates(
        backbone.normalize(batch), indices=1, norm=True, intermediates_only=True
    )
    torch.testing.assert_close(network.encode(batch), expected[0], atol=1e-4, rtol=1e-4)


def test_cam_supports_max_pooling_and_positive_weights():
    network, batch = (
        create_cam(pooling="max", positive_weights=True, frozen=False).eval(),
        create_images(),
    )
    features, weight = network.encode(batch), network.classifier.weight
    prediction = network(batch)
    torch.testing.assert_close(prediction.logits, network.classifier(features.amax((2, 3))))
    torch.testing.assert_close(
        prediction.maps, torch.einsum("kc,bchw->bkhw", weight.relu(), features)
    )
    torch.testing.assert_close(network.logits(network.encode(batch, True)), prediction.logits)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_pretrained_head_matches_timm_logits_by_wordnet_id(tmp_path, name):
    model, batch = randomize_norms(timm.create_model(name)), create_images()
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    network = create_cam(name, head="stock", pretrained=str(tmp_path / "weights.pth")).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected, prediction = model((batch / 255 - mean) / std)[:, IMAGENET_INDICES], network(batch)
    torch.testing.assert_close(prediction.logits, expected, atol=1e-3, rtol=1e-4)
    averaged = prediction.maps.mean((2, 3)) + network.classifier.bias
    torch.testing.assert_close(averaged, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["test_vit", "mobilenetv3_small_050"])
def test_pretrained_head_is_rejected_if_not_linear(tmp_path, name):
    torch.save(timm.create_model(name).state_dict(), tmp_path / "weights.pth")
    with pytest.raises(HeatboxError, match="no exact CAM"):
        create_cam(name, head="stock", pretrained=str(tmp_path / "weights.pth"))


@pytest.mark.parametrize(
    ("backbone", "options", "message"),
    [
        ("resnet5O", {}, "Did you mean resnet50"),
        ("resnet50.nothing", {}, "resnet50.a1_in1k"),
        ("test_vit", {"output_stride": 16}, "output_stride"),
        ("test_vit", {"image_size": 70}, "multiple of 16"),
        ("test_resnet", {"cut": 9}, "cut 9"),
        ("test_resnet", {"pretrained": "nowhere.pth"}, "nowhere.pth"),
        ("test_resnet", {"head": "stock", "pooling": "max"}, "avg pooling"),
        ("test_resnet", {"dropout": 2}, "dropout must be at least 0 and below 1, got 2"),
        ("test_resnet", {"head_channels": 0}, "head_channels must be at least 1, got 0"),
    ],
)
def test_cam_rejects_invalid_options(backbone, options, message):
    with pytest.raises(HeatboxError, match=message):
        create_cam(backbone, **options)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit"])
@pytest.mark.parametrize("cut", [0, 1])
def test_weights_file_is_loaded_or_rejected(tmp_path, name, cut):
    state, path = timm.create_model(name).state_dict(), tmp_path / "weights.pth"
    torch.save({key: torch.full_like(value, 3) for key, value in state.items()}, path)
    assert all(
        (p - 3).abs().max() < 1e-4
        for p in create_cam(name, cut=cut, pretrained=str(path)).backbone.parameters()
    )
    torch.save({"nonsense": torch.zeros(1)}, path)
    with pytest.raises(HeatboxError, match=r"weights\.pth"):
        create_cam(name, cut=cut, pretrained=str(path))


def test_sync_batch_norm_keeps_timm_activations():
    network, batch = create_cam("test_efficientnet", frozen=False).eval(), create_images()
    expected, sync = network(batch).maps, TimmSyncBatchNorm()
    converted = sync.revert(sync.apply(network))
    assert any(isinstance(module, nn.SyncBatchNorm) for module in converted.modules())
    torch.testing.assert_close(converted(batch).maps, expected)


def test_frozen_backbone_keeps_weights_and_batch_norm_statistics():
    network, batch = create_cam(frozen=True).train(), create_images()
    before = {name: value.clone() for name, value in network.backbone.state_dict().items()}
    optimizer = create_optimizer(network, "adamw", 0.1, None, 0.1)
    network.logits(network.encode(batch, True)).square().sum().backward()
    optimizer.step()
    assert all(
        torch.equal(before[name], value) for name, value in network.backbone.state_dict().items()
    )
    torch.testing.assert_close(network(batch).maps[:1], network(batch[:1]).maps)


def test_optimizer_uses_separate_backbone_learning_rate():
    network = create_cam(frozen=False)
    groups = create_optimizer(network, "sgd", 0.5, 0.01, 0.1).param_groups
    settings = {
        p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]
    }
    assert settings[network.classifier.weight] == (0.5, 0.1)
    assert settings[network.classifier.bias] == (0.5, 0)
    assert settings[network.backbone.model.layer1[0].conv1.weight] == (0.01, 0.1)


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

    def forward(self, pixels):
        convolved = self.conv(pixels)
        return self.norm(convolved) + convolved


@pytest.mark.parametrize(
    ("build", "is_fused"),
    [
        (lambda: timm.create_model("test_resnet"), True),
        (lambda: timm.create_model("test_efficientnet"), True),
        (ResidualBlock, False),
    ],
)
def test_conv_bn_fusion_preserves_output(build, is_fused):
    model, probe, pixels = (
        randomize_norms(build()),
        torch.randn(1, 3, 64, 64),
        torch.randn(2, 3, 64, 64),
    )
    fused_model = fuse_for_inference(model, lambda model: model(probe), torch.float32)
    assert any(isinstance(module, nn.BatchNorm2d) for module in fused_model.modules()) != is_fused
    torch.testing.assert_close(fused_model(pixels), model(pixels), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", "test_convnext"])
def test_cam_maps_are_fp32_under_autocast(backbone):
    network, batch = create_cam(backbone, head="conv", head_channels=8).eval(), create_images()
    exact = network(batch).maps
    with torch.autocast("cpu", torch.bfloat16):
        maps = network(batch).maps
    assert maps.dtype == torch.float32
    assert 0 < (maps - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("frozen", [False, True])
def test_depthwise_gradients_match_under_autocast(frozen):
    network = create_cam("test_convnext", frozen=frozen, head="conv", head_channels=8).eval()
    pixels, gradients = create_images().float().requires_grad_(), []
    for half in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            loss = network.classify(pixels).float().square().sum()
        gradients += torch.autograd.grad(loss, pixels)
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


def test_ignored_labels_have_no_gradient():
    logits = torch.zeros(1, 3, requires_grad=True)
    label_loss(logits, torch.tensor([[1, 0, -1]], dtype=torch.int8), multilabel=True).backward()
    assert logits.grad.tolist() == [[-0.5, 0.5, 0]]
