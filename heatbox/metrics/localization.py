"""Localization and classification metrics: all that a split's annotations allow."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric

from heatbox.losses.classification import label_loss
from heatbox.maps import BoxRule, Heatmap, Scale, create_center_heatmap, scale_boxes, to_heatmap
from heatbox.metrics.box_accuracy import BoxAccuracy
from heatbox.metrics.classification import LabelAveragePrecision, TopKAccuracy
from heatbox.metrics.evaluator import EvaluationResult
from heatbox.metrics.pixel_ap import PixelAveragePrecision
from heatbox.metrics.shape_collapse import ShapeCollapseRate
from heatbox.protocol.box_accuracy import CURVES, LOCALIZATION, select_threshold
from heatbox.records import IGNORED_PIXEL, Batch, Classes, GroundTruth, Prediction
from heatbox.shapes import Shape


@dataclass(eq=False)
class ImageClassPrediction:
    """The prediction for one image and one of its ground truth classes."""

    ground_truth: GroundTruth
    label: int
    rank: int  # of `label` in the predicted ranking, from 0
    score: float
    predicted_label: int  # the top-1 class
    evidence: Tensor | Shape
    views: Tensor | None = None
    _heatmap: Heatmap | None = field(default=None, init=False, repr=False)

    def get_heatmap(self) -> Heatmap:
        """Return `evidence` resized to the grid. All callers share one instance."""
        if self._heatmap is None:
            self._heatmap = to_heatmap(self.evidence)
        return self._heatmap


@dataclass
class PredictionOutput:
    """What a classifier's `validation_step` passes to its evaluator and to the callbacks."""

    prediction: Prediction
    class_predictions: list[ImageClassPrediction]  # empty without maps or shapes


def _list_image_classes(batch: Batch) -> list[tuple[int, int]]:
    samples = (ground_truth.sample for ground_truth in batch.ground_truths)
    return [(index, label) for index, sample in enumerate(samples) for label in sample.labels]


def build_class_predictions(prediction: Prediction, batch: Batch) -> list[ImageClassPrediction]:
    """Compute the maps of all ground truth classes in `batch`, in one `get_evidence` call."""
    pairs = _list_image_classes(batch)
    if not pairs or (prediction.maps is None and prediction.shapes is None):
        return []
    all_evidence = prediction.get_evidence([pair[0] for pair in pairs], [pair[1] for pair in pairs])
    prediction = replace(prediction, logits=prediction.logits.cpu())
    views = None if prediction.views is None else prediction.views.cpu()
    ranking, scores = prediction.rank_classes(), prediction.compute_scores()
    ranks = ranking.argsort(1)
    return [
        ImageClassPrediction(
            batch.ground_truths[index],
            label,
            int(ranks[index, label]),
            float(scores[index, label]),
            int(ranking[index, 0]),
            evidence,
            None if views is None else views[index].clone(),
        )
        for (index, label), evidence in zip(pairs, all_evidence, strict=True)
    ]


@dataclass(frozen=True)
class LocalizationScores:
    """A split's metrics. `curves` are accuracies at each of `maps.THRESHOLDS`."""

    values: dict[str, float]
    curves: dict[str, Tensor]
    loss: float  # the mean cross-entropy of the logits

    def select_rule(self) -> BoxRule | None:
        curve = self.curves.get("gt_known_loc")
        return None if curve is None else BoxRule(select_threshold(curve))

    def get_metrics(self, rule: BoxRule) -> dict[str, float]:
        """Return `values`, and each curve's value at the threshold of `rule`."""
        accuracies = {name: float(curve[rule.step]) for name, curve in self.curves.items()}
        return self.values | accuracies | ({"threshold": rule.threshold} if accuracies else {})


class MapTarget(NamedTuple):
    """The ground truth for one map, in grid coordinates."""

    boxes: NDArray[np.float64]
    masks: tuple[NDArray[np.bool_], NDArray[np.bool_]] | None  # foreground, ignored
    rank: int = 0

    @classmethod
    def from_prediction(cls, item: ImageClassPrediction) -> MapTarget:
        sample, mask = item.ground_truth.sample, item.ground_truth.mask
        masks = None if mask is None else (mask == item.label + 1, mask == IGNORED_PIXEL)
        return cls(scale_boxes(sample.boxes(item.label), item.ground_truth.size), masks, item.rank)


