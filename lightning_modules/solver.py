"""The base of methods that fit linear SVMs instead of descending a gradient."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from heatbox.optim.svm import Examples
from heatbox.records import Batch
from lightning_modules.method import Method
from lightning_modules.svm_trainer import SVMTrainer


class Solver(Method, ABC):
    """Refits `svm` on the hard `examples` of each epoch.

    Args:
        cost: The SVMs' C, for features scaled to a mean norm of 20.
        positive_weight: The cost of a positive example, relative to a negative one.
    """

    def __init__(self, cost: float = 0.001, positive_weight: float = 2.0, **kwargs: Any) -> None:
        super().__init__(
            optimizer="sgd", lr=0.0, backbone_lr=0.0, weight_decay=0.0, warmup=0.0, **kwargs
        )
        self.save_hyperparameters(logger=False)
        self._svm_trainer = SVMTrainer(cost, positive_weight)
        self.dummy_parameter = nn.Parameter(torch.zeros(()))  # the optimizer and DDP need one

    @property
    @abstractmethod
    def svm(self) -> nn.Module:
        """The network's linear layer that holds the SVM weights."""

    @abstractmethod
    def examples(self, batch: Batch) -> Examples:
        """Return the positive and negative examples of `batch`."""

    def loss(self, batch: Batch) -> Tensor:
        self.network.eval()
        with torch.no_grad():
            examples = self.examples(batch)
        return self._svm_trainer.update(self.svm, examples) + 0 * self.dummy_parameter

    def on_validation_start(self) -> None:
        self._svm_trainer.fit(self.svm)

    def on_train_epoch_end(self) -> None:
        self._svm_trainer.fit(self.svm)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        self._svm_trainer.save_state(checkpoint, self.trainer)

    def on_load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._svm_trainer.load_state(checkpoint)
