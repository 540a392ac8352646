"""Requeues a SLURM job at its time limit, so that the same command resumes the run.

SLURM itself requeues only after preemption and node failure.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from heatbox.io.atomic import read_json, write_json

_TIMEOUT_SECONDS = 20  # of scontrol


@contextmanager
def requeue_at_time_limit(
    run_directory: Path, command: str, is_global_zero: bool, warning_signal: int | None
) -> Iterator[None]:
    """Within the block, requeue on `warning_signal`, and on the SIGTERM of the time limit.

    Args:
        warning_signal: What `sbatch --signal` sends shortly before the limit; by default SIGUSR1.
    """
    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    warning_signal = warning_signal or signal.SIGUSR1
    leader_pid = os.getpid() if is_global_zero else None  # loader workers inherit the handlers
    job_id = os.environ["SLURM_JOB_ID"]  # each task of an array has its own
    is_requeued = False

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_requeued
        is_warning = signal_number == warning_signal
        if os.getpid() == leader_pid and not is_requeued and (is_warning or _is_timed_out(job_id)):
            is_requeued = True  # SLURM's own SIGTERM may arrive before scontrol has returned
            is_requeued = _requeue_job(job_id, run_directory, command)
        if is_requeued or not is_warning:
            signal.signal(signal.SIGTERM, previous_handlers[signal.SIGTERM])
            signal.raise_signal(signal.SIGTERM)

    previous_handlers = {
        number: signal.signal(number, handle_signal) for number in {signal.SIGTERM, warning_signal}
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _is_timed_out(job_id: str) -> bool:
    """Tell the time limit from `scancel` and preemption, which send the same signal."""
    fields = _run_scontrol("show", "job", job_id).stdout.split()
    return "Reason=TimeLimit" in fields or "JobState=TIMEOUT" in fields


def _requeue_job(job_id: str, run_directory: Path, command: str) -> bool:
    """Requeue the job, unless it has saved nothing since it was last requeued."""
    checkpoint_times = sorted(path.stat().st_mtime_ns for path in run_directory.rglob("*.ckpt"))
    progress, progress_path = [job_id, command, checkpoint_times], run_directory / ".requeued.json"
    if read_json(progress_path, list) == progress:
        cause = "it has saved no checkpoint since the last requeue; raise its --time"
    else:
        write_json(progress_path, progress)
        result = _run_scontrol("requeue", job_id)
        if not result.returncode:
            print(f"SLURM job {job_id} is requeued, and will resume.", file=sys.stderr, flush=True)
            return True
        cause = result.stderr.strip()
    print(f"SLURM job {job_id} is not requeued: {cause}", file=sys.stderr, flush=True)
    return False


def _run_scontrol(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["scontrol", *arguments]
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:  # a container may lack scontrol
        return subprocess.CompletedProcess(command, 1, "", str(error))
