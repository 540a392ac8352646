"""A frozen ViT's class token, patches and saliency, packed in one tensor for the cache."""

from typing import Any, NamedTuple

import torch
from timm.models import VisionTransformer
from torch import Tensor
from torch.nn.functional import pad

from heatbox.errors import HeatboxError
from heatbox.networks.backbone import Backbone, create_timm_model
from heatbox.ops.refinement import compute_saliency

_MIN_PATCHES_PER_SIDE = 8


class Tokens(NamedTuple):
    summary: Tensor  # (B, channels): the class token
    patches: Tensor  # (B, patches, channels)
    saliency: Tensor  # (B, patches, 1), in [0, 1]

    @classmethod
    def unpack(cls, features: Tensor) -> Tokens:
        rows = features.mT
        return cls(rows[:, 0, :-1].float(), rows[:, 1:, :-1].float(), rows[:, 1:, -1:].float())


class ViTBackbone(Backbone):
    """Its features are what `Tokens.unpack` reads, in half precision."""

    def __init__(self, name: str, image_size: int, pretrained: bool | str) -> None:
        with torch.device("meta"):
            meta_model: Any = create_timm_model(name, 224, pretrained=False)
        if not isinstance(meta_model, VisionTransformer) or meta_model.cls_token is None:
            raise HeatboxError(f"{name} is not a plain ViT with a class token, such as DINOv2's")
        patch = meta_model.patch_embed.patch_size[0]
        size = patch * max(_MIN_PATCHES_PER_SIDE, -(-image_size // patch))
        super().__init__(create_timm_model(name, size, pretrained), size, frozen=True)
        self.channels -= 1

    def _extract_features(self, model: Any, images: Tensor) -> Tensor:
        # Fused attention keeps no weights, so the class token's row is recomputed.
        layer, projected, start = model.blocks[-1].attn, [], model.num_prefix_tokens
        with layer.qkv.register_forward_hook(lambda _, __, output: projected.append(output)):
            tokens = model.forward_features(self.normalize(images)).float()
        queries, keys, _ = projected[0].unflatten(2, (3, layer.num_heads, -1)).unbind(2)
        query, keys = layer.q_norm(queries[:, :1]), layer.k_norm(keys[:, start:])
        with torch.autocast(images.device.type, enabled=False):
            attention = ((query.float() * keys).sum(3) * layer.scale).softmax(1)
            saliency = compute_saliency(tokens[:, start:], attention.mean(2, keepdim=True))
            rows = torch.cat([tokens[:, start:], saliency], 2)
        return torch.cat([pad(tokens[:, :1], (0, 1)), rows], 1).half().mT