class MapMetrics(nn.Module):
    """Box and pixel metrics of one source of maps."""

    def __init__(self, relative_to: Scale = "range") -> None:
        super().__init__()
        self.boxes = BoxAccuracy(relative_to)
        self.pixels = PixelAveragePrecision()

    def update(self, heatmaps: list[Heatmap], targets: list[MapTarget]) -> None:
        pairs = list(zip(heatmaps, targets, strict=True))
        box_rows = [(heatmap, t.boxes, t.rank) for heatmap, t in pairs if len(t.boxes)]
        mask_rows = [(heatmap, *t.masks) for heatmap, t in pairs if t.masks]
        for metric, rows in ((self.boxes, box_rows), (self.pixels, mask_rows)):
            metric.update(*(zip(*rows, strict=True) if rows else ((), (), ())))

    def compute(self, prefix: str = "") -> dict[str, Tensor]:
        """Return the threshold-independent metrics, with `prefix` before each name."""
        boxes = {name: v for name, v in self.boxes.compute().items() if name not in CURVES}
        return {prefix + name: v for name, v in (boxes | {"pxap": self.pixels.compute()}).items()}


class Scoreboard(nn.Module):
    """All metrics of one split. Every rank must call `update`, if only with an empty batch."""

    def __init__(self, classes: Classes, relative_to: Scale) -> None:
        super().__init__()
        self.multilabel = classes.multilabel
        self.accuracy = TopKAccuracy()
        self.label_ap = LabelAveragePrecision(len(classes))
        self.loss = MeanMetric(nan_strategy="ignore")
        self.maps = MapMetrics(relative_to)
        self.center_baseline = MapMetrics()
        self.collapse = ShapeCollapseRate()
        self._center_heatmap = create_center_heatmap()

    def update(
        self,
        prediction: Prediction,
        batch: Batch,
        class_predictions: list[ImageClassPrediction] | None = None,
    ) -> None:
        """Add a batch. `class_predictions` are built from it unless they are passed."""
        if class_predictions is None:
            class_predictions = build_class_predictions(prediction, batch)
        logits = prediction.logits
        if self.multilabel:
            self.label_ap.update(logits, batch.targets)
        else:
            ranks = prediction.rank_classes().argsort(1).cpu()
            self.accuracy.update(torch.tensor([ranks[pair] for pair in _list_image_classes(batch)]))
        loss = label_loss(logits, batch.targets.to(logits.device), self.multilabel)
        self.loss.update(loss.to(self.loss.device), len(batch))
        self.collapse.update(prediction.shapes or [])
        annotated = [
            item
            for item in class_predictions
            if item.ground_truth.sample.instances or item.ground_truth.sample.mask
        ]
        targets = [MapTarget.from_prediction(item) for item in annotated]
        self.maps.update([item.get_heatmap() for item in annotated], targets)
        self.center_baseline.update([self._center_heatmap] * len(annotated), targets)

    def compute(self) -> LocalizationScores:
        """Reduce over all ranks, each of which must call this. NaN metrics are omitted."""
        if self.multilabel:
            values = {"label_ap": self.label_ap.compute().nanmean()}
        else:
            values = dict(self.accuracy.compute())
        values |= self.collapse.compute()
        boxes = self.maps.boxes.compute()
        values |= self.maps.compute() | self.center_baseline.compute("centre_")
        curve_names = ("gt_known_loc",) if self.multilabel else LOCALIZATION
        return LocalizationScores(
            {name: float(value) for name, value in values.items() if not value.isnan()},
            {name: boxes[name].cpu() for name in curve_names if name in boxes},
            float(self.loss.compute()),
        )


class LocalizationEvaluator:
    """Reads a `Scoreboard` at `rule` or, with `select_rule`, at the split's best threshold."""

    def __init__(
        self,
        classes: Classes,
        rule: BoxRule,
        device: torch.device,
        select_rule: bool = False,
        select_class_threshold: bool = False,
    ) -> None:
        self.rule, self.select_rule = rule, select_rule
        self.select_class_threshold = select_class_threshold
        self.scoreboard = Scoreboard(classes, "range" if select_rule else rule.relative_to)
        self.scoreboard.to(device)

    def reset(self) -> None:
        for module in self.scoreboard.modules():
            if isinstance(module, Metric):
                module.reset()

    def update(self, output: PredictionOutput, batch: Batch) -> None:
        self.scoreboard.update(output.prediction, batch, output.class_predictions)

    def compute(self) -> EvaluationResult:
        scores, label_ap = self.scoreboard.compute(), self.scoreboard.label_ap
        rule = scores.select_rule() if self.select_rule else None
        class_threshold = label_ap.select_threshold() if self.select_class_threshold else None
        metrics = scores.get_metrics(rule or self.rule)
        return EvaluationResult(metrics, scores.loss, rule, class_threshold, scores.curves)
