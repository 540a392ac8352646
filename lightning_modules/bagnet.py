"""Classification from small patches alone."""

from typing import Any

from heatbox.errors import HeatboxError
from heatbox.networks import BagNetwork
from heatbox.networks.bagnet import DEPTHS, EXPANSION, WIDTHS, Head, StageValues
from heatbox.networks.bagnet_backbone import PatchSize
from heatbox.records import Classes
from lightning_modules.pooled import PooledClassifier


class BagNet(PooledClassifier):
    """A ResNet whose receptive field is one small patch, so that its maps are exact evidence.

    Args:
        patch: The side of that patch, in pixels.
        pretrained: Start from the authors' released ImageNet weights.
        weights: A local copy of their file, instead of the download.
        frozen: Train only the classifier, on cached features.
        image_size: The side length that images are resized to.
        widths: The bottleneck widths of the four stages.
        depths: The number of blocks in each stage.
        expansion: The ratio of a block's output width to its bottleneck width.
        head: "stock" keeps the released classifier. "linear" trains a new one.
    """

    network: BagNetwork

    def __init__(
        self,
        patch: PatchSize = 33,
        pretrained: bool = False,
        weights: str | None = None,
        frozen: bool = False,
        image_size: int = 224,
        widths: StageValues = WIDTHS,
        depths: StageValues = DEPTHS,
        expansion: int = EXPANSION,
        head: Head = "linear",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if head == "stock" and not (pretrained or weights):
            raise HeatboxError("head=stock needs --model.pretrained true or --model.weights")
        self.save_hyperparameters(logger=False)

    def build_network(self, classes: Classes, pretrained: bool) -> BagNetwork:
        return BagNetwork(classes, **self.get_network_settings(BagNetwork, pretrained))
