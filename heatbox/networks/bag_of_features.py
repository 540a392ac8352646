"""The classic bag of features: dense SIFT, a k-means vocabulary, a histogram, a linear layer."""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, embedding, unfold

from heatbox.errors import HeatboxError
from heatbox.io.images import Preprocessing
from heatbox.networks.base import validate_minimum
from heatbox.networks.patch_classifier import PatchClassifier
from heatbox.records import Classes

_ORIENTATIONS, _BINS = 8, 4  # SIFT's, with that many bins along each side
_EPSILON = 0.02  # added to a descriptor's sum, so that a flat patch's noise is not amplified


class BagOfFeaturesNetwork(PatchClassifier):
    """`lightning_modules.BagOfFeatures` describes the arguments."""

    vocabulary: Tensor
    cluster_counts: Tensor

    def __init__(
        self, classes: Classes, image_size: int = 128, patch: int = 16, words: int = 1024
    ) -> None:
        super().__init__(classes)
        if patch % _BINS or not 0 < patch <= image_size:
            raise HeatboxError(
                f"patch must be a multiple of {_BINS} in [{_BINS}, {image_size}], got {patch}"
            )
        validate_minimum(2, words=words)
        self.keep_settings(locals())
        self.patch, self.stride = patch, patch // _BINS
        self.preprocessing = Preprocessing(image_size)
        self.register_buffer("vocabulary", torch.zeros(words, _ORIENTATIONS * _BINS**2))
        self.register_buffer("cluster_counts", torch.zeros(words))
        self.classifier = nn.Linear(words, len(classes))
        nn.init.zeros_(self.classifier.weight)

    def compute_descriptors(self, images: Tensor) -> Tensor:
        """Return (B, rows, columns, 128) square roots of gradient orientation histograms."""
        dy, dx = torch.gradient(images.float().mean(1, keepdim=True) / 255, dim=(2, 3))
        direction = torch.atan2(dy, dx) * (_ORIENTATIONS / (2 * math.pi))
        offsets = direction - torch.arange(_ORIENTATIONS, device=images.device)[:, None, None]
        distance = (offsets + _ORIENTATIONS / 2) % _ORIENTATIONS - _ORIENTATIONS / 2
        bins = avg_pool2d(torch.hypot(dy, dx) * (1 - distance.abs()).relu(), self.stride)
        cells = unfold(bins, _BINS).mT.unflatten(1, [side - _BINS + 1 for side in bins.shape[2:]])
        return cast(Tensor, (cells / (cells.sum(-1, keepdim=True) + _EPSILON * _BINS**2)).sqrt())

    def assign_words(self, descriptors: Tensor) -> Tensor:
        with torch.autocast(descriptors.device.type, enabled=False):
            scores = descriptors @ self.vocabulary.T - self.vocabulary.square().sum(1) / 2
        return scores.argmax(-1)

    def observe(self, descriptors: Tensor) -> None:
        """One step of mini-batch k-means (Sculley 2010). Unused words restart at a descriptor."""
        unused = (self.cluster_counts == 0).nonzero()[: len(descriptors), 0]
        self.vocabulary[unused] = descriptors[: len(unused)]
        nearest = self.assign_words(descriptors)
        counts = nearest.bincount(minlength=len(self.cluster_counts))
        sums = torch.zeros_like(self.vocabulary).index_add_(0, nearest, descriptors)
        self.cluster_counts += counts
        residuals = sums - counts[:, None] * self.vocabulary
        self.vocabulary += residuals / self.cluster_counts.clamp(min=1)[:, None]

    @torch.no_grad()
    def encode(self, images: Tensor, for_training: bool = False) -> Tensor:
        """Return the (B, rows, columns) index of each patch's word."""
        return torch.stack([self.assign_words(cells) for cells in self.compute_descriptors(images)])

    def logits(self, features: Tensor) -> Tensor:
        return self.compute_patch_logits(features).mean((2, 3))

    def compute_patch_logits(
        self, features: Tensor, labels: Tensor | slice = slice(None)
    ) -> Tensor:
        # Word frequencies are small, so unscaled weights would need many steps to grow.
        word_logits = (
            self.classifier.weight[labels].T * len(self.cluster_counts) ** 0.5
            + self.classifier.bias[labels]
        )
        return embedding(features, word_logits).permute(0, 3, 1, 2)
