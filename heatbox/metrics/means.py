"""Evaluators whose metric is a mean over samples."""

from statistics import fmean

import torch
from torch import Tensor
from torchmetrics import MeanMetric

from heatbox.metrics.evaluator import EvaluationResult
from heatbox.metrics.localization import PredictionOutput
from heatbox.records import Batch
from heatbox.utils.distributed import all_gather_objects


class DiceEvaluator:
    """Averages Dice coefficients of shape (B,)."""

    def __init__(self, device: torch.device) -> None:
        self._mean = MeanMetric().set_dtype(torch.float64).to(device)

    def reset(self) -> None:
        self._mean.reset()

    def update(self, output: Tensor, batch: Tensor) -> None:
        self._mean.update(output)

    def compute(self) -> EvaluationResult:
        dice = float(self._mean.compute())
        return EvaluationResult({"dice": dice}, loss=1 - dice)


class VQAEvaluator:
    """Averages the VQA accuracy of each question's top answer."""

    def __init__(self) -> None:
        self._accuracies: list[float] = []

    def reset(self) -> None:
        self._accuracies = []

    def update(self, output: PredictionOutput, batch: Batch) -> None:
        answers = output.prediction.logits.argmax(1).tolist()
        for ground_truth, answer in zip(batch.ground_truths, answers, strict=True):
            assert ground_truth.sample.question
            self._accuracies.append(ground_truth.sample.question.credits.get(answer, 0.0))

    def compute(self) -> EvaluationResult:
        accuracies = all_gather_objects(self._accuracies)
        return EvaluationResult({"vqa_accuracy": fmean(accuracies)} if accuracies else {})
