"""Semantic segmentation by scoring regions, with the R-CNN paper's three feature types."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize, pad

from heatbox.analyses.inputs import RunInputs
from heatbox.analyses.result import AnalysisResult, Chart
from heatbox.errors import HeatboxError
from heatbox.io.images import decode_image, load_thumbnail, read_single_channel
from heatbox.networks.layers.roi_extractors import roi_average_pool
from heatbox.optim.ridge import solve_ridge
from heatbox.records import IGNORED_PIXEL, Sample, Split
from heatbox.utils import device
from heatbox.visualization import drawing

FEATURE_TYPES = ("full", "fg", "full+fg")
_MASK_SIZE = 168  # the resolution of region masks
_POOL_SIZE = 2
_RIDGE_PENALTY = 1.0  # for features of unit length
_MAX_OVERLAP = 0.5  # regions that share more of the smaller one's area count as one object
_THRESHOLDS = np.arange(1, 13) / 20
_MAX_VISUALIZED_IMAGES = 8


class _ImageRegions(NamedTuple):
    sample: Sample
    masks: Tensor  # (regions, _MASK_SIZE, _MASK_SIZE)
    features: Tensor  # (regions, 2 * D): full, then fg, each ending in a constant


def _extract_regions(inputs: RunInputs, split: Split, count: int) -> Iterator[_ImageRegions]:
    """`full` encodes a region's box. `fg` does too, after erasing everything outside the region."""
    network = inputs.get_detector()
    extractor = network.regions

    def pool_features(sources: Tensor, boxes: Tensor) -> Tensor:
        with device.autocast(sources.device):
            features = roi_average_pool(
                *extractor.get_roi_inputs(sources, boxes), _POOL_SIZE
            ).flatten(0, 1)
        return pad(normalize(features.float()), (0, 1), value=1.0)

    for batch in inputs.iterate_batches(split):
        for source, (_, sample, *_) in zip(batch.features, batch.ground_truths, strict=True):  # type: ignore[arg-type]
            if not sample.mask:
                continue
            decoded = decode_image(sample.path, network.search.size, ignore_exif=sample.ignore_exif)
            regions = network.search(np.asarray(decoded.image))
            boxes = torch.from_numpy(regions.fractions[:count]).to(source.device)
            arrays = [regions.mask(index, (_MASK_SIZE, _MASK_SIZE)) for index in range(len(boxes))]
            masks, features = torch.from_numpy(np.stack(arrays)), []
            for box_chunk, mask_chunk in zip(boxes.split(32), masks.split(32), strict=True):
                keep_mask = adaptive_avg_pool2d(mask_chunk.to(box_chunk), source.shape[:2])
                foreground = extractor.erase_pixels(source, keep_mask[..., None])
                full = pool_features(source[None], box_chunk[None])
                features.append(torch.cat([full, pool_features(foreground, box_chunk[:, None])], 1))
            yield _ImageRegions(sample, masks, torch.cat(features).cpu())


def _compute_region_ious(image: _ImageRegions, class_count: int) -> Tensor:
    """Return `(regions, classes)` IoUs, each with the class's best connected component."""
    assert image.sample.mask
    target = read_single_channel(image.sample.mask)
    target = cv2.resize(target, (_MASK_SIZE, _MASK_SIZE), interpolation=cv2.INTER_NEAREST_EXACT)
    regions = (image.masks & torch.from_numpy(target != IGNORED_PIXEL)).flatten(1).float()
    ious = torch.zeros(len(regions), class_count)
    for value in set(np.unique(target).tolist()) & set(range(1, class_count + 1)):
        count, components = cv2.connectedComponents((target == value).view(np.uint8))
        inside = (torch.from_numpy(components).flatten()[:, None] == torch.arange(1, count)).float()
        intersection = regions @ inside
        union = regions.sum(1, True) + inside.sum(0) - intersection
        ious[:, value - 1] = (intersection / union).amax(1)
    return ious


def _fit_ridge(images: Iterator[_ImageRegions], class_count: int) -> Tensor:
    """Return `(feature types, 2 * D, classes)` ridge weights that predict a region's IoUs."""
    gram: Any = 0
    moments: Any = 0
    for image in images:
        gram += (image.features.T @ image.features).double()
        moments += (image.features.T @ _compute_region_ious(image, class_count)).double()
    if not isinstance(gram, Tensor):
        raise HeatboxError("segmentation needs masks for some of the training images")
    weights, half = torch.zeros(len(FEATURE_TYPES), *moments.shape), len(gram) // 2
    for index, used in enumerate((slice(half), slice(half, None), slice(None))):
        weights[index, used] = solve_ridge(gram[used, used], moments[used], _RIDGE_PENALTY).float()
    return weights


