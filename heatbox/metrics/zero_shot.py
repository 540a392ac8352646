"""Per-class accuracy on unseen classes, alone and in competition with seen ones (Xian et al.)."""

import torch
from torch import Tensor

_PENALTY_CANDIDATE_COUNT = 200


class ZeroShotScores:
    """Scores (N, classes) `logits`. `seen` is a class mask; unseen classes must be in `labels`."""

    def __init__(self, logits: Tensor, labels: Tensor, seen: Tensor) -> None:
        self.labels, self._is_seen = labels, seen[labels]
        self.unseen = (torch.bincount(labels, minlength=len(seen)) > 0) & ~seen
        self._best_seen = logits.masked_fill(~seen, -torch.inf).max(1)
        self._best_unseen = logits.masked_fill(~self.unseen, -torch.inf).max(1)
        self._seen_margin = self._best_seen.values - self._best_unseen.values

    def compute_metrics(self, penalty: float) -> dict[str, float]:
        """Return the accuracies with `penalty` subtracted from the logits of seen classes."""
        is_seen_predicted = self._seen_margin > penalty
        predictions = self._best_seen.indices.where(is_seen_predicted, self._best_unseen.indices)
        scores = {}
        if self._is_seen.any():
            scores["generalised_seen"] = self._average_classes(predictions, self._is_seen)
        if self.unseen.any():
            scores["generalised_unseen"] = self._average_classes(predictions, ~self._is_seen)
            scores["unseen_accuracy"] = self._average_classes(
                self._best_unseen.indices, ~self._is_seen
            )
        if self._is_seen.any() and self.unseen.any():
            seen, unseen = scores["generalised_seen"], scores["generalised_unseen"]
            scores["generalised_harmonic"] = 2 * seen * unseen / (seen + unseen or 1)
        return scores

    def select_penalty(self) -> float:
        """Return the penalty with the best harmonic mean, or 0 if there is no such mean."""
        if "generalised_harmonic" not in self.compute_metrics(0):
            return 0
        quantiles = torch.linspace(0, 1, _PENALTY_CANDIDATE_COUNT).to(self._seen_margin)
        candidates = [0.0, *self._seen_margin.quantile(quantiles).tolist()]
        return max(candidates, key=lambda p: self.compute_metrics(p)["generalised_harmonic"])

    def _average_classes(self, predictions: Tensor, mask: Tensor) -> float:
        labels = self.labels[mask]
        counts, hits = labels.bincount(), labels.bincount((predictions[mask] == labels).double())
        return float((hits / counts)[counts > 0].mean())
