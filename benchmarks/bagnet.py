"""BagNet-33's per-pixel heatmap and training step, against an fp32 baseline."""

import resource
from argparse import ArgumentParser
from copy import deepcopy

import numpy as np
import torch
from torch.nn.functional import cross_entropy, pad

from benchmarks.common import describe_hardware, measure_min_seconds, measure_seconds, print_speedup
from heatbox.checkpoint.factory import load_network
from heatbox.evidence import Evidence
from heatbox.networks import BagNetwork
from heatbox.records import Classes
from heatbox.utils import process
from heatbox.utils.device import autocast, select_device, select_dtype

CLASSES = Classes(*[tuple(map(str, range(1000)))] * 2)
IMAGE_SIZE, PATCH_SIZE = 224, 33


def create_baseline_model(network: BagNetwork) -> torch.nn.Module:
    """Return a sequential copy of `network` in the default memory format."""
    backbone = network.backbone.model
    layers = backbone.conv1, backbone.conv2, backbone.bn1, backbone.act1, *backbone.blocks()
    head = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), network.classifier
    return deepcopy(torch.nn.Sequential(*layers, *head)).to(memory_format=torch.contiguous_format)


@torch.no_grad()
def classify_patches(
    model: torch.nn.Module, pixels: torch.Tensor, patch_count: int, batch_size: int
) -> np.ndarray:
    """Return class 0's logits for the first `patch_count` pixels, from one patch each."""
    padded = pad(pixels, [PATCH_SIZE // 2] * 4)[0]
    grid = padded.unfold(1, PATCH_SIZE, 1).unfold(2, PATCH_SIZE, 1)
    row_count = -(-patch_count // IMAGE_SIZE)
    patches = grid[:, :row_count].permute(1, 2, 0, 3, 4).flatten(0, 1)[:patch_count]
    logits = [model(chunk.contiguous())[:, 0] for chunk in patches.split(batch_size)]
    return torch.cat(logits).cpu().numpy()


def measure_step_seconds(classify, parameters, images: torch.Tensor, step_count: int) -> float:
    optimizer = torch.optim.SGD(parameters, 1e-3, momentum=0.9)
    labels = torch.zeros(len(images), dtype=torch.long, device=images.device)

    def run_step() -> None:
        optimizer.zero_grad()
        cross_entropy(classify(images), labels).backward()
        optimizer.step()

    return measure_min_seconds(run_step, step_count)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["map", "step"])
    parser.add_argument("--patches", type=int, default=2000, help="of 50,176; time is extrapolated")
    parser.add_argument("--batch_size", type=int, help="default: 100 patches, or 4 images")
    parser.add_argument("--model", help="a trained BagNet-33, instead of random weights")
    options = parser.parse_args()
    print(describe_hardware())
    torch.manual_seed(0)
    device = select_device()
    network = (load_network(options.model) if options.model else BagNetwork(CLASSES)).to(device)
    images = torch.randint(
        256, (options.batch_size or 4, 3, IMAGE_SIZE, IMAGE_SIZE), device=device
    ).byte()
    # The baseline runs first, with the default allocator.
    if options.work == "step":
        model = create_baseline_model(network)
        pixels = network.backbone.normalize(images).contiguous()
        baseline_seconds = measure_step_seconds(model, model.parameters(), pixels, 3)
        process.configure_allocator()
        classify = autocast(device)(network.classify)
        heatbox_seconds = measure_step_seconds(classify, network.parameters(), images, 3)
        return print_speedup(
            f"A step of {len(images)} images", "plain fp32", baseline_seconds, heatbox_seconds
        )
    if not options.model:
        for layer in network.modules():
            layer.momentum = None  # one forward pass then sets the batch norm statistics
        with torch.no_grad():
            network.classify(images[:2, :, :129, :129])
    model = create_baseline_model(network).eval()
    pixels, heatmaps = network.backbone.normalize(images[:1]), []
    patch_count, batch_size = options.patches, options.batch_size or 100
    loop_seconds = measure_seconds(
        lambda: heatmaps.append(classify_patches(model, pixels, patch_count, batch_size))
    )
    reference = classify_patches(model.double(), pixels.double(), IMAGE_SIZE, 16)
    process.configure_allocator()
    image = images[0].permute(1, 2, 0).cpu().numpy()
    for exact in {select_dtype(device) == torch.float32, True}:
        heatbox_seconds = measure_seconds(
            lambda exact=exact: heatmaps.append(Evidence(network, exact).pixels(image, 0))
        )
        max_difference = np.abs(heatmaps[-1].ravel()[:patch_count] - heatmaps[0]).max()
        max_logit = np.abs(heatmaps[0]).max()
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        heatbox_error, loop_error = (
            np.abs(heatmap.ravel()[:IMAGE_SIZE] - reference).max()
            for heatmap in (heatmaps[-1], heatmaps[0])
        )
        note = (
            f"They differ by {max_difference:.0e} at most, on logits up to {max_logit:.0f}. "
            f"Error of one row against fp64: heatbox {heatbox_error:.0e}, loop {loop_error:.0e}. "
            f"The process peaked at {peak_gigabytes:.2f} GB."
        )
        workload = f"Every pixel, {'fp32' if exact else 'half precision'}"
        baseline_seconds = loop_seconds * IMAGE_SIZE**2 / patch_count
        print_speedup(workload, "the patch loop", baseline_seconds, heatbox_seconds, note)


if __name__ == "__main__":
    main()
