"""ResNet-50 heatmaps of image files, against TorchCAM and pytorch-grad-cam, one image per call."""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from PIL import Image
from pytorch_grad_cam import GradCAM
from torchcam.methods import CAM
from torchvision.transforms.functional import normalize, resize, to_tensor

import heatbox
from benchmarks.common import describe_hardware, measure_seconds, print_speedup, write_photo
from heatbox.export import Inputs
from heatbox.maps import Heatmap
from heatbox.utils import device, process

MODEL = "resnet50.a1_in1k"


def load_image(path: Path) -> torch.Tensor:
    image = resize(Image.open(path).convert("RGB"), [224, 224], Image.Resampling.BICUBIC)
    pixels = normalize(to_tensor(image), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return pixels[None].to(device.select_device())


def compare_extractors(image_paths: list[Path]) -> None:
    model = timm.create_model(MODEL, pretrained=True).eval().to(device.select_device())
    times, maps = {}, {}

    def measure_extractor(name, workload):
        workload(image_paths[:2])
        times[name] = measure_seconds(lambda: maps.update({name: workload(image_paths)}))

    # The baselines run first, with the default allocator.
    with CAM(model, "layer4", "fc") as extractor, torch.no_grad():
        measure_extractor(
            "TorchCAM",
            lambda paths: [
                extractor(int(model(load_image(path)).argmax()))[0].cpu() for path in paths
            ],
        )
    with GradCAM(model, [model.layer4[-1]]) as extractor:
        measure_extractor(
            "pytorch-grad-cam", lambda paths: [extractor(load_image(path), None) for path in paths]
        )
    process.configure_allocator()
    predictor = heatbox.load(MODEL)
    measure_extractor(
        "heatbox", lambda paths: [result.objects[0].heatmap for result in predictor(paths)]
    )
    correlation = np.median(
        [
            np.corrcoef(Heatmap.from_raw(baseline[0]).scores.ravel(), heatmap.scores.ravel())[0, 1]
            for baseline, heatmap in zip(maps["TorchCAM"], maps["heatbox"], strict=True)
        ]
    )
    workload = f"{len(image_paths)} maps"
    print_speedup(
        workload, "TorchCAM", times["TorchCAM"], times["heatbox"], f"Correlation {correlation:.4f}."
    )
    print_speedup(workload, "pytorch-grad-cam", times["pytorch-grad-cam"], times["heatbox"])


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=96)
    parser.add_argument("--folder", type=Path, help="an image directory; default: synthetic images")
    options = parser.parse_args()
    print(describe_hardware())
    if options.folder:
        return compare_extractors(list(Inputs([options.folder]))[: options.images])
    with TemporaryDirectory() as directory:
        compare_extractors(
            [write_photo(Path(directory) / f"{n}.jpg", n) for n in range(options.images)]
        )


if __name__ == "__main__":
    main()
