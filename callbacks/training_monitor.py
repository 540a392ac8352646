"""Logs the loss, learning rate and throughput, and detects divergence."""

import time
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from heatbox.errors import HeatboxError
from heatbox.interfaces import ImageData


def _read_wait_clock(trainer: Any) -> float:
    """Return a time that excludes filling the feature cache, which is not data loading."""
    data = trainer.datamodule
    return time.perf_counter() - (data.encoding_seconds if isinstance(data, ImageData) else 0)


class TrainingMonitor(Callback):
    """Logs every `log_every_n_steps` and at each epoch's end; stops a run that has diverged.

    Losses stay on the device in between, to avoid a synchronization per step.
    """

    data_wait_seconds = training_seconds = 0.0  # in this process so far

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._losses: list[torch.Tensor] = []
        self._terms: list[dict[str, torch.Tensor]] = []
        self._image_count, self._wait_seconds = 0, 0.0
        self._start_time, self._step_end_time = time.perf_counter(), _read_wait_clock(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._wait_seconds += _read_wait_clock(trainer) - self._step_end_time

    def on_train_batch_end(
        self, trainer: Any, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        self._losses.append(outputs["loss"].detach() * trainer.accumulate_grad_batches)
        self._terms.append(outputs.get("terms", {}))
        self._image_count += len(batch) * trainer.world_size
        if len(self._losses) >= trainer.log_every_n_steps or trainer.is_last_batch:
            self._log_interval(trainer, pl_module)
        self._step_end_time = _read_wait_clock(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_start(trainer, pl_module)  # validation time is not data wait

    def _log_interval(self, trainer: Trainer, module: LightningModule) -> None:
        losses = trainer.strategy.reduce(torch.stack(self._losses).float()).cpu()
        lr = trainer.optimizers[0].param_groups[0]["lr"]
        weight_norm = torch.nn.utils.get_total_norm(
            [p for p in module.parameters() if p.requires_grad]
        )
        if not (losses.isfinite().all() and weight_norm.isfinite()):
            index = int(losses.isfinite().cumprod(0).sum())  # of the first non-finite loss
            cause = (
                f"the loss became {losses[index]}" if index < len(losses) else "weights overflowed"
            )
            raise HeatboxError(
                f"{cause} in epoch {trainer.current_epoch}, at step "
                f"{trainer.global_step - len(losses) + index}, with learning rate {lr:.3g} and "
                f"precision {trainer.precision}. "
                "Lower --model.lr or set --trainer.gradient_clip_val."
            )
        elapsed = time.perf_counter() - self._start_time
        self.data_wait_seconds += self._wait_seconds
        self.training_seconds += elapsed
        trainer.callback_metrics["train/loss"] = losses.mean()
        values = {
            "train/loss": float(losses.mean()),
            "train/lr": lr,
            "speed/images_per_second": self._image_count / elapsed,
            "speed/data_wait": self._wait_seconds / elapsed,
            "epoch": trainer.current_epoch,
        }
        for name in self._terms[0]:
            term = torch.stack([terms[name] for terms in self._terms]).mean()
            values[f"train/{name}_loss"] = float(trainer.strategy.reduce(term))
        for logger in trainer.loggers:
            logger.log_metrics(values, trainer.global_step)
        self.on_train_epoch_start(trainer, module)
