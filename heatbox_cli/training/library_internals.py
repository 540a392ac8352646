"""Private attributes of Lightning and jsonargparse, for behavior that has no public switch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from jsonargparse import _typehints, set_parsing_settings
from jsonargparse._common import parsing_settings
from pytorch_lightning import Trainer
from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector
from pytorch_lightning.trainer.connectors.signal_connector import _SignalConnector


class _ExplicitCheckpointConnector(_CheckpointConnector):
    @property
    def _hpc_resume_path(self) -> None:
        return None


class _PassiveSignalConnector(_SignalConnector):
    def register_signal_handlers(self) -> None:
        """Install none."""


def disable_lightning_recovery(trainer: Trainer) -> None:
    """Leave signals and resuming to heatbox.

    Under SLURM, Lightning saves `hpc_ckpt_N.ckpt` in the middle of a step, and then loads it in
    place of the module's weights, also in `validate` and `test`. Its SIGTERM handler exits with
    status 0, and waits for ranks that got no signal.
    """
    trainer._checkpoint_connector = _ExplicitCheckpointConnector(trainer)
    trainer._signal_connector = _PassiveSignalConnector(trainer)


@contextmanager
def keep_options_across_classes() -> Iterator[None]:
    """When an argument or a file changes a `class_path`, keep the options that the new class takes.

    So `--data datamodules.Folder` keeps a recipe's batch size and augmentation.
    """
    discard: Any = _typehints.discard_prior_init_args

    def keep_by_default(parser: Any, previous: Any, value: Any, mode: str | None = None) -> None:
        discard(parser, previous, value, mode or "keep")

    _typehints.discard_prior_init_args = keep_by_default
    try:
        yield
    finally:
        _typehints.discard_prior_init_args = discard


@contextmanager
def restrict_imports(allowed_paths: Iterable[str]) -> Iterator[None]:
    """Make jsonargparse reject every import path outside `allowed_paths`, within the block."""
    previous_policy = parsing_settings["import_path_verdicts"]
    set_parsing_settings(import_path_denylist=["*"], import_path_allowlist=list(allowed_paths))
    try:
        yield
    finally:
        parsing_settings["import_path_verdicts"] = previous_policy
