"""A GC-Net training step, against an fp32 baseline with the same networks and random weights."""

from argparse import ArgumentParser
from copy import deepcopy

import torch
from torch.nn.functional import cross_entropy, interpolate

from benchmarks.common import describe_hardware, measure_min_seconds, print_speedup
from heatbox.networks import CamNetwork
from heatbox.records import Batch, Classes
from heatbox.utils import process
from heatbox.utils.device import autocast, select_device
from lightning_modules import GCNet

CLASSES = Classes(*[tuple(map(str, range(50)))] * 2)
CONFIGS = {
    "cub_quick's networks, features cached": (
        {"backbone": "vit_small_patch14_dinov2"},
        ("mobilenetv3_large_100", 192),
    ),
    "two ResNet-18s, the detector fine-tuned": (
        {"backbone": "resnet18", "frozen": False, "head": "pooled"},
        ("resnet18", 224),
    ),
}


def build_model(options: dict, classifier_config: tuple[str, int]) -> GCNet:
    model = GCNet(pretrained=False, generator="arctan", **options)
    name, size = classifier_config
    classifier = CamNetwork(CLASSES, name, pretrained=False, frozen=False, image_size=size)
    model.receive("classifier", classifier)
    model.network = model.build_network(CLASSES, pretrained=False)
    return model.to(select_device()).train()


def create_baseline_step(model: GCNet, images: torch.Tensor, labels: torch.Tensor):
    """Use the default memory format, no feature cache, and two classifier forward passes."""
    network = deepcopy(model.network).to(memory_format=torch.contiguous_format)
    classifier, detector = network.classifier.module, network.backbone
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], 1e-4)
    pixels = ((images - detector.mean) / detector.std).contiguous()

    def classify(masked: torch.Tensor) -> torch.Tensor:
        features = classifier.backbone.model.forward_features(masked)
        return classifier.classifier(features.mean((2, 3)))

    def run_step() -> None:
        shapes = network.head(detector.to_feature_map(detector.model.forward_features(pixels)))
        resized = interpolate(pixels, classifier.preprocessing.size, mode="bilinear")
        masks = model.generator(shapes, resized.shape[-1])
        background_log_probs = classify(resized * (1 - masks)).log_softmax(1)
        loss = cross_entropy(classify(resized * masks), labels)
        negative_entropy = (background_log_probs.exp() * background_log_probs).sum(1).mean()
        loss += negative_entropy + 2.5 * shapes[:, 2:4].prod(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return run_step


def create_heatbox_step(model: GCNet, images: torch.Tensor, labels: torch.Tensor):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
    targets = torch.eye(len(CLASSES), device=images.device)[labels]
    with autocast(images.device):
        cached_features = model.network.encode(images) if model.network.backbone.frozen else None

    def run_step() -> None:
        with autocast(images.device):
            features = model.network.encode(images) if cached_features is None else cached_features
            loss = model.training_step(Batch(targets, images, features))["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return run_step


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    print(describe_hardware())
    device, batch_size = select_device(), options.batch_size
    images = torch.randint(256, (batch_size, 224, 224, 3), device=device).byte().permute(0, 3, 1, 2)
    labels = torch.randint(len(CLASSES), (batch_size,), device=device)
    models = {name: build_model(*config) for name, config in CONFIGS.items()}
    # The baseline runs first, with the default allocator.
    baseline_seconds = {
        n: measure_min_seconds(create_baseline_step(m, images, labels), options.steps)
        for n, m in models.items()
    }
    process.configure_allocator()
    for name, model in models.items():
        heatbox_seconds = measure_min_seconds(
            create_heatbox_step(model, images, labels), options.steps
        )
        print_speedup(
            f"{batch_size} images, {name}", "plain fp32", baseline_seconds[name], heatbox_seconds
        )


if __name__ == "__main__":
    main()
