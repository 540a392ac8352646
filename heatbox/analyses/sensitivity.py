"""How fast a class's probability falls as the cells that a heatmap ranks highest are masked."""

import warnings
from collections import defaultdict
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from captum.attr import DeepLift, IntegratedGradients, Saliency
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d

from heatbox.analyses.inputs import AnalyzedModel, ModelInputs, mask_cells
from heatbox.analyses.result import AnalysisResult, Chart, to_pil_image
from heatbox.errors import HeatboxError
from heatbox.networks.backbone import Backbone
from heatbox.networks.base import resize_images
from heatbox.networks.patch_classifier import PatchClassifier
from heatbox.utils import device
from heatbox.visualization import drawing

CELL_SIZE = 8
_CURVE_POINTS = 5
_MAX_VISUALIZED_IMAGES = 4
_BASELINE = 128.0  # gray, for integrated gradients and DeepLIFT


def compute_attributions(
    model: AnalyzedModel, pixels: Tensor, label: int, step_count: int
) -> dict[str, Tensor]:
    """Return `(H, W)` attributions by method for `(1, 3, H, W)` pixels, if gradients exist."""
    pixels = pixels.clone().requires_grad_()
    batch_size = device.select_inference_batch_size(pixels.device)
    if not model(pixels).requires_grad:
        return {}
    with warnings.catch_warnings(action="ignore"):  # DeepLIFT warns about its hooks
        maps = {
            "saliency": Saliency(model).attribute(pixels, label),
            "integrated gradients": IntegratedGradients(model).attribute(
                pixels, _BASELINE, label, n_steps=step_count, internal_batch_size=batch_size
            ),
            "DeepLIFT": DeepLift(model).attribute(pixels, _BASELINE, label),
        }
    return {name: values.detach()[0].sum(0) for name, values in maps.items()}


def copy_for_deeplift(model: AnalyzedModel) -> AnalyzedModel:
    """Return a copy in which every activation is visible to DeepLIFT's hooks."""
    copy = deepcopy(model)
    for module in copy.modules():
        if isinstance(module, Backbone):
            module.frozen = False  # or it would run its copy with fused batch norms
        elif getattr(module, "inplace", False):
            module.inplace = False  # type: ignore[assignment]
    return copy


@torch.no_grad()
def _compute_evidence(
    model: AnalyzedModel, network: PatchClassifier, pixels: Tensor, label: int
) -> Tensor:
    features, index = network.encode(resize_images(pixels, model.size)), model.class_indices[label]
    cells = network.compute_patch_logits(features, slice(index, index + 1))
    return network.resample_to_image(cells, pixels.shape[-1])[0, 0]


def analyze_sensitivity(inputs: ModelInputs, fraction: float, step_count: int) -> AnalysisResult:
    """Track each model's top-1 class while up to `fraction` of the cells are masked.

    Cells are ranked by the model's attributions, by every BagNet in `inputs`, and at random.
    """
    models, images, seed = inputs
    grid_size, rng = images.preprocessing.size // CELL_SIZE, torch.Generator().manual_seed(seed)
    if not (0 < fraction <= 1 and round(fraction * grid_size**2)):
        raise HeatboxError(f"--share must be at most 1 and cover at least one cell, got {fraction}")
    if step_count < 2:
        raise HeatboxError(f"--steps must be at least 2, got {step_count}")
    counts = torch.linspace(0, fraction * grid_size**2, _CURVE_POINTS + 1).round().long().unique()
    means, visualizations = {}, {}
    for number, model in enumerate(models, 1):
        copy, curves, tiles = copy_for_deeplift(model), defaultdict(list), []
        for image_index, pixels in enumerate(images.iterate_batches(1)):
            unmasked = model.compute_logits(pixels).softmax(1)[0]
            label = int(unmasked.argmax())
            maps = {
                f"evidence of {other.name}": _compute_evidence(other, other.network, pixels, label)
                for other in models
                if isinstance(other.network, PatchClassifier)
            }
            maps |= compute_attributions(copy, pixels, label, step_count)
            maps["random"] = torch.rand(pixels.shape[2:], generator=rng)
            for name, values in maps.items():
                order = avg_pool2d(values[None].cpu(), CELL_SIZE).flatten().argsort(descending=True)
                masks = order.argsort().view(grid_size, grid_size) < counts[1:, None, None]
                masked = mask_cells(pixels[0], masks, CELL_SIZE)
                probabilities = model.compute_logits(masked).softmax(1)[:, label]
                curves[name].append([float(unmasked[label]), *probabilities.tolist()])
                if image_index < _MAX_VISUALIZED_IMAGES:
                    tiles.append(tile := to_pil_image(masked[-1]).resize((224, 224)))
                    drawing.draw_text(tile, f"{name} {probabilities[-1]:.2f}", (0, 0), "black")
        means[model.name] = {name: np.mean(rows, 0).tolist() for name, rows in curves.items()}
        visualizations[f"model{number}"] = drawing.make_grid(tiles, columns=len(maps))
    return _build_result(means, counts.tolist(), visualizations)


def _build_result(
    means: dict[str, dict[str, list[float]]], counts: list[int], images: dict[str, Image.Image]
) -> AnalysisResult:
    """`means` has the probability at each of `counts`, by model and then by ranking."""
    rankings = list(dict.fromkeys(name for curves in means.values() for name in curves))
    table: list[list[Any]] = [[f"probability, {counts[-1]} cells masked", "unmasked", *rankings]]
    charts = []
    for model_name, curves in means.items():
        final_values = (curves[name][-1] if name in curves else None for name in rankings)
        table.append([model_name, curves["random"][0], *final_values])
        series = {name: (counts, curve) for name, curve in curves.items()}
        charts.append(Chart("line", model_name, "cells masked", "probability", series))
    return AnalysisResult({"cells_masked": counts, "probability": means}, table, charts, images)
