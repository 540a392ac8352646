"""Each class's highest-scoring patches."""

from collections import defaultdict
from itertools import product
from statistics import fmean
from typing import Any

import torch
from PIL import Image

from heatbox.analyses.inputs import ImageSet, ModelInputs
from heatbox.analyses.result import AnalysisResult, to_pil_image
from heatbox.errors import HeatboxError
from heatbox.networks.patch_classifier import PatchClassifier
from heatbox.visualization import drawing

_TILE_SIZE = 66
_MAX_CLASSES = 50
_SOURCE_COLORS = {"own": drawing.GROUND_TRUTH_COLOR, "other": drawing.PREDICTION_COLOR}
Patches = dict[str, dict[str, list[dict[str, Any]]]]  # by class, then by source


def analyze_patches(inputs: ModelInputs, patch_count: int) -> AnalysisResult:
    """Find each class's top patches in its own images, and in the images of other classes."""
    if patch_count < 1:
        raise HeatboxError(f"--count must be at least 1, got {patch_count}")
    values, visualizations = {}, {}
    table: list[list[Any]] = [["mean logit", "own images", "other images"]]
    for number, model in enumerate(inputs.models, 1):
        if not isinstance(model.network, PatchClassifier):
            raise HeatboxError(f"{model.name} must be a BagNet or a bag of features")
        images = inputs.images.with_preprocessing_of(model)
        patches = _find_top_patches(model.network, model.class_indices, images, patch_count)
        values[model.name] = patches
        visualizations[f"model{number}"] = _draw_patches(patches, images, patch_count)
        table.append([model.name])
        for source in _SOURCE_COLORS:
            logits = [p["logit"] for by_source in patches.values() for p in by_source[source]]
            table[-1].append(fmean(logits) if logits else None)
    return AnalysisResult({"patches": values}, table, visualizations=visualizations)


def _find_top_patches(
    network: PatchClassifier, class_indices: list[int], images: ImageSet, count: int
) -> Patches:
    targets, size = images.labels, network.patch
    labels = targets.unique()[:_MAX_CLASSES].tolist()
    logits, corners = _find_best_cells(network, images, [class_indices[label] for label in labels])
    patches: Patches = defaultdict(dict)
    for (column, label), source in product(enumerate(labels), _SOURCE_COLORS):
        order = logits[:, column].argsort(descending=True, stable=True)
        rows = order[(targets[order] == label) == (source == "own")][:count]
        patches[images.classes.names[label]][source] = [
            {
                "image": images.samples[row].id,
                "box": [x, y, x + size, y + size],
                "logit": float(logits[row, column]),
            }
            for row, (y, x) in zip(rows, corners[rows, column].tolist(), strict=True)
        ]
    return patches


def _draw_patches(class_patches: Patches, images: ImageSet, count: int) -> Image.Image:
    samples, size = {sample.id: sample for sample in images.samples}, (_TILE_SIZE, _TILE_SIZE)
    rows = defaultdict(list)
    for name, by_source in class_patches.items():
        for source, patches in by_source.items():
            for patch in patches:
                image = to_pil_image(images.load_pixels(samples[patch["image"]]).float())
                rows[name].append(tile := image.crop(patch["box"]).resize(size))
                drawing.draw_box(tile, (0, 0, *size), _SOURCE_COLORS[source])
            rows[name] += [Image.new("RGB", size, "white")] * (count - len(patches))
    return drawing.draw_titled_rows(rows, _TILE_SIZE)


@torch.no_grad()
def _find_best_cells(
    network: PatchClassifier, images: ImageSet, class_indices: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the highest `(images, classes)` patch logits, and those patches' top and left."""
    logits, corners = [], []
    for pixels in images.iterate_batches():
        cells = network.compute_patch_logits(network.encode(pixels))[:, class_indices].cpu()
        best = cells.flatten(2).max(2)
        logits.append(best.values)
        corners.append(torch.stack(torch.unravel_index(best.indices, cells.shape[2:]), -1))
    return torch.cat(logits), torch.cat(corners) * network.stride
