"""The bag-of-visual-words baseline for BagNet."""

import math
from typing import Any

import torch
from torch import Tensor

from heatbox.errors import HeatboxError
from heatbox.interfaces import ImageData
from heatbox.losses.classification import label_loss
from heatbox.networks import BagOfFeaturesNetwork
from heatbox.records import Batch, Classes
from lightning_modules.method import Method

_DESCRIPTORS_PER_STEP = 4096  # per rank


class BagOfFeatures(Method):
    """A linear classifier on visual word counts. A word's weight is its patch's evidence.

    Args:
        image_size: The side length that images are resized to.
        patch: The side length of a SIFT descriptor. The stride is a quarter of it.
        words: The size of the vocabulary.
        vocabulary_share: The fraction of steps that run k-means. The rest train the classifier.
    """

    network: BagOfFeaturesNetwork

    def __init__(
        self,
        image_size: int = 128,
        patch: int = 16,
        words: int = 1024,
        vocabulary_share: float = 0.15,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not 0 < vocabulary_share < 1:
            raise HeatboxError(f"vocabulary_share must be in (0, 1), got {vocabulary_share}")
        self.save_hyperparameters(logger=False)

    def check(self, data: ImageData) -> None:
        super().check(data)
        data.classes.validate_class_count("A bag of features")

    def build_network(self, classes: Classes, pretrained: bool) -> BagOfFeaturesNetwork:
        names = BagOfFeaturesNetwork.get_setting_names()
        return BagOfFeaturesNetwork(classes, **{name: self.hparams[name] for name in names})

    def on_train_start(self) -> None:
        steps = self.trainer.estimated_stepping_batches
        self._vocabulary_steps = self.hparams["vocabulary_share"] * steps
        if not (0 < self._vocabulary_steps <= steps - 1 < math.inf or self.trainer.fast_dev_run):  # type: ignore[attr-defined]
            raise HeatboxError(
                f"training needs a finite number of steps, enough for k-means and the "
                f"classifier, got {steps}"
            )

    def loss(self, batch: Batch) -> Tensor:
        if self.global_step >= self._vocabulary_steps:
            logits = self.network.logits(self.get_features(batch))
            return label_loss(logits, batch.targets, self.network.classes.multilabel)
        assert batch.images is not None
        descriptors = self.network.compute_descriptors(batch.images).flatten(0, 2).float()
        gathered: Any = self.all_gather(
            descriptors[torch.randperm(len(descriptors))[:_DESCRIPTORS_PER_STEP]]
        )
        self.network.observe(gathered.flatten(0, -2))
        return 0 * torch.stack([p.sum() for p in self.parameters()]).sum()  # DDP needs gradients
