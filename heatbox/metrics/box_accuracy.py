"""MaxBoxAcc, MaxBoxAccV2, GT-known and Top-k Loc."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric

from heatbox.maps import Heatmap, Scale
from heatbox.protocol.box_accuracy import CURVES, HITS_SHAPE, compute_max_box_accuracies, count_hits


class BoxAccuracy(Metric):
    """Sums `protocol.box_accuracy.count_hits`, which documents the arguments."""

    full_state_update = False
    hits: Tensor
    count: Tensor

    def __init__(self, relative_to: Scale = "range") -> None:
        super().__init__()
        self.relative_to = relative_to
        self.add_state("hits", torch.zeros(HITS_SHAPE, dtype=torch.long), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(
        self,
        heatmaps: Sequence[Heatmap],
        boxes: Sequence[ArrayLike],
        ranks: Sequence[int] | None = None,
    ) -> None:
        self.hits += self.hits.new_tensor(count_hits(heatmaps, boxes, ranks, self.relative_to))
        self.count += len(heatmaps)

    def compute(self) -> dict[str, Tensor]:
        """Return `max_box_acc`, `max_box_acc_v2`, and each accuracy as a curve over thresholds."""
        hits, count = self.hits.cpu(), int(self.count)
        maxima = compute_max_box_accuracies(hits.numpy(), count)
        curves = dict(zip(CURVES, hits.double() / count, strict=True)) if count else {}
        return {name: torch.tensor(v, dtype=torch.double) for name, v in maxima.items()} | curves
