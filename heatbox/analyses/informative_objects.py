"""The annotated objects that each class's high-activation regions cover."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch

from heatbox.analyses.gallery import GalleryItem, draw_gallery
from heatbox.analyses.inputs import RunInputs
from heatbox.analyses.result import AnalysisResult
from heatbox.errors import HeatboxError
from heatbox.maps import scale_boxes, to_heatmap
from heatbox.networks import VQANetwork
from heatbox.records import Box
from heatbox.utils import device

_MIN_COVERAGE = 0.5  # as a fraction of the object's box or the region, whichever is smaller
_MAX_ROWS = 50


def _covers_box(region: np.ndarray, box: Box) -> bool:
    x0, y0, x1, y1 = np.round(box).astype(int).clip(0)
    inside = region[y0:y1, x0:x1]
    return bool(inside.any() and inside.sum() >= _MIN_COVERAGE * min(inside.size, region.sum()))


@torch.no_grad()
def analyze_objects(inputs: RunInputs, object_count: int) -> AnalysisResult:
    """An image counts for its labels, or for its predictions if the dataset has other classes."""
    network, object_classes, split = inputs.network, inputs.data.classes, inputs.split
    if network.search or isinstance(network, VQANetwork):
        raise HeatboxError("analyze objects needs class heatmaps, and R-CNN and VQA have no maps")
    present: dict[int, Counter[int]] = defaultdict(Counter)
    covered: dict[int, Counter[int]] = defaultdict(Counter)
    examples: dict[tuple[int, int], GalleryItem] = {}
    for batch in inputs.iterate_batches(split):
        assert batch.features is not None
        with device.autocast(batch.features.device):
            prediction = network.predict(batch.features, batch.images).cpu()
        for index, (_, sample, size, _) in enumerate(batch.ground_truths):
            has_same_classes = object_classes.ids == network.classes.ids
            logits = prediction.logits[index]
            predicted = logits > 0 if prediction.multilabel else logits == logits.max()
            for scene in sample.labels if has_same_classes else predicted.nonzero()[:, 0].tolist():
                region = to_heatmap(prediction.evidence(index, scene)).mask(network.rule)
                present[scene].update({instance.label for instance in sample.instances})
                covered_boxes = {
                    i.label: i.box
                    for i in sample.instances
                    if _covers_box(region, scale_boxes(i.box, size)[0])
                }
                covered[scene].update(covered_boxes.keys())
                for label, box in covered_boxes.items():
                    item = GalleryItem(sample, scale_boxes(box, size, (1, 1))[0])
                    examples.setdefault((scene, label), item)
    if not any(present.values()):
        raise HeatboxError(f"no {split} image has both annotated objects and a class of the run")
    table: list[list[Any]] = [["class", "objects: images where covered / present"]]
    values = {}
    rows: dict[str, list[GalleryItem]] = {}
    for scene in sorted(present):
        name, ranked = network.classes.names[scene], covered[scene].most_common()
        values[name] = entries = [
            {"object": object_classes.names[label], "covered": n, "present": present[scene][label]}
            for label, n in ranked
        ]
        texts = ["{object} {covered}/{present}".format(**entry) for entry in entries[:object_count]]
        table.append([name, ", ".join(texts)])
        if len(rows) < _MAX_ROWS:
            rows[name] = [
                examples[scene, label]._replace(caption=caption)
                for (label, _), caption in zip(ranked, texts, strict=False)
            ]
    return AnalysisResult({"objects": values}, table, visualizations=draw_gallery(rows))
