"""Networks whose logit is the mean of their patches' logits."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from heatbox.networks.base import Network, split_map_function
from heatbox.records import Prediction

_MAP_STRIDE = 4


class PatchClassifier(Network, ABC):
    """Its features are a grid of cells, each from one `patch`-pixel square, `stride` apart."""

    patch: int
    stride: int

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_patch_logits(
        self, features: Tensor, labels: Tensor | slice = slice(None)
    ) -> Tensor:
        """Return (B, labels, rows, columns), whose mean over the cells is `logits`."""

    def classify(self, pixels: Tensor) -> Tensor:
        return self.logits(self.encode(pixels))

    def decode(self, features: Tensor) -> Prediction:
        def compute_maps(image_indices: Tensor, class_indices: Tensor) -> Tensor:
            # Scoring a slice for every class in the call is cheaper than copying its features.
            start, stop = int(image_indices.min()), int(image_indices.max()) + 1
            cells = self.compute_patch_logits(features[start:stop], class_indices)
            cells = cells[image_indices - start, torch.arange(len(class_indices)), None]
            return self.resample_to_image(cells, -(-self.preprocessing.size // _MAP_STRIDE))[:, 0]

        maps = split_map_function(compute_maps, features.device)
        return Prediction(self.logits(features).float(), maps, self.rule, self.classes.multilabel)

    def resample_to_image(self, cells: Tensor, side: int) -> Tensor:
        """Resample to cover the image, with each cell at its patch's center.

        Centers stop short of the edges, so a plain resize would move every cell outward.
        """
        pixels = (torch.arange(side, device=cells.device) + 0.5) * self.preprocessing.size / side
        coordinates = ((pixels - self.patch / 2) / self.stride + 0.5) / cells.shape[-1] * 2 - 1
        grid = torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy"), -1)
        return grid_sample(cells, grid.expand(len(cells), -1, -1, -1), "bilinear", "border", False)
