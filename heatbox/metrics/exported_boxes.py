"""Precision, recall and average precision of the bounding boxes that `predict` exports."""

from collections.abc import Sequence

import numpy as np

from heatbox.metrics.evaluator import EvaluationResult
from heatbox.metrics.localization import PredictionOutput
from heatbox.ops.postprocessing import BoxPrediction, Postprocessor
from heatbox.protocol.voc_ap import PrecisionRecallCurves
from heatbox.records import Batch, Detections, Instance
from heatbox.utils.distributed import all_gather_objects


class ExportedBoxEvaluator:
    """Scores `postprocessor`'s boxes at IoU 0.5 by the VOC rules, exactly at any world size.

    Precision and recall pool all classes. AP is the mean over classes of the area under the curve.
    An image that has labels but no ground truth box is unannotated, and is skipped.
    """

    def __init__(self, postprocessor: Postprocessor) -> None:
        self._postprocessor = postprocessor
        self._images: list[tuple[int, Detections, Sequence[Instance]]] = []

    def reset(self) -> None:
        self._images.clear()

    def update(self, output: PredictionOutput, batch: Batch) -> None:
        if not len(batch):
            return
        samples = [ground_truth.sample for ground_truth in batch.ground_truths]
        sizes = [ground_truth.size for ground_truth in batch.ground_truths]
        # An empty list of known labels yields no objects, so a skipped image costs no map.
        known_labels = [
            () if sample.labels and not sample.instances else None for sample in samples
        ]
        results = self._postprocessor(output.prediction, sizes, known_labels)
        for ground_truth, objects in zip(batch.ground_truths, results, strict=True):
            boxes = [item for item in objects if isinstance(item, BoxPrediction)]
            detections = Detections(
                np.array([item.box for item in boxes]).reshape(-1, 4),
                np.array([item.score for item in boxes]),
                np.array([item.index for item in boxes], int),
            )
            instances = ground_truth.sample.instances
            self._images.append((ground_truth.sample_index, detections, instances))

    def compute(self) -> EvaluationResult:
        """Return the metrics, or none if the split has no boxes. Every rank must call this."""
        images = sorted(all_gather_objects(self._images), key=lambda image: image[0])
        curves = PrecisionRecallCurves.from_detections(image[1:] for image in images)
        if not curves.by_class:
            return EvaluationResult()
        true_positive_count = int(curves.pooled.hits.max(initial=0))
        metrics = {
            "box_precision": true_positive_count / max(len(curves.pooled.scores), 1),
            "box_recall": true_positive_count / curves.pooled.objects,
            "box_ap": curves.compute_mean_aps()["map_area"],
        }
        return EvaluationResult(metrics)
