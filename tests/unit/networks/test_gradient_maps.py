import shutil

import pytest
import torch

from heatbox.maps import Heatmap
from heatbox.networks import CamNetwork
from heatbox.records import Classes
from tests.helpers.commands import read_metrics, run_command

CLASSES = Classes(("a", "b"), ("a", "b"))


@pytest.mark.parametrize("source", ["gradcam", "layercam"])
@pytest.mark.parametrize(
    ("backbone", "layer"),
    [("test_resnet", None), ("test_resnet", "layer2"), ("test_vit", "blocks.2")],
)
def test_gradient_maps_match_reference_formulas_in_inference_mode(source, backbone, layer):
    torch.manual_seed(0)
    options = {"map_source": source, "map_layers": layer and [layer], "image_size": 128}
    network = CamNetwork(CLASSES, backbone, pretrained=False, **options).eval()
    torch.nn.init.normal_(network.classifier.weight)
    images, activations = torch.randint(256, (2, 3, 128, 128)).byte(), []
    with torch.inference_mode():
        actual = network(images.clone()).evidence(1, 0)

    if layer:
        network.backbone.model.get_submodule(layer).register_forward_hook(
            lambda *a: activations.append(a[2])
        )
    features = network.backbone.forward_unfused(images[1:].float().requires_grad_())
    activation = activations[0] if layer else features
    (gradient,) = torch.autograd.grad(network.classifier(features.mean((2, 3)))[0, 0], activation)
    if activation.ndim == 3:
        activation, gradient = (t[:, 1:].mT.unflatten(2, (8, 8)) for t in (activation, gradient))
    weights = gradient.mean((2, 3), keepdim=True) if source == "gradcam" else gradient.relu()
    expected = (weights * activation).sum(1)[0].relu().detach()
    assert expected.max() > expected.min()
    torch.testing.assert_close(
        *(Heatmap.from_raw(m).scores for m in (actual, expected)), atol=1e-3, rtol=0
    )


def test_map_source_can_change_at_test_time(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    options = ("--model.map_source", "layercam", "--model.map_layers", "[layer1, layer2]")
    run_command("test", "--run_dir", run, *options)
    scores, cam_scores = read_metrics(run), read_metrics(trained)
    assert scores["test/top1"] == cam_scores["test/top1"]
    assert cam_scores["test/pxap"] != scores["test/pxap"] > scores["test/centre_pxap"] + 0.2
