"""Grad-CAM (Selvaraju et al. 2017) and LayerCAM (Jiang et al. 2021), computed by TorchCAM."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from heatbox.errors import HeatboxError, format_suggestion
from heatbox.networks.backbone import Backbone
from heatbox.networks.base import split_map_function
from heatbox.records import MapFunction

if TYPE_CHECKING:
    from heatbox.networks.cam import CamNetwork


def validate_map_layers(backbone: Backbone, source: str, layers: Sequence[str]) -> None:
    if layers and source == "cam":
        raise HeatboxError(f"map_layers needs map_source gradcam or layercam, got {source}")
    modules = dict(backbone.model.named_modules())
    if unknown := [name for name in layers if name not in modules]:
        raise HeatboxError(
            f"{backbone.name} has no layer {unknown[0]}.{format_suggestion(unknown[0], modules)}"
        )


class _Scorer(nn.Module):
    """Returns a CAM network's logits, from images or from its backbone's features."""

    def __init__(self, network: CamNetwork, from_images: bool) -> None:
        super().__init__()
        self.network, self.from_images, self.last = network, from_images, nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.network.backbone.forward_unfused(inputs) if self.from_images else inputs
        head_conv = self.network.head_conv
        return self.network.classify_feature_map(
            self.last(features if head_conv is None else head_conv(features))
        )


def create_gradient_map_function(
    network: CamNetwork, inputs: Tensor, source: str, layers: Sequence[str]
) -> MapFunction:
    """Return a function that computes maps by a backward pass.

    Args:
        inputs: Images if `layers` names any backbone layer, else the backbone's features.
    """
    from torchcam import methods

    method = {"gradcam": methods.GradCAM, "layercam": methods.LayerCAM}[source]
    scorer = _Scorer(network, from_images=bool(layers))
    target_layers: Any = [f"network.backbone.model.{name}" for name in layers] or "last"
    reshape = network.backbone.to_feature_map if layers else None

    def compute_maps(image_indices: Tensor, class_indices: Tensor) -> Tensor:
        # Evaluation disables gradients, and Lightning's also enables inference mode.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(inputs.device.type, enabled=False),
            method(scorer, target_layers, reshape_transform=reshape) as extractor,
        ):
            scores = scorer(inputs[image_indices].float().requires_grad_())
            return extractor.fuse_cams(extractor(class_indices.tolist(), scores)).detach()

    return split_map_function(compute_maps, inputs.device)
