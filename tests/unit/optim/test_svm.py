"""The SVM solver and hard negative mining."""

import numpy as np
import pytest
import torch
from scipy import optimize

from heatbox.optim import svm


def make_svm_examples(rows):
    torch.manual_seed(0)
    labels = torch.arange(rows).clamp(max=40) // 20  # 20 of class 0, 20 of class 1, none of 2
    features = torch.randn(rows, 6) + 3 * torch.eye(6)[labels] * (labels < 2)[:, None]
    features *= svm.MEAN_NORM / features.norm(dim=1).mean()
    return svm.Examples(
        features,
        svm.to_svm_labels(torch.eye(3)[labels] * torch.tensor([1, 1, 0])),
        torch.arange(rows),
    )


def compute_objective(examples, label, weight, bias, cost):
    signs, scale = examples.signs[:, label].float(), svm.LOGITS_PER_MARGIN
    hinges = (1 - signs * (examples.features @ weight[label] + bias[label]) / scale).relu()
    size = (weight[label] / scale).square().sum() + (bias[label] / scale / 10) ** 2
    return float(size / 2 + cost * (hinges * (1 + (signs > 0))).sum())


def test_svm_reaches_dual_optimum():
    examples, miner = make_svm_examples(120), svm.HardNegativeMiner(0.01, positive_weight=2)
    miner.add(examples)
    weight, bias = miner.fit()
    signs = examples.signs[:, 0].numpy()
    rows = np.hstack([examples.features, np.full((120, 1), 10.0)]) * signs[:, None]
    dual = optimize.minimize(
        lambda a: (np.square(a @ rows).sum() / 2 - a.sum(), rows @ (a @ rows) - 1),
        np.zeros(120),
        jac=True,
        bounds=[(0, 0.01 * (1 + (sign > 0))) for sign in signs],
        tol=1e-13,
    )
    assert compute_objective(examples, 0, weight, bias, 0.01) == pytest.approx(-dual.fun, rel=0.02)
    assert (examples.features @ weight[2] + bias[2]).sigmoid().max() < 0.05


def test_mining_converges_to_full_svm_with_small_cache():
    examples = make_svm_examples(3000)
    full_miner, miner = svm.HardNegativeMiner(0.01, 2), svm.HardNegativeMiner(0.01, 2)
    full_miner.add(examples)
    miner.state["scale"] = torch.tensor(1.0)
    weight, bias = torch.zeros(3, 6), torch.zeros(3)
    for part in [*torch.arange(3000).split(300)] * 4:
        subset = svm.Examples(*(column[part] for column in examples))
        margins = (subset.features @ weight.T + bias) / svm.LOGITS_PER_MARGIN
        miner.add(subset.select_hard_examples(margins, 128))
        weight, bias = miner.fit() if miner.has_pending_examples else (weight, bias)
    expected = compute_objective(examples, 0, *full_miner.fit(), 0.01)
    assert compute_objective(examples, 0, weight, bias, 0.01) == pytest.approx(expected, rel=0.03)
    assert miner.state["signs"][:, 0].count_nonzero() < 300


def test_mining_retains_negatives_until_first_positive():
    examples, miner = make_svm_examples(3000), svm.HardNegativeMiner(0.01)
    weight, bias = torch.zeros(3, 6), torch.zeros(3)
    for part in torch.arange(3000).flip(0).split([2500, 460, 40]):
        subset = svm.Examples(*(column[part] for column in examples))
        margins = (subset.features @ weight.T + bias) / svm.LOGITS_PER_MARGIN
        miner.add(subset.select_hard_examples(margins, 9999))
        weight, bias = miner.fit()
    assert (examples.features[40:] @ weight[0] + bias[0] > 0).sum() < 30
