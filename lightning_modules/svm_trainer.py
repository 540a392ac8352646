"""Training of linear SVMs by hard negative mining."""

from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from heatbox.optim.svm import IGNORED, LOGITS_PER_MARGIN, Examples, HardNegativeMiner
from heatbox.utils.distributed import all_gather_objects

_MAX_NEGATIVES_PER_STEP = 128  # per class and rank


class SVMTrainer:
    """Mines the examples of all ranks, and writes the fitted SVMs to a linear layer, `svm`."""

    def __init__(self, cost: float, positive_weight: float) -> None:
        self._miner = HardNegativeMiner(cost, positive_weight)

    def update(self, svm: nn.Module, examples: Examples) -> Tensor:
        """Add the hard `examples`, and return the mean hinge loss from before the update."""
        with torch.no_grad():
            scores: Tensor = svm(examples.features).float() / LOGITS_PER_MARGIN
        hard_examples = examples.select_hard_examples(scores, _MAX_NEGATIVES_PER_STEP).cpu()
        for rank_examples in all_gather_objects([hard_examples]):
            self._miner.add(rank_examples)
        if self._miner.needs_refit:
            self.fit(svm)
        valid_mask = examples.signs != IGNORED
        hinge_losses = (1 - examples.signs * scores).relu() * valid_mask
        return hinge_losses.sum() / valid_mask.sum().clamp(min=1)

    def fit(self, svm: nn.Module) -> None:
        if self._miner.has_pending_examples:
            with torch.autocast("cpu", enabled=False):
                weight, bias = self._miner.fit()
            svm.load_state_dict({"weight": weight, "bias": bias})

    def save_state(self, checkpoint: dict[str, Any], trainer: Trainer) -> None:
        is_last_epoch = 0 <= (trainer.max_epochs or -1) <= trainer.current_epoch + 1
        if "optimizer_states" in checkpoint and not is_last_epoch:  # only resuming needs it
            checkpoint["miner"] = self._miner.state

    def load_state(self, checkpoint: Mapping[str, Any]) -> None:
        self._miner.state = checkpoint.get("miner", {})
