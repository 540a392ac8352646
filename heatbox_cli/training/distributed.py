"""Distributed training: launcher detection, synchronized batch norm and shutdown of the ranks."""

import os
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from traceback import extract_tb

from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import TorchSyncBatchNorm
from timm.layers.norm_act import convert_sync_batchnorm
from torch import distributed, nn

from heatbox.errors import HeatboxError
from heatbox.io.locks import lock_directory
from heatbox.utils.process import exit_with_parent
from heatbox_cli.runs.run_directory import RunDirectory
from heatbox_cli.training.slurm import requeue_at_time_limit

_LEADER_PID_VARIABLE = "HEATBOX_LEADER_PID"


def detect_launcher_layout(has_slurm_plugin: bool) -> dict[str, int]:
    """Return the `devices` and `num_nodes` of the processes that torchrun or srun has started."""
    if TorchElasticEnvironment.detect():
        world_size = int(os.environ["WORLD_SIZE"])
        node_count = world_size // int(os.environ["LOCAL_WORLD_SIZE"])
    elif SLURMEnvironment.detect() and (has_slurm_plugin or not is_batch_script()):
        world_size = int(os.environ["SLURM_NTASKS"])
        node_count = int(os.environ.get("SLURM_NNODES", 1))
        if world_size % node_count:
            raise HeatboxError(f"--ntasks must be a multiple of {node_count}, got {world_size}")
        # Lightning requires this, but `srun --ntasks` leaves it unset, or at the whole job's value.
        os.environ["SLURM_NTASKS_PER_NODE"] = str(world_size // node_count)
    else:
        return {}
    return {"devices": world_size // node_count, "num_nodes": node_count} if world_size > 1 else {}


def is_batch_script() -> bool:
    """Return whether this is an sbatch script without srun, whose SLURM tasks are not started."""
    return SLURMEnvironment.detect() and "SLURM_STEP_NUM_TASKS" not in os.environ


class TimmSyncBatchNorm(TorchSyncBatchNorm):
    """Lightning's conversion would drop the activations that timm keeps inside batch norms."""

    def apply(self, model: nn.Module) -> nn.Module:
        converted: nn.Module = convert_sync_batchnorm(model)
        return converted.train(model.training)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # in evaluation it is an ordinary batch norm


@contextmanager
def manage_process_group(trainer: Trainer, is_last: bool = True) -> Iterator[None]:
    """Stop all ranks together, and convert Lightning's configuration errors to `HeatboxError`.

    Args:
        is_last: No later trainer will need these processes.
    """
    if os.environ.get(_LEADER_PID_VARIABLE) == str(os.getppid()) and trainer.local_rank:
        exit_with_parent()
    os.environ[_LEADER_PID_VARIABLE] = str(os.getpid())
    try:
        yield
    except BaseException as error:
        if trainer.strategy.launcher:
            trainer.strategy.launcher.kill(signal.SIGTERM)
        if isinstance(error, RuntimeError | ValueError | MisconfigurationException):
            if " by peer" in str(error):
                raise HeatboxError("another process of this run has stopped") from error
            if "more than 1 value per channel" in str(error):
                raise HeatboxError("batch norm needs a larger batch_size or image_size") from error
            if "pytorch_lightning" in extract_tb(error.__traceback__)[-1].filename:
                raise HeatboxError(str(error)) from error
        raise
    if distributed.is_initialized():
        trainer.strategy.barrier()
        if is_last:  # gloo can abort a process that exits without this
            distributed.destroy_process_group()


@contextmanager
def lock_run(run: RunDirectory, trainer: Trainer) -> Iterator[None]:
    """Hold the run directory's lock on rank zero."""
    with (
        lock_directory(run.path) if trainer.is_global_zero else nullcontext(),
        manage_process_group(trainer),
    ):
        yield


def requeue_run(run: RunDirectory, trainer: Trainer, command: str) -> AbstractContextManager[None]:
    """Return a context within which a SLURM job is requeued at its time limit."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    warning_signal = getattr(environment, "requeue_signal", None)
    return requeue_at_time_limit(run.path, command, trainer.is_global_zero, warning_signal)
