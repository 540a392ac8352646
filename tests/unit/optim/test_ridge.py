"""Bounding box regression, against NumPy's least squares."""

import numpy as np
import pytest
import torch

from heatbox.optim.ridge import BoxRidge


@pytest.mark.parametrize("rows", [5, 60])
def test_box_ridge_matches_least_squares(rows):
    torch.manual_seed(0)
    features, deltas = torch.randn(rows, 8).half().float(), torch.randn(rows, 4).half().float()
    ridge = BoxRidge(2, 100.0)
    ridge.add(features, deltas, torch.ones(rows, dtype=torch.long))
    weight, bias = ridge.fit(8)
    scaled = np.hstack([features * 20 / features.norm(dim=1).mean(), np.ones((rows, 1))])
    centered = np.vstack([deltas - deltas.mean(0), np.zeros((9, 4))])
    solution = np.linalg.lstsq(np.vstack([scaled, 10 * np.eye(9)]), centered)[0]
    predicted = (features @ weight.T + bias).numpy()
    np.testing.assert_allclose(
        predicted[:, 4:], scaled @ solution + deltas.mean(0).numpy(), atol=1e-4
    )
    assert not predicted[:, :4].any()
