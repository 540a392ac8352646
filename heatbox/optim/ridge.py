"""R-CNN's bounding box regression: a ridge regression per class, from features to deltas."""

from typing import cast

import torch
from torch import Tensor

from heatbox.optim.svm import MEAN_NORM

_MAX_ROWS_PER_CLASS = 5000  # bounds memory, independently of the dataset's size


class BoxRidge:
    def __init__(self, class_count: int, penalty: float) -> None:
        self.penalty = penalty
        self._rows: list[list[Tensor]] = [[] for _ in range(class_count)]
        self._counts = [0] * class_count

    def add(self, features: Tensor, deltas: Tensor, labels: Tensor) -> None:
        """Add `(N, width)` features, their `(N, 4)` regression targets and `(N,)` labels."""
        rows = torch.cat([features, deltas], 1).half()
        for label in labels.unique().tolist():
            if self._counts[label] < _MAX_ROWS_PER_CLASS:
                self._rows[label].append(rows[labels == label])
                self._counts[label] += len(self._rows[label][-1])

    def fit(self, width: int) -> tuple[Tensor, Tensor]:
        """Return `(classes * 4, width)` weights and biases, zero for a class without rows."""
        weights, biases = torch.zeros(len(self._rows), 4, width), torch.zeros(len(self._rows), 4)
        for label, chunks in enumerate(self._rows):
            if chunks:
                features, deltas = torch.cat(chunks).double().split([width, 4], 1)
                scale, mean = MEAN_NORM / (features.norm(dim=1).mean() + 1e-9), deltas.mean(0)
                rows = torch.cat([features * scale, torch.ones_like(deltas[:, :1])], 1)
                # The paper also whitens the deltas, which does not change the ridge solution.
                solution = _fit_ridge(rows, deltas - mean, self.penalty)
                weights[label], biases[label] = solution[:-1].T * scale, solution[-1] + mean
        return weights.flatten(0, 1), biases.flatten()


def _fit_ridge(rows: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Solve the primal or the dual form, whichever has the smaller Gram matrix."""
    if len(rows) < rows.shape[1]:
        return rows.T @ solve_ridge(rows @ rows.T, targets, penalty)
    return solve_ridge(rows.T @ rows, rows.T @ targets, penalty)


def solve_ridge(gram: Tensor, right_hand_side: Tensor, penalty: float) -> Tensor:
    return cast(Tensor, torch.linalg.solve(gram + penalty * torch.eye(len(gram)), right_hand_side))
