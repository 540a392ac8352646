"""Losses that train a patch classifier from image-level labels.

The `objectness` logits, `saliency` and `masks` are `(B, patches, 1)`, and `class_logits` is
`(B, patches, classes)`. `targets` is `(B, classes)`, with the values 1, 0 and `IGNORE_LABEL`.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from heatbox.losses.classification import label_loss
from heatbox.ops.refinement import apply_soft_threshold

_FOCUSED_MEAN, _DIFFUSE_MEAN = 0.3, 0.45  # bounds on the mean saliency
_CLASS_THRESHOLD = 0.4  # relative to a class's peak in its image
_TOP_PATCH_FRACTION = 1 / 64


@torch.no_grad()
def compute_pseudo_masks(
    saliency: Tensor, objectness: Tensor, class_logits: Tensor, targets: Tensor, weight: float
) -> Tensor:
    """Interpolate by `weight` from thresholded `saliency` to the head's maps of the labels.

    Every label then gets a region, salient or not, and unlabeled regions are suppressed.
    """
    masks = apply_soft_threshold(saliency, _compute_threshold(saliency))
    if not weight:
        return masks
    maps = objectness.sigmoid() * class_logits.softmax(2)
    label_maps = maps / (maps.amax(1, keepdim=True) + 1e-8) * (targets != 0)[:, None]
    label_masks = apply_soft_threshold(label_maps.amax(2, keepdim=True), _CLASS_THRESHOLD)
    return masks.lerp(label_masks, weight)


def compute_saliency_diffuseness(saliency: Tensor) -> Tensor:
    """Return a value from 0, if the batch's `saliency` isolates objects, to 1, if it is diffuse."""
    return ((saliency.mean() - _FOCUSED_MEAN) / (_DIFFUSE_MEAN - _FOCUSED_MEAN)).clamp(0, 1)


def foreground_loss(objectness: Tensor, masks: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(objectness, masks)


def partial_label_loss(class_logits: Tensor, masks: Tensor, targets: Tensor) -> Tensor:
    """Return the negative log-likelihood that each foreground patch has any label of its image."""
    allowed = (targets != 0) | (targets == 0).all(1, keepdim=True)
    log_probabilities = class_logits.log_softmax(2).masked_fill(~allowed[:, None], -torch.inf)
    return -((log_probabilities.logsumexp(2, True) * masks).sum(1) / masks.sum(1)).mean()


def presence_loss(objectness: Tensor, class_logits: Tensor, targets: Tensor) -> Tensor:
    """Return the binary cross-entropy of each class's mean probability over its top patches."""
    maps = (logsigmoid(objectness) + class_logits.log_softmax(2)).exp()
    peaks = maps.topk(max(1, round(_TOP_PATCH_FRACTION * maps.shape[1])), dim=1).values.mean(1)
    return label_loss(peaks.logit(1e-5), targets, multilabel=True)


def _compute_threshold(values: Tensor) -> Tensor:
    """Return a `(B, 1, 1)` threshold per image, by one-dimensional k-means with two clusters."""
    threshold = values.mean(1, keepdim=True)
    for _ in range(4):
        clusters = torch.stack([values > threshold, values <= threshold])
        threshold = ((values * clusters).sum(2, True) / clusters.sum(2, True).clamp(min=1)).mean(0)
    return threshold
