"""Training and evaluation on two ranks, under Lightning's launcher, torchrun and SLURM."""

import json
import os
import socket
import sys

from tests.helpers import fakes
from tests.helpers.commands import (
    MINIMAL,
    MINIMAL_SCENES,
    ROOT,
    TRAIN_COMMAND,
    assert_same_weights,
    read_metrics,
    run_command,
    run_subprocess,
    start_process,
)

RECORD_SAMPLES = "--trainer.callbacks+=tests.helpers.spies.SampleRecorder"
TWO_RANKS = ("--config", "overlays/ddp_cpu")


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for_success(processes):
    for process in processes:
        stderr = process.communicate(timeout=300)[1]
        assert process.returncode == 0, stderr[-3000:]


def assert_ranks_match_one_process(run, val_image_count):
    """Assert that the ranks had disjoint samples, equal weights and single-process metrics."""
    first, second = (json.loads((run / f"seen_{rank}.json").read_text()) for rank in (0, 1))
    assert len(first["train"]) == len(second["train"]) > 0
    assert not set(first["train"]) & set(second["train"])
    assert sorted(first["val"] + second["val"]) == list(range(val_image_count))
    assert first["weights"] == second["weights"]
    assert len(list(run.glob("wandb/offline-run-*"))) == 1
    distributed_metrics, visualization = read_metrics(run), (run / "pictures/val.jpg").read_bytes()
    run_command("validate", "--run_dir", run, "--trainer.accelerator", "cpu")
    assert read_metrics(run) == distributed_metrics
    assert (run / "pictures/val.jpg").read_bytes() == visualization


def test_ddp_handles_empty_rank_with_multilabel_data_and_cold_cache(tmp_path, cache):
    options = ("--data.max_objects", 3, "--data.val_images", 3, "--data.views", 1)
    options += ("--model.frozen", "true", *TWO_RANKS, RECORD_SAMPLES, "--run_dir", tmp_path)
    # With `program`, both ranks are new interpreters, as they are for a user.
    run_subprocess("fit", *MINIMAL_SCENES, *options, program=TRAIN_COMMAND, cwd=ROOT)
    assert json.loads((tmp_path / "seen_1.json").read_text())["val"] == []
    assert len([path for path in (cache / "scenes").iterdir() if path.is_dir()]) == 2
    assert_ranks_match_one_process(tmp_path, 3)


def test_torchrun_trains_on_two_nodes(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=1"]
    torchrun += ["--master_addr=127.0.0.1", f"--master_port={find_free_port()}"]
    fit = ("train.py", "fit", *MINIMAL_SCENES, "--config", "overlays/torchrun", RECORD_SAMPLES)
    fit += (
        "--run_dir",
        tmp_path,
        "--trainer.use_distributed_sampler",
        "true",
    )  # Lightning's default
    wait_for_success(
        [start_process(f"--node_rank={node}", *fit, program=torchrun, cwd=ROOT) for node in (0, 1)]
    )
    assert_ranks_match_one_process(tmp_path, 6)


def test_srun_trains_on_two_tasks(tmp_path):
    job = {"SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_NODEID": "0"}
    job |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "fit", "SLURM_NODELIST": "127.0.0.1"}
    job |= {"MASTER_PORT": str(find_free_port())}
    fit = (
        "fit",
        *MINIMAL_SCENES,
        "--config",
        "overlays/slurm",
        RECORD_SAMPLES,
        "--run_dir",
        tmp_path,
    )
    tasks = [os.environ | job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    wait_for_success([start_process(*fit, env=task, cwd=ROOT) for task in tasks])
    assert_ranks_match_one_process(tmp_path, 6)


def test_batch_script_without_srun_runs_one_process(tmp_path):
    job = {"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "fit"}
    wait_for_success(
        [start_process("fit", *MINIMAL_SCENES, "--run_dir", tmp_path, env=os.environ | job)]
    )
    assert "val/pxap" in read_metrics(tmp_path)


def test_ddp_resumes_after_signal_to_one_rank(tmp_path):
    fit = ("fit", *MINIMAL_SCENES, *TWO_RANKS, "--trainer.max_epochs", 3, "--model.dropout", 0.3)
    fit += ("--trainer.callbacks+=tests.helpers.spies.FaultInjector", "--run_dir")
    process = start_process(
        *fit,
        tmp_path / "stopped",
        cwd=ROOT,
        env=os.environ | {"INJECTED_FAULT": "SIGTERM step 1 1"},
    )
    assert "Traceback" not in process.communicate(timeout=200)[1]
    assert process.returncode != 0
    for name in ("stopped", "uninterrupted"):
        run_subprocess(*fit, tmp_path / name, cwd=ROOT)
    assert_same_weights(tmp_path / "stopped", tmp_path / "uninterrupted")


def test_ddp_saves_same_maps_as_one_process(tmp_path):
    run, root = tmp_path / "run", fakes.write_cub(tmp_path)
    run_command("fit", "--config", "cam/cub", *MINIMAL, "--data.root", root, "--run_dir", run)
    saved_files = []
    for command, options in (
        (run_command, ("--trainer.accelerator", "cpu")),
        (run_subprocess, TWO_RANKS),
    ):
        command("test", "--run_dir", run, "--save", "maps", *options)
        saved_files.append({p: p.read_bytes() for p in (run / "test").rglob("*") if p.is_file()})
    assert sum(path.suffix == ".npy" for path in saved_files[0]) == 6
    assert saved_files[0] == saved_files[1]
