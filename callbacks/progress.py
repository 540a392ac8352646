"""Progress bars."""

import sys
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar

from heatbox.protocol.metric_names import METRIC_SPECS

_KEYS = ("train/loss", *(f"val/{spec.name}" for spec in METRIC_SPECS if spec.in_progress_bar))


class MetricProgressBar(TQDMProgressBar):
    """Shows the main metrics, and refreshes less often if stdout is not a terminal."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=1 if sys.stdout.isatty() else 50)

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        metrics = trainer.callback_metrics
        return {name: f"{float(metrics[name]):.3f}" for name in _KEYS if name in metrics}
