"""Benchmark utilities: synthetic images, timing and reporting."""

import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from heatbox.data.synthetic.scenes import draw_scene
from heatbox.utils import process
from heatbox.utils.device import select_device, select_dtype


def describe_hardware() -> str:
    device = select_device()
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    match = re.search(r"model name\s*: (.*)", cpuinfo)
    processor = f"{match[1] if match else platform.processor()}, {process.get_cpu_count()} core(s)"
    gpu = f", {torch.cuda.get_device_name()}" if device.type == "cuda" else ""
    return f"{processor}{gpu}, {select_dtype(device)}, torch {torch.__version__}"


def write_photo(path: Path, seed: int, label: int = 0) -> Path:
    """Write a synthetic scene as a JPEG with a typical ImageNet resolution and file size."""
    rng = np.random.default_rng(seed)
    scene = Image.fromarray(draw_scene(rng, [label])[0]).resize((500, 375))
    noisy_pixels = np.asarray(scene) + rng.normal(0, 8, (375, 500, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return path


def measure_seconds(workload: Callable[[], object]) -> float:
    start = time.perf_counter()
    workload()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_min_seconds(workload: Callable[[], object], repeat_count: int) -> float:
    """Return the minimum of `repeat_count` timings, after one warmup call."""
    workload()
    return min(measure_seconds(workload) for _ in range(repeat_count))


def run_heatbox(*arguments: object, cache: Path) -> str:
    """Run a heatbox command in a subprocess, and return its stdout."""
    command = [sys.executable, "-m", "heatbox_cli", *map(str, arguments)]
    environment = os.environ | {"HEATBOX_CACHE": str(cache), "WANDB_MODE": "offline"}
    completed = subprocess.run(command, env=environment, capture_output=True, text=True)
    if completed.returncode:
        raise SystemExit(completed.stderr)
    return completed.stdout


def print_speedup(
    workload: str,
    baseline_name: str,
    baseline_seconds: float,
    heatbox_seconds: float,
    note: str = "",
) -> None:
    print(
        f"{workload}: {baseline_name} {baseline_seconds:.2f} s, heatbox {heatbox_seconds:.2f} s, "
        f"{baseline_seconds / heatbox_seconds:.2f}x. {note}",
        flush=True,
    )
