"""Box operations and proposal sampling, against torchvision."""

import numpy as np
import torch
from hypothesis import given
from torchvision import ops

from heatbox.ops import boxes, proposal_sampling
from heatbox.ops.nms import apply_nms
from tests.helpers.detections import SEEDS, sample_boxes


@given(SEEDS)
def test_nms_matches_torchvision(seed):
    rng = np.random.default_rng(seed)
    corners, groups = sample_boxes(rng, 40).astype(np.float32), rng.integers(0, 3, 40)
    scores = torch.arange(40.0, 0, -1)
    expected = ops.batched_nms(torch.tensor(corners), scores, torch.tensor(groups), 0.31)
    assert apply_nms(corners, groups, 0.31, 12).tolist() == expected[:12].tolist()


@given(SEEDS)
def test_deltas_round_trip_and_iou_matches_torchvision(seed):
    start, end = torch.tensor(sample_boxes(np.random.default_rng(seed), 10, 8) / 16).split(5)
    torch.testing.assert_close(boxes.apply_deltas(start, boxes.encode_deltas(start, end)), end)
    torch.testing.assert_close(boxes.compute_iou(start, end), ops.box_iou(start, end))


def test_proposal_sampling_and_labels_follow_iou_thresholds():
    torch.manual_seed(0)
    proposals = torch.tensor(sample_boxes(np.random.default_rng(0), 500) / 24).float()
    objects = torch.tensor(
        [[0.1, 0.1, 0.5, 0.5, 1], [0.5, 0.4, 0.9, 0.9, 0], [0.3, 0.3, 0.3, 0.6, 2]]
    )
    sampled = proposal_sampling.sample_proposals(proposals, objects, 32)
    ious = ops.box_iou(sampled.boxes, objects[:2, :4])
    assert (len(ious), int((ious.amax(1) >= 0.5).sum())) == (32, 8)
    assert sampled.labels[:8].tolist() == objects[ious.argmax(1), 4][:8].tolist()
    assert not proposal_sampling.sample_proposals(proposals[:3], torch.zeros(1, 5), 8).ious.any()
    signs = proposal_sampling.assign_svm_labels(proposals, objects[:2], 3)
    assert signs[:2].tolist() == [[-1, 1, -1], [1, -1, -1]]
    is_negative = ops.box_iou(proposals, objects[[1, 0], :4]) < 0.3
    assert signs[2:].tolist() == (-torch.cat([is_negative, torch.ones(500, 1)], 1)).tolist()
