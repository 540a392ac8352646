"""The units with the highest weight for a class, and the regions that activate them."""

from collections.abc import Callable, Sequence
from heapq import nlargest
from typing import Any

import torch
from torch import Tensor

from heatbox.analyses.gallery import GalleryItem, draw_gallery
from heatbox.analyses.inputs import RunInputs
from heatbox.analyses.result import AnalysisResult
from heatbox.errors import HeatboxError
from heatbox.maps import BoxRule, Heatmap
from heatbox.networks import CamNetwork, RCNNNetwork
from heatbox.ops.boxes import has_area
from heatbox.records import Batch, Box
from heatbox.utils import device

# (batch, image index, units) -> each unit's maximum, and a function that returns the nth one's box.
ActivationFunction = Callable[[Batch, int, Tensor], tuple[Tensor, Callable[[int], Box]]]

_ACTIVATION_RULE = BoxRule(0.5, "peak")
_MAX_ROWS = 400


def _get_cam_units(network: CamNetwork) -> tuple[Tensor, ActivationFunction]:
    def activate(batch: Batch, index: int, units: Tensor) -> tuple[Tensor, Callable[[int], Box]]:
        assert batch.features is not None
        maps = network.compute_feature_map(batch.features[index : index + 1])[0, units].cpu()
        return maps.amax((1, 2)), lambda n: Heatmap.from_raw(maps[n]).box(_ACTIVATION_RULE, (1, 1))

    return network.classifier.weight, activate


def _get_rcnn_units(network: RCNNNetwork) -> tuple[Tensor, ActivationFunction]:
    """Each image contributes only its best region, which replaces non-maximum suppression."""
    uses_svm = network.settings["scorer"] == "svm"

    def activate(batch: Batch, index: int, units: Tensor) -> tuple[Tensor, Callable[[int], Box]]:
        assert batch.features is not None
        assert batch.proposals is not None
        boxes = batch.proposals[index][has_area(batch.proposals[index])]
        layer: Any = network.settings["layer"] if uses_svm else "fc7"
        features = network.extract_all_roi_features(batch.features[index], boxes, layer)[0]
        best = features[:, units].max(0)
        return best.values, lambda n: boxes[best.indices[n]].tolist()  # type: ignore[return-value]

    return (network.svm if uses_svm else network.head.classifier).weight, activate


@torch.no_grad()
def analyze_units(
    inputs: RunInputs, class_names: Sequence[str], unit_count: int, image_count: int
) -> AnalysisResult:
    """Rank the last layer's units by their weight for each class, and find their top images."""
    if isinstance(network := inputs.network, CamNetwork):
        weights, activate = _get_cam_units(network)
    elif isinstance(network, RCNNNetwork):
        weights, activate = _get_rcnn_units(network)
    else:
        raise HeatboxError(f"units need CAM, a probe or R-CNN, got {type(network).__name__}")
    classes = network.classes
    labels = [*dict.fromkeys(map(classes.index, class_names))] or [*range(len(classes))][:4]
    if (row_count := len(labels) * unit_count) > _MAX_ROWS:
        raise HeatboxError(f"--classes times --units must be at most {_MAX_ROWS}, got {row_count}")
    ranked = weights[labels].topk(min(unit_count, weights.shape[1]))
    units = ranked.indices.unique()
    top_items: dict[int, list[tuple[float, GalleryItem]]] = {unit: [] for unit in units.tolist()}
    for batch in inputs.iterate_batches(inputs.split):
        for index, ground_truth in enumerate(batch.ground_truths):
            with device.autocast(units.device):
                values, get_box = activate(batch, index, units)
            for n, (top, value) in enumerate(zip(top_items.values(), values.tolist(), strict=True)):
                if len(top) < image_count or value > top[-1][0]:
                    entry = value, GalleryItem(ground_truth.sample, get_box(n))
                    top[:] = nlargest(image_count, [*top, entry], key=lambda entry: entry[0])
    table: list[list[Any]] = [["class", "unit", "weight", "top images with the class"]]
    records, rows = [], {}
    for label, class_units, top_weights in zip(labels, ranked.indices, ranked.values, strict=True):
        for unit, weight in zip(class_units.tolist(), top_weights.tolist(), strict=True):
            name, top = classes.names[label], top_items[unit]
            rows[f"{name} #{unit}"] = [item for _, item in top]
            purity = sum(label in item.sample.labels for _, item in top) / len(top)
            table.append([name, unit, weight, purity])
            images = [{"image": i.sample.id, "value": v, "box": list(i.box)} for v, i in top]
            records.append({"class": name, "unit": unit, "weight": weight, "top": images})
    return AnalysisResult({"units": records}, table, visualizations=draw_gallery(rows))
