"""R-CNN's fine-tuning."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, smooth_l1_loss

from heatbox.errors import HeatboxError
from heatbox.ops import boxes, proposal_sampling
from heatbox.optim.factory import OptimizerName
from heatbox.records import Batch
from lightning_modules.detector import Detector

_MIN_REGRESSION_IOU = 0.35  # below the positives' 0.5, so that near misses are regressed too


class RegionTuning(Detector):
    """Trains a softmax over the classes and the background, and a box regressor, on regions.

    Args:
        sampled: Proposals per image and step. A quarter are positives, at IoU 0.5 or more.
        class_weight: The weight of the cross-entropy.
        box_weight: The weight of the regressor's smooth L1 loss.
        optimizer: SGD has Nesterov momentum 0.9.
        lr: The head's peak learning rate.
        weight_decay: Applied to weights, not to biases or norms.
    """

    def __init__(
        self,
        sampled: int = 48,
        class_weight: float = 1.0,
        box_weight: float = 1.0,
        optimizer: OptimizerName = "adamw",
        lr: float = 0.001,
        weight_decay: float = 0.05,
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer=optimizer, lr=lr, weight_decay=weight_decay, **kwargs)
        self.save_hyperparameters(logger=False)
        self.validate_loss_weights()
        if sampled < 4:
            raise HeatboxError(f"sampled must be at least 4, got {sampled}")

    def on_train_start(self) -> None:
        self.network.head.is_tuned.fill_(True)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.proposals is not None
        assert batch.objects is not None
        samples = [
            proposal_sampling.sample_proposals(proposals, objects, self.hparams["sampled"])
            for proposals, objects in zip(batch.proposals, batch.objects, strict=True)
        ]
        regions, ious, target_boxes, labels = map(torch.stack, zip(*samples, strict=True))
        flip_mask = torch.rand(len(batch), 1, 1, device=self.device) < 0.5
        regions = torch.where(flip_mask, boxes.flip_boxes(regions), regions)
        target_boxes = torch.where(flip_mask, boxes.flip_boxes(target_boxes), target_boxes)
        (fc7,) = self.network.extract_roi_features(
            self._encode_flipped(batch, flip_mask[..., None]), regions, "fc7"
        )
        head, background = self.network.head, len(self.network.classes)
        targets = torch.where(ious >= proposal_sampling.POSITIVE_IOU, labels, background).flatten()
        is_close = ious >= _MIN_REGRESSION_IOU
        target_deltas = boxes.encode_deltas(regions[is_close], target_boxes[is_close])
        box_loss = smooth_l1_loss(
            head.predict_deltas(fc7)[is_close.flatten()], target_deltas, reduction="sum", beta=0.05
        )
        return {
            "class": cross_entropy(head.classifier(fc7).float(), targets),
            "box": box_loss / max(1, len(target_deltas)),
        }

    def _encode_flipped(self, batch: Batch, flip_mask: Tensor) -> Tensor:
        """With a frozen backbone, flip the feature map instead of the image, to use the cache."""
        if self.network.backbone.frozen:
            features = self.get_features(batch)
            return torch.where(flip_mask, features.flip(2), features)
        assert batch.images is not None
        return self.network.encode(torch.where(flip_mask, batch.images.flip(3), batch.images))
