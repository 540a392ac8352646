"""The base of localization methods, which selects their thresholds."""

from abc import ABC
from collections.abc import Mapping
from typing import Any, Literal

from pytorch_lightning.trainer.states import TrainerFn

from heatbox.errors import HeatboxError
from heatbox.interfaces import ClassSplitData, ImageData, QuestionData
from heatbox.maps import BoxRule
from heatbox.metrics.evaluator import CompositeEvaluator, EvaluationResult, Evaluator
from heatbox.metrics.exported_boxes import ExportedBoxEvaluator
from heatbox.metrics.localization import LocalizationEvaluator, PredictionOutput
from heatbox.records import Batch
from lightning_modules.classifier import Classifier


class Method(Classifier, ABC):
    """A classifier that also localizes objects.

    Args:
        threshold: How a map is binarized into a bounding box. "validation": the fraction of its
            range that scores best on the validation boxes, or the paper's rule without them.
            "paper": 20% of its maximum. A number: that fraction of its range.
    """

    answers_questions = False

    def __init__(
        self, threshold: float | Literal["validation", "paper"] = "validation", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters(logger=False)
        self._fixed_rule = None if threshold == "validation" else BoxRule.parse(threshold)

    def check(self, data: ImageData) -> None:
        data_name, model_name = type(data).__name__, type(self).__name__
        if isinstance(data, QuestionData) != self.answers_questions:
            raise HeatboxError(
                "question data and the VQA model must be used together, "
                f"got data {data_name} and model {model_name}"
            )
        if isinstance(data, ClassSplitData):
            raise HeatboxError(
                f"{data_name} holds whole classes out, but {model_name} must train on every class"
            )
        super().check(data)

    def on_load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.is_threshold_selected = True

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.is_threshold_selected = False

    def on_validation_epoch_start(self) -> None:
        self.network.rule = self._fixed_rule or self.network.rule
        self._has_new_weights = self.trainer.state.fn == TrainerFn.FITTING or (
            self.trainer.validating and not self.is_threshold_selected
        )
        self.is_selecting_threshold = not self._fixed_rule and self._has_new_weights
        super().on_validation_epoch_start()
        if self.trainer.testing and self.network.locates:
            box_evaluator = ExportedBoxEvaluator(self.network.create_postprocessor())
            self._evaluator = CompositeEvaluator(self._evaluator, box_evaluator)

    def create_evaluator(self) -> Evaluator[PredictionOutput]:
        return LocalizationEvaluator(
            self.network.classes,
            self.network.rule,
            self.device,
            select_rule=self.is_selecting_threshold,
            select_class_threshold=self._has_new_weights and self.network.classes.has_negatives,
        )

    def finalize_result(self, result: EvaluationResult) -> EvaluationResult:
        network = self.network
        network.rule = result.selected_rule or network.rule
        if self._has_new_weights:
            network.class_threshold = result.selected_class_threshold or 0.5
        self.is_threshold_selected |= self.is_selecting_threshold
        return result
