"""Detection average precision over a split, exact at any world size."""

from typing import NamedTuple

from heatbox.maps import BoxRule
from heatbox.metrics.evaluator import EvaluationResult
from heatbox.metrics.localization import PredictionOutput
from heatbox.protocol.voc_ap import PrecisionRecallCurves
from heatbox.records import Batch, Detections, GroundTruth
from heatbox.utils.distributed import all_gather_objects


class ImageDetections(NamedTuple):
    ground_truth: GroundTruth
    found: Detections  # in pixels of the original image, after EXIF orientation


class DetectionEvaluator:
    """Computes mAP. With `select_rule`, the score threshold with the best F1 replaces `rule`."""

    def __init__(self, rule: BoxRule, select_rule: bool = False) -> None:
        self.rule, self.select_rule = rule, select_rule
        self._images: list[ImageDetections] = []

    def reset(self) -> None:
        self._images = []

    def update(self, output: PredictionOutput, batch: Batch) -> None:
        rows = zip(batch.ground_truths, output.prediction.detections or [], strict=True)
        for ground_truth, detections in rows:
            in_pixels = detections.to_pixels(ground_truth.size)
            self._images.append(ImageDetections(ground_truth._replace(mask=None), in_pixels))

    def compute(self) -> EvaluationResult:
        images = sorted(all_gather_objects(self._images), key=lambda image: image[0].sample_index)
        curves = PrecisionRecallCurves.from_detections(
            (detections, ground_truth.sample.instances) for ground_truth, detections in images
        )
        threshold = curves.pooled.select_threshold() if self.select_rule else None
        selected_rule = None if threshold is None else BoxRule(min(threshold, 0.999))
        if metrics := curves.compute_mean_aps():
            metrics = metrics | {"threshold": (selected_rule or self.rule).threshold}
        return EvaluationResult(
            metrics, selected_rule=selected_rule, precision_recall=curves, detections=images
        )
