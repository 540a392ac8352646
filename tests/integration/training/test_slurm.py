"""Preemption, the time limit and a restart on another host, under SLURM's environment."""

import errno
import fcntl
import os
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest
import torch

from heatbox import HeatboxError
from heatbox.io import locks
from heatbox.io.locks import lock_directory
from tests.helpers import fakes
from tests.helpers.commands import (
    MINIMAL_SCENES,
    ROOT,
    TRAIN_COMMAND,
    assert_same_weights,
    read_metrics,
    run_command,
    start_process,
    wait_until,
)

FIT = ("fit", *MINIMAL_SCENES, "--trainer.max_epochs", 3, "--trainer.logger", "false")
FIT += ("--trainer.callbacks+=tests.helpers.spies.FaultInjector",)
SRUN_ENVIRONMENT = {
    "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "fit", "SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "1",
    "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0",
}  # fmt: skip
# From `scontrol show job` of SLURM 22.05, while the job's processes handle SIGTERM.
TIMED_OUT = "JobState=COMPLETING Reason=TimeLimit Dependency=(null)"
CANCELLED = "JobState=COMPLETING Reason=None Dependency=(null)"


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted")
    run_command(*FIT, "--run_dir", run)
    run_command("test", "--run_dir", run)
    return run


@pytest.fixture
def run_job(tmp_path, monkeypatch):
    """Return a function that runs `fit` until a fault, and returns the requeue calls so far."""
    calls_path = fakes.write_lines(tmp_path / "requeue_calls")
    script = f'if [ "$1" = show ]; then echo "$JOB_STATE"; else echo "$@" >> {calls_path}; fi'
    fakes.write_lines(tmp_path / "bin/scontrol", "#!/bin/sh", script).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    os.environ |= SRUN_ENVIRONMENT

    def run_job(fault, job_state=""):
        environment = os.environ | {"INJECTED_FAULT": f"{fault} 0", "JOB_STATE": job_state}
        process = start_process(*FIT, "--run_dir", tmp_path / "run", cwd=ROOT, env=environment)
        stderr = process.communicate(timeout=200)[1]
        assert process.returncode != 0
        assert "Traceback" not in stderr
        return calls_path.read_text().splitlines()

    return run_job


def test_job_resumes_after_warning_cancellation_and_timeout(run_job, uninterrupted_run, tmp_path):
    assert run_job("SIGUSR1 step 0") == ["requeue 7"]
    assert run_job("SIGTERM step 1", CANCELLED) == ["requeue 7"]
    assert run_job("SIGTERM step 2", TIMED_OUT) == ["requeue 7"] * 2
    run = tmp_path / "run"
    assert not list(run.glob("hpc_ckpt*"))
    run_command(*FIT, "--run_dir", run)
    run_command("test", "--run_dir", run)
    assert_same_weights(run, uninterrupted_run)
    assert read_metrics(run) == read_metrics(uninterrupted_run)


def test_job_without_progress_is_requeued_only_once(run_job):
    for _ in range(2):
        assert run_job("SIGTERM step 0", TIMED_OUT) == ["requeue 7"]


def test_lightning_hpc_checkpoint_is_never_evaluated(uninterrupted_run, tmp_path):
    run = shutil.copytree(uninterrupted_run, tmp_path / "run")
    checkpoint = torch.load(run / "checkpoints/last.ckpt", weights_only=True)
    checkpoint["state_dict"]["network.classifier.weight"].neg_()
    torch.save(checkpoint, run / "hpc_ckpt_1.ckpt")
    os.environ |= SRUN_ENVIRONMENT
    for command in ("validate", "test"):
        run_command(command, "--run_dir", run)
    assert read_metrics(run) == read_metrics(uninterrupted_run)


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_lock_without_flock_is_held_until_lease_expires(tmp_path, monkeypatch, error_number):
    def fail_flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1)
    monkeypatch.setattr(locks, "_LOCK_TIMEOUT_SECONDS", 0.5)
    reader, writer = os.pipe()
    if not (holder_pid := os.fork()):
        try:
            socket.gethostname = lambda: "other-host"
            with lock_directory(tmp_path):
                os.write(writer, b"locked")
                time.sleep(60)
        finally:
            os._exit(1)
    os.close(writer)
    try:
        assert os.read(reader, 6) == b"locked"
        assert "other-host" in (tmp_path / ".lock.lease").read_text()
        with pytest.raises(HeatboxError, match="in use"), lock_directory(tmp_path):
            pass
    finally:
        os.kill(holder_pid, signal.SIGKILL)
        os.waitpid(holder_pid, 0)
        os.close(reader)
    with lock_directory(tmp_path):
        assert "other-host" not in (tmp_path / ".lock.lease").read_text()


def test_sigterm_to_every_process_leaves_no_traceback(tmp_path):
    """SLURM also signals W&B's service. A new interpreter has the real order of exit handlers."""
    process = start_process(
        "fit",
        *MINIMAL_SCENES,
        "--trainer.max_epochs",
        999,
        "--run_dir",
        tmp_path,
        program=TRAIN_COMMAND,
    )
    wait_until((tmp_path / "checkpoints/last.ckpt").exists, process)
    child_lists = Path(f"/proc/{process.pid}/task").glob("*/children")
    child_pids = [int(pid) for path in child_lists for pid in path.read_text().split()]
    assert child_pids
    for pid in (*child_pids, process.pid):
        os.kill(pid, signal.SIGTERM)
    stderr = process.communicate(timeout=100)[1]
    assert process.returncode == -signal.SIGTERM
    assert "Traceback" not in stderr
    assert "error" not in stderr
