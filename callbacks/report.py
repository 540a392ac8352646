"""W&B tables and charts of a trained model: predictions, classes and thresholds."""

from collections.abc import Sequence
from heapq import nsmallest
from typing import Any

import wandb
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import WandbLogger
from pytorch_lightning.trainer.states import TrainerFn

from callbacks.evaluation import EvaluationCallback, get_module, get_wandb_logger
from heatbox.maps import THRESHOLDS
from heatbox.metrics.error_types import (
    PredictionOutcome,
    classify_error,
    summarize_by_class,
)
from heatbox.metrics.evaluator import EvaluatedNetwork
from heatbox.metrics.localization import ImageClassPrediction
from heatbox.protocol.voc_ap import PrecisionRecallCurves
from heatbox.visualization.localization import LocalizationTile

_THRESHOLD_STRIDE = 10
_RECALL_STEP_COUNT = 50
_IMAGE_SIZE = 224
_PREDICTION_COLUMNS = ("picture", "image", "outcome", "class", "predicted", "score", "iou")
_CLASS_COLUMNS = ("class", "images", "recognised", "gt_known_loc", "mean_iou")

# Each outcome appears once without its prediction. The worst appear a second time, with it.
type _Row = tuple[PredictionOutcome, ImageClassPrediction | None]


class ReportLogger(EvaluationCallback[_Row]):
    """Logs tables after `validate`, `test`, and the validation of the best weights that ends `fit`.

    Args:
        pictured: The number of worst predictions that have an image in the table.
    """

    def __init__(self, pictured: int = 24) -> None:
        self.pictured = pictured

    def is_active(self, trainer: Trainer) -> bool:
        has_wandb = any(isinstance(logger, WandbLogger) for logger in trainer.loggers)
        return has_wandb and trainer.state.fn != TrainerFn.FITTING and super().is_active(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        self._worst_rows: list[_Row] = []

    def process_batch(
        self, trainer: Trainer, predictions: list[ImageClassPrediction]
    ) -> list[_Row]:
        network = get_module(trainer).network
        rows = [
            (classify_error(p, network.rule, network.classes.multilabel), p) for p in predictions
        ]
        # Maps are large, so only those that may appear in the table are retained.
        candidates = [*self._worst_rows, *rows]
        self._worst_rows = nsmallest(self.pictured, candidates, lambda row: row[0].get_sort_key())
        return [(outcome, None) for outcome, _ in rows]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._items += self._worst_rows
        super().on_validation_end(trainer, pl_module)

    def write_results(self, trainer: Trainer, items: list[_Row]) -> None:
        module = get_module(trainer)
        split, result = module.split, module.evaluation
        panels = self._build_tables(module.network, items) if items else {}
        if curves := result.threshold_curves:
            panels["accuracy_by_threshold"] = wandb.plot.line_series(
                THRESHOLDS[::_THRESHOLD_STRIDE].round(3).tolist(),
                [curve[::_THRESHOLD_STRIDE].tolist() for curve in curves.values()],
                keys=list(curves),
                title=f"{split}: accuracy by threshold",
                xname="threshold",
            )
        if result.precision_recall is not None and result.precision_recall.by_class:
            panels |= _build_ap_panels(result.precision_recall, module.network.classes.names, split)
        if panels and (logger := get_wandb_logger(trainer)):
            logger.log_metrics({f"{split}/{k}": v for k, v in panels.items()}, trainer.global_step)

    def _build_tables(self, network: EvaluatedNetwork, rows: list[_Row]) -> dict[str, Any]:
        classes, worst = network.classes, {outcome: item for outcome, item in rows if item}
        outcomes = sorted((o for o, item in rows if not item), key=PredictionOutcome.get_sort_key)
        table = wandb.Table([*_PREDICTION_COLUMNS])
        for index, outcome in enumerate(outcomes[: wandb.Table.MAX_ROWS]):
            image = None
            if index < self.pictured:
                tile = LocalizationTile(worst[outcome], classes, network.rule, _IMAGE_SIZE)
                image = wandb.Image(tile.draw(), file_type="jpg")
            names = classes.names[outcome.label], classes.names[outcome.predicted_label]
            table.add_data(
                image, outcome.image_id, outcome.kind, *names, outcome.score, outcome.iou
            )
        class_rows = [[classes.names[row.label], *row[1:]] for row in summarize_by_class(outcomes)]
        return {"predictions": table, "per_class": wandb.Table([*_CLASS_COLUMNS], class_rows)}


def _build_ap_panels(
    precision_recall: PrecisionRecallCurves, names: Sequence[str], split: str
) -> dict[str, Any]:
    curves = precision_recall.by_class
    rows = [
        [names[n], c.objects, c.compute_11_point_ap(), c.compute_area_ap()]
        for n, c in curves.items()
    ]
    return {
        "per_class": wandb.Table(["class", "objects", "ap", "ap_area"], rows),
        "precision_recall": wandb.plot.line_series(
            [step / _RECALL_STEP_COUNT for step in range(_RECALL_STEP_COUNT + 1)],
            [curve.compute_precisions(_RECALL_STEP_COUNT).tolist() for curve in curves.values()],
            keys=[names[label] for label in curves],
            title=f"{split}: precision by recall",
            xname="recall",
        ),
    }
