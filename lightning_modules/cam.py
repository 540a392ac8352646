"""Class activation mapping."""

from typing import Any

from heatbox.networks import CamNetwork
from heatbox.networks.cam import Head, MapSource, Pooling
from heatbox.records import Classes
from lightning_modules.pooled import PooledClassifier


class CAM(PooledClassifier):
    """Class activation maps on any timm CNN or ViT.

    Args:
        backbone: A timm name, best with its tag, such as resnet50.a1_in1k.
        pretrained: Start from the backbone's published weights.
        weights: A local file of the backbone's weights, instead of the published ones.
        frozen: Freeze the backbone, so that its features can be cached.
        image_size: The side length that images are resized to.
        output_stride: 8 or 16 enlarges the feature map by dilation, if the backbone supports it.
        cut: Drop this many last stages (blocks of a ViT), for larger maps on any CNN.
        head: "conv": the paper's added convolution, pooling and linear layer. "linear": the same
            without the convolution. "stock": the backbone's own ImageNet classifier.
        head_channels: The width of the added convolution.
        pooling: Global average (GAP) or maximum (GMP).
        dropout: Applied to the pooled features.
        positive_weights: Exclude negative class weights from the maps, so that object parts
            common to several classes are not suppressed. Scores do not change.
        map_source: "cam": the classifier's weights. "gradcam" and "layercam": its gradients, by
            TorchCAM. Training is the same for all.
        map_layers: The backbone's modules that gradient maps are taken at and fused from, such as
            [layer3, layer4]. By default, the last feature map.
    """

    network: CamNetwork

    def __init__(
        self,
        backbone: str = "resnet50.a1_in1k",
        pretrained: bool = True,
        weights: str | None = None,
        frozen: bool = True,
        image_size: int = 224,
        output_stride: int | None = None,
        cut: int = 0,
        head: Head = "linear",
        head_channels: int = 1024,
        pooling: Pooling = "avg",
        dropout: float = 0.0,
        positive_weights: bool = False,
        map_source: MapSource = "cam",
        map_layers: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters(logger=False)

    def build_network(self, classes: Classes, pretrained: bool) -> CamNetwork:
        return CamNetwork(classes, **self.get_network_settings(CamNetwork, pretrained))
