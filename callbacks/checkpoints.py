"""`best.ckpt` and `last.ckpt`, written so that a run can be killed at any moment."""

import math
import time
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.trainer.states import TrainerFn

from callbacks.evaluation import get_module, get_results_with_loss
from heatbox.checkpoint.serialization import read_checkpoint, write_checkpoint
from heatbox.errors import HeatboxError
from heatbox.io.paths import BEST_CHECKPOINT, LAST_CHECKPOINT
from heatbox.protocol.metric_names import list_default_monitors, parse_monitor

_SAVE_INTERVAL_RATIO = 20  # saving `last.ckpt` takes under 5% of the time, even with short epochs


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's default writes via the temporary directory, maybe on another file system."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class CheckpointWriter(Checkpoint):
    """Saves the best validated weights, and the state to resume from.

    Args:
        monitor: The validation metric that selects best.ckpt. Errors and val/loss are minimized
            and other metrics maximized, unless the name is prefixed with min: or max:. By default
            the first available of val/vqa_accuracy, val/top1_loc, val/gt_known_loc, val/label_ap,
            val/top1, val/accuracy, val/generalised_harmonic, val/dice and val/map.
    """

    def __init__(self, monitor: str | None = None) -> None:
        self.monitor = monitor
        self._metric, self._maximize = parse_monitor(monitor or "")
        self.best_score = -math.inf if self._maximize else math.inf
        self.validated_step: int | None = None
        self._next_save_time = 0.0
        self._is_last_saved = True

    @property
    def state_key(self) -> str:
        return "Checkpoints"  # the key in stored checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "validated_step": self.validated_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score = state_dict["best_score"]
        self.validated_step = state_dict["validated_step"]

    def on_save_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["should_stop"] = trainer.should_stop  # Lightning does not store it

    def on_load_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        trainer.should_stop = checkpoint.get("should_stop", False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = get_module(trainer)
        if self._metric in (results := get_results_with_loss(trainer)):
            # A monitored loss is a result too, so that metrics.json has it for a sweep to rank by.
            module.results[self._metric] = results[self._metric]
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self.save_if_best(trainer, module.results)

    def save_if_best(self, trainer: Trainer, results: dict[str, float]) -> None:
        """Save best.ckpt if `results` are the best so far."""
        if self.monitor and self._metric not in results:
            available = ", ".join(results) or "none, as there are no validation images"
            raise HeatboxError(
                f"checkpoints.monitor must be an available metric ({available}), got {self.monitor}"
            )
        names = [self._metric] if self.monitor else list_default_monitors()
        score = next((results[name] for name in names if name in results), -math.inf)
        self.validated_step = trainer.global_step
        if score >= self.best_score if self._maximize else score <= self.best_score:
            self.best_score = score
            trainer.save_checkpoint(
                Path(trainer.default_root_dir, BEST_CHECKPOINT), weights_only=True
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_last_saved = False
        if trainer.strategy.broadcast(time.monotonic() >= self._next_save_time):
            self._save_last(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_last_saved:
            self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        start = time.monotonic()
        trainer.save_checkpoint(Path(trainer.default_root_dir, LAST_CHECKPOINT), weights_only=False)
        self._next_save_time = start + (time.monotonic() - start) * _SAVE_INTERVAL_RATIO
        self._is_last_saved = True
