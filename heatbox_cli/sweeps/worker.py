"""One trial's process, and the GPUs that trials may use."""

import multiprocessing
import os
import shutil
import signal
import subprocess
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

from heatbox.errors import HeatboxError
from heatbox.utils.process import exit_with_parent
from heatbox_cli.signals import Terminated, exit_by_signal
from heatbox_cli.startup import handle_errors_and_signals

type FitCommand = Callable[[list[str]], None]

_BUSY_MEMORY_MIB = 1024  # a desktop uses less GPU memory, and a training run more


def list_free_gpus() -> list[str]:
    """Return the UUIDs of the visible, idle GPUs. The list is empty if no GPU is visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits"]
    result = subprocess.run(query, capture_output=True, text=True)
    rows = [line.split(", ") for line in result.stdout.splitlines() if not result.returncode]
    rows = [row for row in rows if visible is None or {*row[:2]} & {*visible.split(",")}]
    free = [uuid for _, uuid, used in rows if not used.isdigit() or int(used) < _BUSY_MEMORY_MIB]
    if rows and not free:
        raise HeatboxError("every GPU is busy; with CUDA_VISIBLE_DEVICES= the sweep uses the CPU")
    return free


def start_trial(
    fit: FitCommand, arguments: list[str], log_path: Path, environment: dict[str, str]
) -> BaseProcess:
    """Call `fit(arguments)` in a fork of a server process that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["heatbox_cli.training.runner", "albumentations"])
    process = context.Process(target=_run_trial, args=(fit, arguments, log_path, environment))
    process.start()
    return process


def _run_trial(
    fit: FitCommand, arguments: list[str], log_path: Path, environment: dict[str, str]
) -> None:
    os.environ.update(environment)
    with log_path.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    exit_with_parent()
    try:
        with handle_errors_and_signals(is_process_entry=False):
            fit(arguments)
    except Terminated:
        exit_by_signal(signal.SIGTERM)
