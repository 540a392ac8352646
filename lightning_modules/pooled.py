"""The base of CAM and BagNet: a linear head on a backbone's pooled features."""

from abc import ABC
from typing import Any

from torch import Tensor

from heatbox.errors import HeatboxError
from heatbox.interfaces import ImageData
from heatbox.losses.classification import label_loss
from heatbox.networks import BagNetwork, CamNetwork
from heatbox.records import Batch
from lightning_modules.method import Method


class PooledClassifier(Method, ABC):
    """Trains on image-level labels, unless both the backbone and the head are used as published.

    Args:
        label_smoothing: The label smoothing of the cross-entropy.
    """

    network: CamNetwork | BagNetwork

    def __init__(self, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 <= label_smoothing < 1:
            raise HeatboxError(
                f"label_smoothing must be at least 0 and below 1, got {label_smoothing}"
            )
        self.save_hyperparameters(logger=False)

    @property
    def trains(self) -> bool:
        return not (self.hparams["head"] == "stock" and self.hparams["frozen"])

    def check(self, data: ImageData) -> None:
        super().check(data)
        if self.trains:
            data.classes.validate_class_count(type(self).__name__)

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network.logits(self.get_features(batch))
        multilabel = self.network.classes.multilabel
        return label_loss(logits, batch.targets, multilabel, self.hparams["label_smoothing"])
