"""W&B loggers that add to a run which is already open."""

from collections.abc import Mapping
from typing import Any

from pytorch_lightning.loggers import WandbLogger


class StageLogger(WandbLogger):
    """Logs each key as `prefix`/KEY."""

    LOGGER_JOIN_CHAR = "/"


class EvaluationLogger(WandbLogger):
    """Logs at `final_step`, where training ended. A Trainer that only evaluates is at step 0."""

    def __init__(self, final_step: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.final_step = final_step

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        without_epoch = {key: value for key, value in metrics.items() if key != "epoch"}
        super().log_metrics(without_epoch, self.final_step)
