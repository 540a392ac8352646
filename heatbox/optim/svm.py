"""One-vs-rest linear SVMs with hard negative mining."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from heatbox.errors import HeatboxError

POSITIVE, NEGATIVE, IGNORED = 1, -1, 0
MEAN_NORM = 20  # features are scaled to this mean norm, so one cost suits any backbone and layer
BIAS_FEATURE = 10
LOGITS_PER_MARGIN = 3  # margins of -1 and 1 become scores of 0.05 and 0.95
_HARD_THRESHOLD = -1.0001  # a negative that scores above this violates the margin
_EASY_THRESHOLD = -1.2
_REFIT_NEGATIVE_COUNT = 2000  # new negatives of one class
_MAX_FEATURE_BYTES = 1_500_000_000  # beyond this, the easiest negatives are evicted
_TOLERANCE, _MAX_PASSES = 0.02, 300


@njit(cache=True, nogil=True, fastmath=True)
def solve_dual(
    features: NDArray[np.float32],
    rows: NDArray[np.int64],
    signs: NDArray[np.float32],
    costs: NDArray[np.float32],
    duals: NDArray[np.float32],
    bias_feature: float,
) -> NDArray[np.float32]:
    """Minimize `|w|² / 2 + sum(costs * hinge)` over `features[rows]`, extended by `bias_feature`.

    Uses dual coordinate descent with shrinking (Hsieh et al. 2008), warm-started from `duals`,
    which it updates in place. Returns `(channels + 1,)` weights; the last is for `bias_feature`.
    """
    np.random.seed(0)
    weights, bias = np.zeros(features.shape[1], np.float32), 0.0
    squared_norms = np.empty(len(rows), np.float32)
    for n, row in enumerate(rows):
        squared_norms[n] = _dot(features[row], features[row]) + bias_feature**2
        if duals[n]:
            _add_scaled(weights, duals[n] * signs[n], features[row])
            bias += duals[n] * signs[n] * bias_feature
    order, active, slack = np.arange(len(rows)), len(rows), np.inf
    for _ in range(_MAX_PASSES):
        np.random.shuffle(order[:active])
        violation, position, is_full_pass = 0.0, 0, active == len(rows)
        while position < active:
            n = order[position]
            gradient = signs[n] * (_dot(weights, features[rows[n]]) + bias * bias_feature) - 1
            at_bound = (duals[n] == 0 and gradient > 0) or (duals[n] == costs[n] and gradient < 0)
            if at_bound and abs(gradient) > slack:
                active -= 1
                order[position], order[active] = order[active], n
                continue
            position += 1
            if not at_bound:
                violation, old_dual = max(violation, abs(gradient)), duals[n]
                duals[n] = min(max(old_dual - gradient / squared_norms[n], 0), costs[n])
                _add_scaled(weights, (duals[n] - old_dual) * signs[n], features[rows[n]])
                bias += (duals[n] - old_dual) * signs[n] * bias_feature
        if violation < _TOLERANCE and is_full_pass:
            break
        active, slack = (len(rows), np.inf) if violation < _TOLERANCE else (active, violation)
    return np.append(weights, np.float32(bias))


@njit(cache=True, nogil=True, fastmath=True)
def _dot(first: NDArray[np.float32], second: NDArray[np.float32]) -> np.float32:
    total = np.float32(0)
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@njit(cache=True, nogil=True, fastmath=True)
def _add_scaled(total: NDArray[np.float32], factor: np.float32, row: NDArray[np.float32]) -> None:
    for index in range(len(total)):
        total[index] += factor * row[index]


def to_svm_labels(targets: Tensor) -> Tensor:
    """Convert `Batch.targets` to `POSITIVE`, `NEGATIVE` and, for ignored labels, `IGNORED`."""
    return (POSITIVE * (targets == 1) + NEGATIVE * (targets == 0)).to(torch.int8)


class Examples(NamedTuple):
    """SVM training examples. A row can be positive for some classes and negative for others."""

    features: Tensor  # (N, channels)
    signs: Tensor  # (N, classes): POSITIVE, NEGATIVE or IGNORED
    keys: Tensor  # (N,): identifies a row that is added again

    @classmethod
    def concatenate(cls, parts: Sequence[Examples]) -> Examples:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def cpu(self) -> Examples:
        return Examples(*(part.cpu() for part in self))

    def select_hard_examples(self, scores: Tensor, max_count: int) -> Examples:
        """Keep positives, and up to `max_count` negatives per class that violate the margin."""
        scores = scores.masked_fill(self.signs != NEGATIVE, -torch.inf)
        top = scores.topk(min(max_count, len(scores)), dim=0)
        hard = torch.zeros_like(scores, dtype=torch.bool)
        hard.scatter_(0, top.indices, top.values > _HARD_THRESHOLD)
        signs = self.signs * (hard | (self.signs == POSITIVE))
        keep = (signs != IGNORED).any(1)
        return Examples(self.features[keep].float(), signs[keep].to(torch.int8), self.keys[keep])


class HardNegativeMiner:
    """A cache of hard examples, and the SVMs that are fitted to it (Felzenszwalb et al. 2010).

    Args:
        cost: The regularization parameter C, for features scaled to `MEAN_NORM`.
        positive_weight: The factor on `cost` for positive examples.
    """

    def __init__(self, cost: float, positive_weight: float = 1.0) -> None:
        for name, value in {"cost": cost, "positive_weight": positive_weight}.items():
            if not value > 0:
                raise HeatboxError(f"the SVM's {name} must be above 0, got {value}")
        self.cost, self.positive_weight = cost, positive_weight
        self.state: dict[str, Tensor] = {}  # only tensors, so that a checkpoint can store it
        self._pending: list[Examples] = []
        self._new_negative_counts = torch.zeros(1)

    @property
    def has_pending_examples(self) -> bool:
        return bool(self._pending)

    @property
    def needs_refit(self) -> bool:
        """Whether enough new negatives have been added to refit the SVMs."""
        return bool(self._pending) and int(self._new_negative_counts.max()) > _REFIT_NEGATIVE_COUNT

    def add(self, examples: Examples) -> None:
        if len(examples.keys):
            previous = self._new_negative_counts if self._pending else 0
            self._new_negative_counts = previous + (examples.signs == NEGATIVE).sum(0)
            self._pending.append(examples)

    def fit(self) -> tuple[Tensor, Tensor]:
        """Fit, evict easy negatives, and return the weights and biases for unscaled features."""
        self._merge_pending()
        features, signs, duals = (self.state[name] for name in ("features", "signs", "duals"))
        scale = self.state.setdefault("scale", MEAN_NORM / (features.norm(dim=1).mean() + 1e-9))
        # Scaling the cost and the bias feature is equivalent to scaling every row.
        cost, bias_feature = self.cost * float(scale) ** 2, BIAS_FEATURE / float(scale)

        def fit_class(label: int) -> Tensor:
            rows = signs[:, label].nonzero()[:, 0]
            row_signs, row_duals = signs[rows, label].float(), duals[rows, label]
            if not (row_signs == POSITIVE).any():
                # Score every row on the margin, so that negatives remain when a positive is added.
                signs[rows[:-_REFIT_NEGATIVE_COUNT], label] = IGNORED
                return torch.tensor([0.0] * features.shape[1] + [-1 / bias_feature])
            costs = cost * torch.where(row_signs == POSITIVE, self.positive_weight, 1.0)
            arrays = (tensor.numpy() for tensor in (features, rows, row_signs, costs, row_duals))
            arguments: list[Any] = [*arrays, bias_feature]
            weights = torch.from_numpy(solve_dual(*arguments))
            duals[rows, label] = row_duals
            return weights

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            solution = torch.stack(list(pool.map(fit_class, range(signs.shape[1]))))
        weights, biases = solution[:, :-1], solution[:, -1] * bias_feature
        self._evict(features @ weights.T + biases)
        return LOGITS_PER_MARGIN * weights, LOGITS_PER_MARGIN * biases

    def _merge_pending(self) -> None:
        state, duals = self.state, self.state.get("duals")
        stored = (state[name] for name in ("features", "signs", "keys"))
        parts = [] if duals is None else [Examples(*stored)]
        parts, self._pending = parts + self._pending, []
        keys, inverse = torch.cat([part.keys for part in parts]).unique(return_inverse=True)
        features = torch.empty(len(keys), parts[0].features.shape[1])
        signs = torch.zeros(len(keys), parts[0].signs.shape[1], dtype=torch.int8)
        rows_by_part = inverse.split([len(part.keys) for part in parts])
        for part, rows in zip(parts, rows_by_part, strict=True):
            features[rows] = part.features
            signs[rows] = torch.where(part.signs != IGNORED, part.signs, signs[rows])
        state |= {"features": features, "signs": signs, "keys": keys}
        state["duals"] = torch.zeros(signs.shape)
        if duals is not None:
            state["duals"][rows_by_part[0]] = duals

    def _evict(self, scores: Tensor) -> None:
        state = self.state
        state["signs"][(state["signs"] == NEGATIVE) & (scores < _EASY_THRESHOLD)] = IGNORED
        hardness = scores.masked_fill(state["signs"] == IGNORED, -torch.inf).amax(1)
        max_rows = _MAX_FEATURE_BYTES // state["features"][0].nbytes
        hardest = hardness.argsort(descending=True, stable=True)[:max_rows]
        hardest = hardest[hardness[hardest].isfinite()]
        keep_mask = (state["signs"] == POSITIVE).any(1).index_fill(0, hardest, True)
        state |= {name: state[name][keep_mask] for name in ("features", "signs", "keys", "duals")}
