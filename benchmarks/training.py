"""Whole epochs from an empty cache, against a plain fp32 loop with torchvision's transforms.

Both train the same pretrained ResNet-18 on the same files with the same settings, and are evaluated
on the same held-out images.
"""

import os
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from PIL import Image
from pytorch_lightning import Callback
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.common import describe_hardware, print_speedup, write_photo
from heatbox.data.datasets.cub import CUBCatalog
from heatbox.optim.factory import create_cosine_scheduler, create_optimizer
from heatbox.utils import process
from heatbox.utils.device import select_device
from heatbox_cli.main import main as run_cli
from heatbox_cli.runs.run_directory import RunDirectory

MODEL = "resnet18.a1_in1k"
BATCH_SIZE, VAL_FRACTION = 32, 0.3
LR, BACKBONE_LR, WEIGHT_DECAY = 0.003, 0.0005, 0.05


class BaselineDataset(Dataset):
    def __init__(self, samples, *steps):
        normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.samples = samples
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), normalize])

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index]
        return self.transform(Image.open(sample.path).convert("RGB")), sample.labels[0]


def train_baseline(root: Path, frozen: bool, epochs: int) -> tuple[float, float]:
    torch.manual_seed(0)
    cub, device = CUBCatalog(root, VAL_FRACTION), select_device()
    backbone = timm.create_model(MODEL, pretrained=True, num_classes=0).requires_grad_(not frozen)
    network = torch.nn.Sequential()
    network.backbone, network.head = backbone, torch.nn.Linear(512, len(cub.classes))
    network.to(device).train(not frozen)
    bicubic = transforms.InterpolationMode.BICUBIC
    augment = transforms.RandomCrop(224), transforms.RandomHorizontalFlip()
    dataset = BaselineDataset(
        cub.samples("train"), transforms.Resize((256, 256), bicubic), *augment
    )
    workers = min(8, process.get_cpu_count())
    loader = DataLoader(
        dataset, BATCH_SIZE, True, num_workers=workers, multiprocessing_context="fork"
    )
    optimizer = create_optimizer(network, "adamw", LR, BACKBONE_LR, WEIGHT_DECAY)
    scheduler = create_cosine_scheduler(optimizer, epochs * len(loader), 0.05)
    start = time.perf_counter()
    for _ in range(epochs):
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(network(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    loss.item()
    elapsed = time.perf_counter() - start
    val_dataset = BaselineDataset(cub.samples("val"), transforms.Resize((224, 224), bicubic))
    with torch.no_grad():
        is_correct = [
            network.eval()(x.to(device)).argmax(1).cpu() == y
            for x, y in DataLoader(val_dataset, BATCH_SIZE)
        ]
    return elapsed, float(torch.cat(is_correct).float().mean())


class FitTimer(Callback):
    """Records the start time of `fit` and the end time of its last step."""

    start = end = 0.0

    def on_fit_start(self, *_):
        FitTimer.start = time.perf_counter()

    def on_train_batch_end(self, *_):
        FitTimer.end = time.perf_counter()


def train_heatbox(root: Path, frozen: bool, epochs: int) -> tuple[float, float]:
    from benchmarks.training import FitTimer  # the class that the CLI imports, not __main__'s

    with TemporaryDirectory() as directory:
        os.environ["HEATBOX_CACHE"] = f"{directory}/cache"
        options = {
            "config": "cam/cub", "run_dir": f"{directory}/run", "data.root": root,
            "data.val_fraction": VAL_FRACTION, "data.batch_size": BATCH_SIZE,
            "data.views": 2 if frozen else "null", "model.backbone": MODEL, "model.frozen": frozen,
            "model.head": "linear", "model.output_stride": "null", "model.label_smoothing": 0,
            "model.lr": LR, "model.backbone_lr": BACKBONE_LR, "model.weight_decay": WEIGHT_DECAY,
            "trainer.max_epochs": epochs, "trainer.check_val_every_n_epoch": epochs,
            "trainer.enable_progress_bar": False,
            "trainer.callbacks+": "benchmarks.training.FitTimer",
        }  # fmt: skip
        with open(os.devnull, "w") as sink, redirect_stdout(sink), redirect_stderr(sink):
            run_cli(["fit", *(f"--{name}={value}" for name, value in options.items())])
        metrics = RunDirectory(Path(directory) / "run").metrics
        return FitTimer.end - FitTimer.start, metrics["val/top1"]


def generate_dataset(root: Path, image_count: int, class_count: int = 6) -> Path:
    """Write synthetic scenes in CUB's layout."""
    with ProcessPoolExecutor(process.get_cpu_count(), get_context("fork")) as pool:
        paths = [root / "images" / f"{n}.jpg" for n in range(image_count)]
        list(pool.map(write_photo, paths, range(image_count), cycle(range(6)), chunksize=16))
    lists = {
        "classes": (f"{n} {n}" for n in range(class_count)),
        "images": (f"{n} {n}.jpg" for n in range(image_count)),
        "image_class_labels": (f"{n} {n % class_count}" for n in range(image_count)),
        "train_test_split": (f"{n} 1" for n in range(image_count)),
    }
    for name, lines in lists.items():
        (root / f"{name}.txt").write_text("\n".join(lines))
    return root


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, help="a CUB_200_2011 directory; default: synthetic")
    parser.add_argument("--images", type=int, default=400, help="synthetic image count")
    parser.add_argument("--frozen_epochs", type=int, default=8)
    parser.add_argument("--tuned_epochs", type=int, default=2)
    options = parser.parse_args()
    print(describe_hardware())
    with TemporaryDirectory() as directory:
        root = options.root or generate_dataset(Path(directory), options.images)
        for frozen, epochs in ((False, options.tuned_epochs), (True, options.frozen_epochs)):
            results = []
            # Each runs in a new process, which starts with the default allocator.
            for train in (train_baseline, train_heatbox):
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    results.append(pool.submit(train, root, frozen, epochs).result())
            (baseline_seconds, baseline_top1), (heatbox_seconds, heatbox_top1) = results
            workload = f"{epochs} epochs, {'frozen' if frozen else 'fine-tuned'}"
            note = f"Top-1 {baseline_top1:.1%} and {heatbox_top1:.1%}."
            print_speedup(workload, "plain loop", baseline_seconds, heatbox_seconds, note)


if __name__ == "__main__":
    main()
