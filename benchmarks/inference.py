"""Each method's inference time by image count, through the Python API and `heatbox predict`.

The baseline is the method's backbone alone: plain timm in fp32, one file at a time, with no maps or
boxes. Weights are random.
"""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import timm
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import heatbox
from benchmarks.common import describe_hardware, measure_seconds, run_heatbox, write_photo
from heatbox import networks
from heatbox.checkpoint.serialization import write_network
from heatbox.records import Classes
from heatbox.utils import process
from heatbox.utils.device import select_device

CLASSES = Classes(*[tuple(map(str, range(20)))] * 2)
DINO = "vit_small_patch14_reg4_dinov2.lvd142m"
_BASELINE_IMAGE_COUNT = 8


class NetworkConfig(NamedTuple):
    factory: Callable[..., networks.Network]
    backbone: str
    size: int
    settings: dict = {}  # noqa: RUF012


def _create_gcnet(*arguments: object, **settings: object) -> networks.Network:
    classifier = networks.CamNetwork(
        CLASSES, "mobilenetv3_large_100", pretrained=False, image_size=192
    )
    return networks.GCNetwork(*arguments, classifier, **settings)


NETWORKS = {
    "cam": NetworkConfig(networks.CamNetwork, "resnet50.a1_in1k", 224),
    "affinity": NetworkConfig(networks.AffinityNetwork, DINO, 392),
    "gcnet": NetworkConfig(_create_gcnet, DINO, 224),
    "rcnn": NetworkConfig(networks.RCNNNetwork, DINO, 392),
    "relation": NetworkConfig(networks.RelationNetwork, DINO, 224, {"frozen": True, "pool": True}),
    "vqa": NetworkConfig(networks.VQANetwork, "mobilenetv3_large_100", 224, {"words": ["what"]}),
}


def write_checkpoint(method: str, directory: Path) -> Path:
    factory, backbone, size, settings = NETWORKS[method]
    torch.manual_seed(0)
    network = factory(CLASSES, backbone, pretrained=False, image_size=size, **settings)
    write_network(network, path := directory / f"{method}.ckpt")
    return path


@torch.no_grad()
def measure_backbone_seconds(config: NetworkConfig, image_paths: list[Path]) -> float:
    device, size = select_device(), config.size
    options = {"img_size": size} if config.backbone == DINO else {}
    model = timm.create_model(config.backbone, **options).eval().to(device)

    def run_backbone(paths: list[Path]) -> None:
        for path in paths:
            model(to_tensor(Image.open(path).resize((size, size)))[None].to(device))

    run_backbone(image_paths[:1])
    return measure_seconds(lambda: run_backbone(image_paths)) / len(image_paths)


def measure_method(
    method: str,
    directory: Path,
    image_paths: list[Path],
    image_counts: list[int],
    baseline_seconds: float,
) -> None:
    model = write_checkpoint(method, directory)
    load_options = {
        "relation": {"support": directory / "support"},
        "vqa": {"question": "what"},
    }.get(method, {})
    predictor = heatbox.load(model, **load_options)
    predictor(image_paths[0])
    options = [f"--{name}={value}" for name, value in load_options.items()]
    options.append(f"--out={directory / 'out'}")
    api_seconds = [measure_seconds(lambda n=n: predictor(image_paths[:n])) for n in image_counts]
    cli_seconds = [
        measure_seconds(
            lambda n=n: run_heatbox("predict", model, *image_paths[:n], *options, cache=directory)
        )
        for n in image_counts
    ]
    total_baseline_seconds = baseline_seconds * image_counts[-1]
    formatted = ["; ".join(f"{time:.2f}" for time in times) for times in (api_seconds, cli_seconds)]
    print(
        f"{method}, {'; '.join(map(str, image_counts))} images: Python {formatted[0]} s, "
        f"the command with overlays {formatted[1]} s. The backbone alone "
        f"{total_baseline_seconds:.2f} s: {total_baseline_seconds / api_seconds[-1]:.2f}x.",
        flush=True,
    )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[1, 8, 80])
    parser.add_argument("--methods", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    options = parser.parse_args()
    print(describe_hardware())
    with TemporaryDirectory() as name:
        directory = Path(name)
        image_paths = [
            write_photo(directory / f"{n}.jpg", n, n % 6) for n in range(max(options.images))
        ]
        for n in range(5):
            write_photo(directory / "support" / f"{n}.jpg", n, n)
        # The baseline runs first, with the default allocator.
        baseline_seconds = {
            m: measure_backbone_seconds(NETWORKS[m], image_paths[:_BASELINE_IMAGE_COUNT])
            for m in options.methods
        }
        process.configure_allocator()
        for method in options.methods:
            measure_method(
                method, directory, image_paths, sorted(options.images), baseline_seconds[method]
            )


if __name__ == "__main__":
    main()
