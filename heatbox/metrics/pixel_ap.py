"""Pixel average precision (PxAP)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from heatbox.maps import Heatmap
from heatbox.protocol.pixel_ap import HISTOGRAMS_SHAPE, Masks, compute_pixel_ap, count_pixels


class PixelAveragePrecision(Metric):
    """Average precision of all pixels of all maps, in constant memory; NaN with no foreground."""

    full_state_update = False
    histograms: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("histograms", torch.zeros(HISTOGRAMS_SHAPE, dtype=torch.long), "sum")

    def update(self, heatmaps: Sequence[Heatmap], foregrounds: Masks, ignored: Masks) -> None:
        self.histograms += self.histograms.new_tensor(count_pixels(heatmaps, foregrounds, ignored))

    def compute(self) -> Tensor:
        return torch.tensor(compute_pixel_ap(self.histograms.cpu().numpy()), dtype=torch.double)
