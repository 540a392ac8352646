"""Proposal sampling and labeling for R-CNN. `objects` is `(M, 5)`: an XYXY box and a label."""

from typing import NamedTuple

import torch
from torch import Tensor

from heatbox.ops.boxes import apply_deltas, compute_iou, has_area
from heatbox.optim.svm import NEGATIVE, POSITIVE

POSITIVE_IOU, POSITIVE_FRACTION = 0.5, 0.25
SVM_NEGATIVE_IOU = 0.3
RIDGE_IOU = 0.6
_JITTER_STD = (0.12, 0.12, 0.22, 0.22)  # of the regression deltas
_HARD_IOU, _HARD_WEIGHT = 0.1, 4  # background that overlaps an object is sampled more often


class MatchedProposals(NamedTuple):
    """Proposals, each with the ground truth box and label that it has the highest IoU with."""

    boxes: Tensor
    ious: Tensor
    ground_truths: Tensor
    labels: Tensor

    def select(self, index: Tensor) -> MatchedProposals:
        return MatchedProposals(*(part[index] for part in self))


def match_proposals(boxes: Tensor, objects: Tensor) -> MatchedProposals:
    boxes = boxes[has_area(boxes)]
    ious, best_match = compute_iou(boxes, objects[:, :4]).max(1)
    return MatchedProposals(boxes, ious, objects[best_match, :4], objects[best_match, 4].long())


def sample_proposals(proposals: Tensor, objects: Tensor, count: int) -> MatchedProposals:
    """Sample `count` regions from `(N, 4)` `proposals`, up to a quarter of them positive.

    The ground truth boxes and jittered copies are added, since the proposals may miss an object.
    """
    true_boxes, device = objects[has_area(objects[:, :4]), :4], proposals.device
    max_positives = int(count * POSITIVE_FRACTION)
    anchors = true_boxes
    if len(true_boxes):
        anchors = true_boxes[torch.randint(len(true_boxes), (max_positives,), device=device)]
    jittered = apply_deltas(anchors, torch.randn_like(anchors) * anchors.new_tensor(_JITTER_STD))
    regions = match_proposals(torch.cat([true_boxes, jittered, proposals]), objects)
    positive = regions.ious >= POSITIVE_IOU
    exponents = torch.where(regions.ious > _HARD_IOU, 1 / _HARD_WEIGHT, 1)
    order = (torch.rand_like(regions.ious) ** exponents).argsort(descending=True)
    sampled = torch.cat([order[positive[order]][:max_positives], order[~positive[order]]])[:count]
    return regions.select(sampled[torch.arange(count, device=device) % len(sampled)])


def assign_svm_labels(proposals: Tensor, objects: Tensor, class_count: int) -> Tensor:
    """Return `(M + N, class_count)` SVM labels for the ground truth boxes and then the proposals.

    Only ground truth is positive. A box is negative for a class if its IoU is below 0.3.
    """
    boxes, labels = torch.cat([objects[:, :4], proposals]), objects[:, 4].long()
    max_ious = boxes.new_zeros(len(boxes), class_count).scatter_reduce(
        1, labels.expand(len(boxes), -1), compute_iou(boxes, objects[:, :4]), "amax"
    )
    signs = NEGATIVE * (max_ious < SVM_NEGATIVE_IOU).to(torch.int8)
    signs[torch.arange(len(labels)), labels] = POSITIVE
    return signs
