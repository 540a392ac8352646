"""Exact class evidence of a BagNet, for images of any size and aspect ratio."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise, product
from typing import cast

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from heatbox.errors import HeatboxError
from heatbox.io.images import ImageSource, decode_image
from heatbox.networks import BagNetwork, Network
from heatbox.networks.bagnet_backbone import BagNetBackbone, validate_patch_size
from heatbox.networks.layers.conv_bn_fusion import fuse_for_inference
from heatbox.utils import device

MAX_PIXELS = 50_000_000
_TILE_SHAPE = (64, 256)  # in cells: 135 MB per tensor at the released models' 2,048 channels


class Evidence:
    """Computes an image's patch logits at its original resolution, in tiles if it is large.

    Args:
        network: A BagNet, such as `heatbox.load("bagnet33").network`. It is frozen in place.
        exact: Use fp32 even if the device supports half precision.
    """

    def __init__(self, network: Network, exact: bool = False) -> None:
        if not isinstance(network, BagNetwork):
            raise HeatboxError(f"exact evidence needs a BagNet, got {type(network).__name__}")
        network.freeze()
        self.network, self.device = network, network.classifier.weight.device
        self._dtype = torch.float32 if exact else device.select_dtype(self.device)

    def patches(self, image: ImageSource, label: str | int | None = None) -> NDArray[np.float32]:
        """Return `(classes, rows, columns)` logits. Cell (i, j) is the patch at x = 8j, y = 8i."""
        labels = slice(None) if label is None else self._get_label_slice(label)
        pixels = self._load_input(image)
        return self._run_tiled(self._strided_model, pixels, labels, self.network.stride)

    def pixels(self, image: ImageSource, label: str | int) -> NDArray[np.float32]:
        """Return the `(H, W)` logits of `label` for the patch centered on each pixel."""
        padded = pad(self._load_input(image), [self.network.patch // 2] * 4)  # 0 is the mean color
        logits = self._run_tiled(self._dilated_model, padded, self._get_label_slice(label), 1)
        return logits.squeeze(0)

    def _get_label_slice(self, label: str | int) -> slice:
        classes = self.network.classes
        index = classes.index(label) if isinstance(label, str) else int(label)
        if not 0 <= index < len(classes):
            raise HeatboxError(f"label must be in [0, {len(classes) - 1}], got {label}")
        return slice(index, index + 1)

    @cached_property
    def _strided_model(self) -> BagNetBackbone:
        return self._fuse_backbone()

    @cached_property
    def _dilated_model(self) -> BagNetBackbone:
        model = self._fuse_backbone()
        model.dilate()
        return model

    def _fuse_backbone(self) -> BagNetBackbone:
        side, rng = self.network.patch, torch.Generator().manual_seed(0)
        probe = torch.randn(1, 3, side, side, generator=rng).to(self.device)
        fused = fuse_for_inference(self.network.backbone.model, lambda net: net(probe), self._dtype)
        return cast(BagNetBackbone, fused)

    def _load_input(self, source: ImageSource) -> Tensor:
        image = decode_image(source).image
        validate_patch_size(self.network.patch, *image.size)
        if (count := image.width * image.height) > MAX_PIXELS:
            raise HeatboxError(f"image must have at most {MAX_PIXELS:,} pixels, got {count:,}")
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        return self.network.backbone.normalize(pixels.to(self.device))

    @torch.no_grad()
    def _run_tiled(
        self, model: BagNetBackbone, pixels: Tensor, labels: slice, stride: int
    ) -> NDArray[np.float32]:
        patch, count = self.network.patch, len(self.network.classes.ids[labels])
        cells = [(side - patch) // stride + 1 for side in pixels.shape[2:]]
        result = np.empty((count, *cells), np.float32)
        # The early layers of a strided tile are as large as the last layer of a dilated one.
        max_lengths = [side // min(stride, 4) for side in _TILE_SHAPE]
        for tile in product(*map(_split_evenly, cells, max_lengths, strict=True)):
            rows, columns = (slice(s.start * stride, (s.stop - 1) * stride + patch) for s in tile)
            with torch.autocast(self.device.type, self._dtype, self._dtype != torch.float32):
                features = model(pixels[..., rows, columns])
            result[:, *tile] = self.network.compute_patch_logits(features, labels)[0].cpu().numpy()
            del features
        return result


def _split_evenly(length: int, max_length: int) -> Iterator[slice]:
    """Split `length` into the fewest slices of at most `max_length`, with near-equal lengths."""
    parts = -(-length // max_length)
    return (slice(a, b) for a, b in pairwise(length * n // parts for n in range(parts + 1)))


def signed_overlay(image: Image.Image, evidence: NDArray[np.float32]) -> Image.Image:
    """Overlay `(H, W)` `evidence` on the grayscale `image`: red if positive, blue if negative."""
    limit = float(np.percentile(np.abs(evidence), 99)) or 1.0
    signed = np.clip(cv2.resize(evidence, image.size) / limit, -1, 1)[..., None]
    gray = 128 + np.asarray(image.convert("L"))[..., None] / 2
    color = np.where(signed > 0, (220, 20, 40), (20, 80, 220))
    return Image.fromarray((gray + 0.8 * np.abs(signed) * (color - gray)).astype(np.uint8))
