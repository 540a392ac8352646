"""Command latency: help, usage errors, and `predict` on one image against loading its model."""

import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import describe_hardware, measure_min_seconds, write_photo
from benchmarks.inference import NETWORKS, write_checkpoint

HEATBOX = (sys.executable, "-m", "heatbox_cli")
PRETRAINED_MODEL = "resnet50.a1_in1k"
# The baseline builds the backbone and reads the weights, and processes no image.
_LOADING_SCRIPT = """
import sys, timm, torch
timm.create_model(sys.argv[1], pretrained=len(sys.argv) == 2)
[torch.load(path, weights_only=True) for path in sys.argv[2:]]
"""


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    repeat_count = parser.parse_args().repeats

    def measure_command(*command: object, check: bool = True) -> float:
        arguments = [*map(str, command)]
        return measure_min_seconds(
            lambda: subprocess.run(arguments, capture_output=True, check=check), repeat_count
        )

    print(describe_hardware())
    for line in ("--help", "fit --help", "fti", "fit --config cam/scens", "test --run_dir nowhere"):
        seconds = measure_command(*HEATBOX, *line.split(), check=False)
        print(f"heatbox {line}: {seconds:.2f} s", flush=True)
    with TemporaryDirectory() as name:
        directory = Path(name)
        image_path = write_photo(directory / "photo.jpg", 0)
        models = {PRETRAINED_MODEL: (PRETRAINED_MODEL, [PRETRAINED_MODEL])}
        for method in ("affinity", "rcnn"):
            path = write_checkpoint(method, directory)
            models[method] = path, [NETWORKS[method].backbone, path]
        for title, (model, loading_arguments) in models.items():
            baseline_seconds = measure_command(
                sys.executable, "-c", _LOADING_SCRIPT, *loading_arguments
            )
            heatbox_seconds = measure_command(
                *HEATBOX, "predict", model, image_path, "--out", directory / "out"
            )
            print(
                f"predict, one image, {title}: {heatbox_seconds:.2f} s, of which imports and "
                f"weights {baseline_seconds:.2f} s: {heatbox_seconds - baseline_seconds:+.2f} s, "
                f"{heatbox_seconds / baseline_seconds:.2f}x as long.",
                flush=True,
            )


if __name__ == "__main__":
    main()
