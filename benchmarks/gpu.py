"""Each method's GPU recipe through `heatbox fit`, on synthetic data with random weights.

Throughput after the first epoch is compared with two loops over batches that are already on the
device: the same step; and the same loss in fp32, in the default memory format, with frozen
backbones run at each step. Neither reads a file, so both are faster than a real loop would be.
"""

import json
import os
import sys
import time
from argparse import ArgumentParser
from collections import deque
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from pytorch_lightning import Callback

from benchmarks.common import describe_hardware, measure_seconds
from benchmarks.training import generate_dataset
from callbacks import TrainingMonitor
from heatbox.networks.backbone import Backbone
from heatbox.optim.factory import create_optimizer
from heatbox.utils import device
from heatbox_cli.main import main as run_cli

SHORT_CLASSIFIER_STAGE = (
    "--stages.classifier.model.pretrained=false --stages.classifier.trainer.max_epochs=1 "
    "--stages.classifier.trainer.limit_train_batches=1"
)
# By name: the module that is timed, and its recipe. PHOTOS is replaced by the data options.
RUNS = {
    "cam": ("CAM", "cam/cub PHOTOS"),
    "bagnet": ("BagNet", "bagnet/cub PHOTOS"),
    "gcnet": ("GCNet", f"gcnet/cub PHOTOS {SHORT_CLASSIFIER_STAGE}"),
    "affinity": ("Affinity", "affinity/cub PHOTOS"),
    "relation": ("Relation", "relation/cub PHOTOS --data.epoch_episodes=200"),
    "glyphs": (
        "Relation",
        "relation/glyphs --model.widths=[48,128,128,96] --model.relation_width=64 "
        "--data.ways=32 --data.epoch_episodes=500",
    ),
    "rcnn": (
        "RegionTuning",
        "rcnn/scenes --model.backbone=vit_base_patch14_reg4_dinov2 --model.image_size=518 "
        "--model.cut=0 --model.proposals=2000 --model.head_channels=96 --model.width=1024 "
        "--data.train_images=320 --stages.finetune.model.sampled=128 "
        "--stages.finetune.model.backbone_lr=1e-5 --stages.finetune.trainer.max_epochs=3",
    ),
    "probe": ("Probe", "probe/cub_quick PHOTOS"),
    "vqa": ("VQA", "vqa/scenes --model.cut=0 --model.image_size=224 --data.batch_size=64"),
}


def measure_throughput(module, batches, optimizer, context) -> float:
    """Return images per second, measured over about one second."""

    def run_steps(step_count: int) -> None:
        for batch in islice(cycle(batches), step_count):
            with context():
                output = module.training_step(batch)
            loss = output["loss"] if isinstance(output, dict) else output
            optimizer.zero_grad()
            loss.backward()
            if max_norm := module.trainer.gradient_clip_val:
                torch.nn.utils.clip_grad_norm_(module.parameters(), max_norm)
            optimizer.step()

    run_steps(3)
    step_count = max(5, int(3 / measure_seconds(lambda: run_steps(3))))
    return step_count * len(batches[0]) / measure_seconds(lambda: run_steps(step_count))


def measure_baseline_throughput(module, batches) -> float:
    """Disable channels-last and batch norm fusion for the rest of this process, then measure."""
    device.MEMORY_FORMAT, Backbone.forward = torch.contiguous_format, Backbone.forward_unfused
    module.to(memory_format=torch.contiguous_format)
    size = module.network.preprocessing.size
    noise = torch.randint(256, (len(batches[0]), 3, size, size), device=module.device).byte()
    uncached_batches = [replace(batch, images=noise, features=None) for batch in batches]
    optimizer = create_optimizer(module, module.hparams["optimizer"], 1e-6, None, 0)
    return measure_throughput(module, uncached_batches, optimizer, nullcontext)


class ThroughputReporter(Callback):
    """Prints the throughput of the module in `RUNS[name]`, and exits the process."""

    def __init__(self, name: str):
        self.name, self.batches, self.image_count = name, deque(maxlen=5), 0

    def on_train_epoch_start(self, trainer, _) -> None:
        self.monitor = next(
            callback for callback in trainer.callbacks if isinstance(callback, TrainingMonitor)
        )
        if trainer.current_epoch == 1:
            self.image_count, self.initial_wait = 0, self.monitor.data_wait_seconds
            self.start = time.perf_counter()

    def on_train_batch_end(self, _, __, ___, batch, ____) -> None:
        self.image_count += len(batch)
        self.batches.append(batch)

    def on_train_epoch_end(self, trainer, module) -> None:
        if type(module).__name__ != RUNS[self.name][0] or trainer.current_epoch < 2:
            return
        elapsed, batches = time.perf_counter() - self.start, list(self.batches)[:-1]
        throughput = self.image_count / elapsed
        wait_fraction = (self.monitor.data_wait_seconds - self.initial_wait) / elapsed
        context = trainer.precision_plugin.forward_context
        step_throughput = measure_throughput(module, batches, trainer.optimizers[0], context)
        baseline_throughput = measure_baseline_throughput(module, batches)
        print(
            f"{self.name}: {throughput:.0f} images/s; "
            f"{throughput / baseline_throughput:.2f}x plain fp32's {baseline_throughput:.0f}; "
            f"{throughput / step_throughput:.0%} of its own step's {step_throughput:.0f}; "
            f"waiting {wait_fraction:.0%}.",
            file=sys.__stdout__,
            flush=True,
        )
        sys.exit()


def run_fit(name: str, directory: Path, extra_options: list[str]) -> None:
    os.environ |= {"HEATBOX_CACHE": f"{directory}/cache", "WANDB_MODE": "offline"}
    data_options = f"--data.root={directory} --data.val_fraction=0.02"
    if name == "relation":
        data_options = f"--data.root={directory}"
    recipe = RUNS[name][1].replace("PHOTOS", data_options).split()
    trainer_prefix = "--stages.finetune.trainer" if name == "rcnn" else "--trainer"
    callback = {"class_path": "benchmarks.gpu.ThroughputReporter", "init_args": {"name": name}}
    options = [
        "--model.pretrained=false", "--trainer.max_epochs=4", "--trainer.enable_progress_bar=false",
        f"{trainer_prefix}.callbacks={json.dumps([callback])}",
        f"{trainer_prefix}.check_val_every_n_epoch=4",
    ]  # fmt: skip
    with redirect_stdout(None), TemporaryDirectory() as run:
        run_cli(["fit", "--config", *recipe, *options, *extra_options, "--run_dir", f"{run}/run"])


def main() -> None:
    parser = ArgumentParser(description=__doc__, epilog="Other options go to `heatbox fit`.")
    parser.add_argument("names", nargs="*", default=RUNS, metavar="NAME", help=", ".join(RUNS))
    parser.add_argument("--images", type=int, default=4000)
    options, extra_options = parser.parse_known_args()
    failed_names = []
    with TemporaryDirectory() as directory:
        generate_dataset(
            Path(directory), options.images, class_count=min(100, options.images // 20)
        )
        for name in options.names:  # forked before CUDA is initialized, so each has clean state
            process = get_context("fork").Process(
                target=run_fit, args=(name, Path(directory), extra_options)
            )
            process.start()
            process.join()
            failed_names += [name] * bool(process.exitcode)
    print(describe_hardware())
    sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    main()
