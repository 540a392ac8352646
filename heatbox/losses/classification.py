"""Classification losses and the Dice coefficient."""

import math

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from heatbox.records import IGNORE_LABEL


def label_loss(logits: Tensor, targets: Tensor, multilabel: bool, smoothing: float = 0) -> Tensor:
    """Return the cross-entropy of `(B, classes)` `logits` and `targets`, averaged over the batch.

    With `multilabel` it is binary, and summed over the classes whose target is not `IGNORE_LABEL`.
    """
    if not multilabel:
        return cross_entropy(logits.float(), targets.argmax(1), label_smoothing=smoothing)
    smoothed_targets = (targets == 1) * (1 - smoothing) + smoothing / 2
    losses = binary_cross_entropy_with_logits(logits.float(), smoothed_targets, reduction="none")
    return (losses * (targets != IGNORE_LABEL)).sum(1).mean()


def compute_negative_entropy(logits: Tensor) -> Tensor:
    """Return the mean negative entropy of `(B, classes)` `logits`, shifted to be 0 if uniform."""
    log_probabilities = logits.float().log_softmax(1)
    return (log_probabilities.exp() * log_probabilities).sum(1).mean() + math.log(logits.shape[1])


def compute_dice(masks: Tensor, targets: Tensor) -> Tensor:
    """Return `(B,)` Dice coefficients. One for the whole batch would neglect small shapes."""
    masks, targets = masks.flatten(1).float(), targets.flatten(1).float()
    intersection = (masks * targets).sum(1)
    return (2 * intersection + 1) / (masks.square().sum(1) + targets.sum(1) + 1)
