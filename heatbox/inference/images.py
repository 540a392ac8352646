"""Decodes and resizes images for inference."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from heatbox.io.images import DecodedImage, ImageSource, Pixels, Preprocessing, decode_image


def load_image(source: ImageSource, preprocessing: Preprocessing) -> tuple[Pixels, DecodedImage]:
    """Return the network's (size, size, 3) input, and the image that it was resized from."""
    decoded = decode_image(source, preprocessing.min_decode_size)
    return preprocessing.resize(decoded.image), decoded


def stack_images(images: Iterable[Pixels], device: torch.device) -> Tensor:
    """Stack (H, W, 3) arrays into a (B, 3, H, W) tensor on `device`."""
    return torch.from_numpy(np.stack(list(images))).to(device).permute(0, 3, 1, 2)
