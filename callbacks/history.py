"""Writes the metric history, for `heatbox compare` and `heatbox sweep`."""

from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.trainer.states import TrainerFn

from callbacks.evaluation import get_module, get_results_with_loss, get_wandb_logger
from callbacks.loggers import StageLogger
from heatbox.io.atomic import write_json
from heatbox.io.paths import CURVES_FILE
from heatbox.protocol.metric_names import is_higher_better


class HistoryWriter(Callback):
    """Adds a row to curves.json at each validation, and logs each metric's best to W&B."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    @property
    def state_key(self) -> str:
        return "Curves"  # the key in stored checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING or trainer.sanity_checking:
            return
        row: dict[str, float] = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        if "train/loss" in trainer.callback_metrics:
            row["train/loss"] = float(trainer.callback_metrics["train/loss"])
        self.rows.append(row | get_results_with_loss(trainer))
        if trainer.is_global_zero:
            write_json(Path(trainer.default_root_dir) / CURVES_FILE, self.rows)
        if (logger := get_wandb_logger(trainer)) and not isinstance(logger, StageLogger):
            names = [name for name in get_module(trainer).results if is_higher_better(name)]
            best = {n.replace("val/", "best/"): max(r.get(n, 0) for r in self.rows) for n in names}
            logger.experiment.summary.update(best)
