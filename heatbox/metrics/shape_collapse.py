"""The rate of degenerate shapes in GC-Net's predictions."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from heatbox.shapes import Shape

_EMPTY_AREA, _FULL_AREA = 0.01, 0.9  # fractions of the image area


class ShapeCollapseRate(Metric):
    """The fractions of shapes whose bounding boxes are nearly empty, or nearly the whole image."""

    full_state_update = False
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(3, dtype=torch.long), "sum")

    def update(self, shapes: Sequence[Shape]) -> None:
        for x0, y0, x1, y1 in (shape.box((1, 1)) for shape in shapes):
            area = (x1 - x0) * (y1 - y0)
            self.counts += self.counts.new_tensor([area < _EMPTY_AREA, area > _FULL_AREA, 1])

    def compute(self) -> dict[str, Tensor]:
        empty, full, _ = self.counts.cpu().double() / int(self.counts[2])
        return {"empty_shapes": empty, "full_shapes": full}