def _predict_masks(image: _ImageRegions, weights: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return `(feature types, H, W)` scores and labels from 1, of each pixel's best region."""
    scores, labels = (image.features @ weights).max(2)
    masks = image.masks.flatten(1).float()
    intersection = masks @ masks.T
    areas = intersection.diag()
    nested = intersection > _MAX_OVERLAP * torch.minimum(areas[:, None], areas)
    for type_scores, type_labels in zip(scores, labels, strict=True):
        # Otherwise a loose region would label the background around a better one of its class.
        for region in type_scores.argsort(descending=True, stable=True):
            if score := float(type_scores[region].clamp(min=0)):
                type_scores[nested[region] & (type_labels == type_labels[region])] = 0
            type_scores[region] = score
    best = (scores[..., None] * masks).max(1)
    shape = (len(weights), _MASK_SIZE, _MASK_SIZE)
    return best.values.view(shape).numpy(), (labels.gather(1, best.indices) + 1).view(shape).numpy()


def compute_confusion_matrices(
    scores: np.ndarray, labels: np.ndarray, target: np.ndarray, class_count: int
) -> np.ndarray:
    """Return `(thresholds, true, predicted)` pixel counts. Lower scores count as background."""
    levels = np.searchsorted(_THRESHOLDS, scores, "right")  # how many thresholds a score reaches
    codes = (levels * class_count + labels).astype(np.int32)
    codes = cv2.resize(codes, target.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    cells = (codes.astype(np.int64) * class_count + target)[target < class_count]
    counts = np.bincount(cells, minlength=(len(_THRESHOLDS) + 1) * class_count**2)
    cumulative = counts.reshape(-1, class_count, class_count)[::-1].cumsum(0)[::-1].swapaxes(1, 2)
    cumulative[1:, :, 0] += cumulative[0].sum(1) - cumulative[1:].sum(2)
    return cumulative[1:]


def compute_class_ious(confusion: np.ndarray) -> np.ndarray:
    """Return per-class IoUs, with NaN for a class that is neither present nor predicted."""
    intersection = confusion.diagonal(0, -2, -1)
    union = confusion.sum(-1) + confusion.sum(-2) - intersection
    return np.where(union > 0, intersection / np.maximum(union, 1), np.nan)


def _evaluate(
    images: Iterator[_ImageRegions], weights: Tensor, split: Split
) -> tuple[np.ndarray, list[Any]]:
    """Return `(feature types, thresholds, 1 + classes)` IoUs, and the first images' predictions."""
    total: Any = 0
    examples: list[Any] = []
    for image in images:
        assert image.sample.mask
        target, predicted = read_single_channel(image.sample.mask), _predict_masks(image, weights)
        matrices = [
            compute_confusion_matrices(scores, labels, target, weights.shape[2] + 1)
            for scores, labels in zip(*predicted, strict=True)
        ]
        total += np.stack(matrices)
        if len(examples) < _MAX_VISUALIZED_IMAGES:
            examples.append((image.sample, target, *predicted))
    if not examples:
        raise HeatboxError(f"segmentation needs masks for some of the {split} images")
    return compute_class_ious(total), examples


def _draw_examples(examples: list[Any], thresholds: np.ndarray) -> Image.Image:
    """Draw each image with its ground truth mask, then with each feature type's prediction."""
    tiles = []
    for sample, target, scores, labels in examples:
        image = load_thumbnail(sample.path, sample.ignore_exif, _MASK_SIZE)
        masks = [target, *(labels * (scores >= thresholds[:, None, None]))]
        for title, mask in zip(("true", *FEATURE_TYPES), masks, strict=True):
            tiles.append(drawing.draw_segmentation(image, mask))
            drawing.draw_text(tiles[-1], title, (0, 0), "black")
    return drawing.make_grid(tiles, columns=2 * (1 + len(FEATURE_TYPES)))


@torch.no_grad()
def analyze_segmentation(inputs: RunInputs, region_count: int) -> AnalysisResult:
    """Fit on the training masks, select the background threshold on validation, and evaluate."""
    classes, split = inputs.get_detector().classes, inputs.split
    inputs.data.setup("validate")
    weights = _fit_ridge(_extract_regions(inputs, "train", region_count), len(classes))
    ious, examples = _evaluate(_extract_regions(inputs, "val", region_count), weights, "val")
    selected = np.nanmean(ious, 2).argmax(1)
    if split != "val":
        ious, examples = _evaluate(_extract_regions(inputs, split, region_count), weights, split)
    ious, thresholds = ious[range(len(FEATURE_TYPES)), selected], _THRESHOLDS[selected]
    means = np.nanmean(ious, 1).tolist()
    rows = [*map(list, zip(FEATURE_TYPES, means, thresholds.tolist(), strict=True))]
    values = {}
    for (feature_type, mean, threshold), class_ious in zip(rows, ious.tolist(), strict=True):
        named_ious = zip(("background", *classes.names), class_ious, strict=True)
        by_class = {name: iou for name, iou in named_ious if iou >= 0}  # false for NaN
        values[feature_type] = {"miou": mean, "threshold": threshold, "by_class": by_class}
    chart = Chart("bar", "Segmentation", "", "mean IoU", {split: (FEATURE_TYPES, means)})
    table = [["features", "mean IoU", "threshold"], *rows]
    return AnalysisResult(values, table, [chart], {"masks": _draw_examples(examples, thresholds)})
