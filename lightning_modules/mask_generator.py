"""Pretraining of GC-Net's learning-driven mask generator."""

from typing import Any

from torch import Tensor

from heatbox.errors import HeatboxError
from heatbox.interfaces import ShapeData
from heatbox.losses.classification import compute_dice
from heatbox.metrics.means import DiceEvaluator
from heatbox.networks.mask_generators import LEARNED_MASK_SIZE, LearnedGenerator, compute_level_set
from heatbox.shapes import ShapeKind
from lightning_modules.learner import Learner


class MaskGenerator(Learner):
    """Learns to render one kind of shape from its coefficients, with the Dice loss.

    Args:
        shape: The kind of shape.
        widths: Channels at 12, 14, 28 and 56 pixels. The paper has 1, 256, 128 and 64.
    """

    network: LearnedGenerator

    def __init__(
        self,
        shape: ShapeKind = "rectangle",
        widths: tuple[int, int, int, int] = (32, 32, 32, 16),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters(logger=False)
        self.network = LearnedGenerator(shape, widths)

    def check(self, data: ShapeData) -> None:
        if not isinstance(data, ShapeData):
            raise HeatboxError(f"data must be datamodules.Shapes, got {type(data).__name__}")

    def setup(self, stage: str) -> None:
        data: ShapeData = self.trainer.datamodule  # type: ignore[attr-defined]
        self.check(data)
        data.shape_kind = self.network.kind

    def loss(self, batch: Tensor) -> Tensor:
        return 1 - compute_dice(self.network(batch), self._render_targets(batch)).mean()

    def create_evaluator(self) -> DiceEvaluator:
        return DiceEvaluator(self.device)

    def evaluate_batch(self, batch: Tensor) -> Tensor:
        return compute_dice(self.network(batch) > 0.5, self._render_targets(batch))

    def _render_targets(self, coefficients: Tensor) -> Tensor:
        return compute_level_set(self.network.kind, coefficients, LEARNED_MASK_SIZE) < 0
