"""An ImageNet-sized dataset: time to the first batch, and memory over an epoch and in scoring."""

import os
import re
import subprocess
import sys
import time
from argparse import ArgumentParser
from multiprocessing import active_children
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from pytorch_lightning import Callback

from benchmarks.common import describe_hardware
from heatbox.protocol.map_files import MapEntry, write_metadata

CLASS_COUNT, ANNOTATED_FRACTION = 1000, 0.42  # ImageNet's fraction of training images with boxes
_SCORING_SCRIPT = """
import re, sys
from pathlib import Path
from heatbox.scoring import score_maps
from heatbox.utils.process import configure_allocator
configure_allocator()
score_maps(*map(Path, sys.argv[1:]))
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""
_FIT_SCRIPT = """
import sys, time, albumentations, wandb, heatbox_cli.training.runner, benchmarks.scale
benchmarks.scale.LoaderMonitor.import_end_time = time.perf_counter()
from heatbox_cli.main import main
main(sys.argv[1:])
"""


def write_imagenet(root: Path, image_count: int) -> None:
    """Hard-link one tiny file per class under ImageNet's names, and write the training boxes."""
    rows = ["ImageId,PredictionString"]
    for label in range(CLASS_COUNT):
        (directory := root / "train" / (synset := f"n{label:08d}")).mkdir(parents=True)
        Image.new("RGB", (16, 16), label).save(source_path := f"{directory}/{synset}_0.JPEG")
        for n in range(1, image_count // CLASS_COUNT):
            os.link(source_path, f"{directory}/{synset}_{n}.JPEG")
        rows += [
            f"{synset}_{n},{synset} 1 2 10 12 "
            for n in range(int(ANNOTATED_FRACTION * image_count / CLASS_COUNT))
        ]
    (root / "LOC_train_solution.csv").write_text("\n".join(rows))


def get_worker_megabytes() -> int:
    """Return the total private dirty memory of the DataLoader workers."""
    texts = (Path(f"/proc/{child.pid}/smaps_rollup").read_text() for child in active_children())
    return sum(int(re.search(r"Private_Dirty:\s*(\d+)", text)[1]) for text in texts) // 1000


class LoaderMonitor(Callback):
    """Prints the time to the first batch and the workers' memory over an epoch, then exits."""

    import_end_time = 0.0

    def on_train_batch_start(self, trainer, *_) -> None:
        print(f"first batch {time.perf_counter() - self.import_end_time:.1f} s after the imports")
        if trainer.num_training_batches > 1:
            report_interval, sizes = len(trainer.train_dataloader) // 10, []
            for step, _ in enumerate(trainer.train_dataloader, 1):
                sizes += [get_worker_megabytes()] if step % report_interval == 0 else []
            print(f"The workers' private memory at each tenth of an epoch: {sizes} MB")
        sys.exit(0)


def measure_indexing(directory: Path, image_count: int, include_epoch: bool) -> None:
    write_imagenet(directory / "data", image_count)
    fit_arguments = ["fit", "--config", "cam/imagenet", "--data.root", str(directory / "data")]
    fit_arguments += ["--data.workers=2", "--trainer.callbacks+=benchmarks.scale.LoaderMonitor"]
    environment = os.environ | {"HEATBOX_CACHE": str(directory), "WANDB_MODE": "offline"}
    single_batch = ["--trainer.limit_train_batches=1"]
    runs = {"First start": single_batch, "Second start": single_batch}
    if include_epoch:
        tiny = ("backbone=test_resnet", "pretrained=false", "image_size=16", "output_stride=null")
        runs["With tiny images"] = [f"--model.{option}" for option in tiny]
        runs["With tiny images"] += ["--data.zoom=1", "--data.augment=null", "--data.cache=false"]
    for number, (title, options) in enumerate(runs.items()):
        command = [sys.executable, "-c", _FIT_SCRIPT, *fit_arguments, *options]
        command += [f"--run_dir={directory}/{number}", "--trainer.enable_progress_bar=false"]
        completed = subprocess.run(
            command, env=environment, check=True, stdout=subprocess.PIPE, text=True
        )
        print(f"{title}, {image_count:,} images: {completed.stdout.strip()}", flush=True)


def measure_scoring(directory: Path, map_count: int) -> None:
    window = np.hanning(224)
    np.save(source_path := directory / "0.npy", np.outer(window, window).astype(np.float32))
    for n in range(1, map_count):
        (directory / f"{n}.npy").symlink_to(source_path)
    for count in (map_count // 100, map_count):
        entries = [MapEntry(str(n), 0, (500, 375), [(50, 60, 400, 300)], []) for n in range(count)]
        write_metadata(directory / "metadata", entries)
        start = time.perf_counter()
        peak_kilobytes = subprocess.check_output(
            [sys.executable, "-c", _SCORING_SCRIPT, directory, directory / "metadata"]
        )
        elapsed = time.perf_counter() - start
        print(
            f"Scoring {count:,} maps: {elapsed:.1f} s, peak {int(peak_kilobytes) // 1000} MB",
            flush=True,
        )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["index", "scoring"])
    parser.add_argument("--images", type=int, default=1_281_000)
    parser.add_argument("--maps", type=int, default=50_000)
    parser.add_argument("--no_epoch", action="store_true", help="skip the workers' memory")
    options = parser.parse_args()
    print(describe_hardware())
    with TemporaryDirectory() as directory:
        if options.work == "index":
            measure_indexing(Path(directory), options.images, not options.no_epoch)
        else:
            measure_scoring(Path(directory), options.maps)


if __name__ == "__main__":
    main()
