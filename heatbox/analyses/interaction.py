"""Whether the effect of masking several cells equals the sum of their individual effects."""

from collections.abc import Sequence
from math import isqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heatbox.analyses.inputs import ModelInputs, compute_correlation, mask_cells
from heatbox.analyses.result import AnalysisResult, Chart
from heatbox.errors import HeatboxError


def analyze_interaction(
    inputs: ModelInputs, cell_sizes: Sequence[int] | None, max_cell_count: int
) -> AnalysisResult:
    """Mask a block of non-adjacent cells, and measure the drop in the ground truth logit."""
    models, images, seed = inputs
    image_size, rng = images.preprocessing.size, torch.Generator().manual_seed(seed)
    max_size = image_size // 3
    sizes = cell_sizes or [size for size in (8, 16, 32, 64) if size <= max(8, max_size)]
    if max_cell_count < 4:
        raise HeatboxError(f"--masks must be at least 4, got {max_cell_count}")
    if not all(1 < size <= max_size for size in sizes):
        raise HeatboxError(f"--cells must be from 2 to {max_size} pixels, got {sizes}")
    drops = np.empty((len(models), len(sizes), 2, len(images)))  # joint, then summed
    batches = zip(images.iterate_batches(1), images.labels, strict=True)
    for image_index, (pixels, label) in enumerate(batches):
        baselines = [model.compute_logits(pixels, use_fp32=True)[0, label] for model in models]
        for size_index, size in enumerate(sizes):
            masks = _sample_masks(image_size // size, max_cell_count, rng)
            masked = mask_cells(pixels[0], masks, size)
            for model_drops, model, baseline in zip(drops, models, baselines, strict=True):
                drop = baseline - model.compute_logits(masked, use_fp32=True)[:, label].double()
                model_drops[size_index, :, image_index] = drop[0], drop[1:].sum()
    values = {
        model.name: {
            str(size): {
                "correlation": compute_correlation(joint, summed),
                "mean_gap": float(np.abs(joint - summed).mean()),
                "joint": joint.tolist(),
                "summed": summed.tolist(),
            }
            for size, (joint, summed) in zip(sizes, model_drops, strict=True)
        }
        for model, model_drops in zip(models, drops, strict=True)
    }
    table: list[list[Any]] = [["cell side", *map(str, sizes)]]
    charts = []
    for key in ("correlation", "mean_gap"):
        curves = {name: [values[name][str(size)][key] for size in sizes] for name in values}
        table += [[f"{key} of {name}", *curve] for name, curve in curves.items()]
        series = {name: (sizes, curve) for name, curve in curves.items()}
        charts.append(Chart("line", "Joint against summed effect", "cell side", key, series))
    return AnalysisResult({"by_cell_side": values}, table, charts)


def _sample_masks(grid_size: int, max_cell_count: int, rng: torch.Generator) -> Tensor:
    """Return `(1 + cells, grid_size, grid_size)` masks: of all selected cells, then of each one."""
    lattice, block_size = torch.arange(0, grid_size, 2), isqrt(max_cell_count)
    starts = torch.randint(max(0, len(lattice) - block_size) + 1, (2,), generator=rng)
    rows, columns = torch.cartesian_prod(*(lattice[i : i + block_size] for i in starts)).T
    masks = torch.zeros(len(rows), grid_size, grid_size, dtype=torch.bool)
    masks[range(len(rows)), rows, columns] = True
    return torch.cat([masks.any(0, keepdim=True), masks])
