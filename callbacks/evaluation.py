"""The base of callbacks that handle validation and test identically."""

from pathlib import Path
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import WandbLogger
from pytorch_lightning.trainer.states import TrainerFn

from heatbox.errors import HeatboxError
from heatbox.io.checksums import verify_checksum
from heatbox.metrics.evaluator import EvaluatedModule
from heatbox.metrics.localization import ImageClassPrediction, PredictionOutput
from heatbox.protocol.metric_names import LOSS
from heatbox.utils.distributed import all_gather_objects

_LEGACY_MARKER = ".heatbox"  # heatbox 0.4 marked saved maps with this file, and wrote no checksum
_LEGACY_ENTRIES = {_LEGACY_MARKER, "maps", "masks", "metadata"}


def get_module(trainer: Trainer) -> EvaluatedModule:
    return cast(EvaluatedModule, trainer.lightning_module)


def get_wandb_logger(trainer: Trainer) -> WandbLogger | None:
    """Return the W&B logger on rank zero, and None on other ranks."""
    loggers = (logger for logger in trainer.loggers if isinstance(logger, WandbLogger))
    return next(loggers, None) if trainer.is_global_zero else None


def get_results_with_loss(trainer: Trainer) -> dict[str, float]:
    """Return the latest evaluation's results, and its SPLIT/loss if the module has one."""
    module = get_module(trainer)
    keys = {f"{key.partition('/')[0]}/{LOSS}" for key in module.results}
    logged = trainer.callback_metrics
    return module.results | {key: float(logged[key]) for key in keys if key in logged}


def get_output_directory(trainer: Trainer) -> Path:
    """Return RUN/SPLIT, or raise `HeatboxError` if replacing it would delete the user's files."""
    path = Path(trainer.default_root_dir) / get_module(trainer).split
    names = {entry.name for entry in path.glob("*")}
    is_legacy = {_LEGACY_MARKER} <= names <= _LEGACY_ENTRIES
    if (path.is_file() or names) and not (is_legacy or verify_checksum(path)):
        raise HeatboxError(
            f"{path} has files that are modified or not heatbox's: move or delete it"
        )
    return path


class EvaluationCallback[Item](Callback):
    """Collects items from each batch on every rank, and writes all of them on rank zero."""

    def process_batch(
        self, trainer: Trainer, predictions: list[ImageClassPrediction]
    ) -> list[Item]:
        return []

    def write_results(self, trainer: Trainer, items: list[Item]) -> None:
        raise NotImplementedError

    def is_active(self, trainer: Trainer) -> bool:
        """Whether to process the current evaluation. All ranks must return the same value."""
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        only_selects_threshold = not is_fitting and get_module(trainer).is_selecting_threshold
        return not (trainer.sanity_checking or only_selects_threshold)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._items: list[Item] = []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, *_: Any, **__: Any
    ) -> None:
        predictions = outputs.class_predictions if isinstance(outputs, PredictionOutput) else []
        if predictions and self.is_active(trainer):
            self._items += self.process_batch(trainer, predictions)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_active(trainer):
            items, self._items = all_gather_objects(self._items), []
            if trainer.is_global_zero:
                self.write_results(trainer, items)

    def on_test_start(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_start(*args, **kwargs)

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_batch_end(*args, **kwargs)

    def on_test_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_end(*args, **kwargs)
