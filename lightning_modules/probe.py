"""Linear SVMs on a frozen backbone's pooled features, with class activation maps."""

from typing import Any

import torch
from torch import nn

from heatbox.interfaces import ImageData
from heatbox.networks import CamNetwork
from heatbox.networks.cam import Pooling
from heatbox.optim.svm import Examples, to_svm_labels
from heatbox.records import Batch, Classes
from lightning_modules.solver import Solver

_KEYS_PER_IMAGE = 2**16


class Probe(Solver):
    """One-vs-rest linear SVMs. Epochs after the first mine hard negatives.

    Args:
        backbone: Any timm CNN or ViT.
        pretrained: Use the backbone's published weights.
        weights: A local file of the backbone's weights, instead of the published ones.
        image_size: The side length that images are resized to.
        output_stride: 8 or 16 enlarges the feature map by dilation, if the backbone supports it.
        cut: Probe the layer this many stages (blocks of a ViT) before the last.
        pooling: Global average or maximum.
        positive_weights: Exclude negative weights from the maps. Scores do not change.
        cost: The SVMs' C, for features scaled to a mean norm of 20.
        positive_weight: The cost of a positive example, relative to a negative one.
    """

    network: CamNetwork

    def __init__(
        self,
        backbone: str = "resnet50.a1_in1k",
        pretrained: bool = True,
        weights: str | None = None,
        image_size: int = 224,
        output_stride: int | None = None,
        cut: int = 0,
        pooling: Pooling = "avg",
        positive_weights: bool = False,
        cost: float = 0.01,
        positive_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(cost, positive_weight, **kwargs)
        self.save_hyperparameters(logger=False)

    @property
    def svm(self) -> nn.Module:
        return self.network.classifier

    def check(self, data: ImageData) -> None:
        super().check(data)
        data.classes.validate_class_count("A probe")

    def build_network(self, classes: Classes, pretrained: bool) -> CamNetwork:
        network = CamNetwork(classes, **self.get_network_settings(CamNetwork, pretrained))
        network.freeze()
        return network

    def examples(self, batch: Batch) -> Examples:
        pooled = self.network.pool_training_features(self.get_features(batch))
        # Each augmented view of an image is a separate example.
        keys = torch.tensor(batch.indices) * _KEYS_PER_IMAGE + torch.tensor(batch.views)
        return Examples(pooled, to_svm_labels(batch.targets), keys.to(self.device))
