import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from heatbox.data.synthetic.shapes import sample_shapes
from heatbox.maps import ShapeMap
from heatbox.networks.layers.shape_heads import MomentHead, PooledHead
from heatbox.networks.mask_generators import (
    AnalyticGenerator,
    ArctanGenerator,
    LearnedGenerator,
    compute_level_set,
)
from heatbox.protocol.box_accuracy import compute_max_box_accuracies, count_hits
from heatbox.shapes import Shape

KINDS = ("rectangle", "rotated_rectangle", "rotated_ellipse")


@st.composite
def shapes(draw):
    kind, seed = draw(st.sampled_from(KINDS)), draw(st.integers(0, 10_000))
    return Shape(kind, *sample_shapes(kind, 1, np.random.default_rng(seed))[0].tolist())


def rasterize(shape, side):
    """Return the mask of pixel centers inside `shape`, by inverse rotation in the complex plane."""
    y, x = (np.indices((side, side)) + 0.5) / side
    local = (x - shape.x + 1j * (y - shape.y)) * np.exp(-1j * shape.angle)
    along, across = abs(local.real) * 2 / shape.width, abs(local.imag) * 2 / shape.height
    return (np.hypot if shape.kind == "rotated_ellipse" else np.maximum)(along, across) < 1


def get_coefficients(shape):
    return torch.tensor([shape[1:]])


@given(shapes())
def test_shape_box_matches_raster_and_outline(shape):
    rows, columns = np.nonzero(rasterize(shape, 500))
    box = shape.box((500, 500))
    assert box == pytest.approx(
        (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), abs=2
    )
    outline = shape.compute_outline((1000, 500))
    assert shape.box((1000, 500)) == pytest.approx([*outline.min(0), *outline.max(0)], abs=1)


@given(shapes())
def test_mask_generators_match_raster(shape):
    inside, values = rasterize(shape, 224), get_coefficients(shape)
    masks = [
        compute_level_set(shape.kind, values, 224) < 0,
        ArctanGenerator(shape.kind)(values, 224) > 0.5,
        AnalyticGenerator(shape.kind, 1e-4)(values, 224) > 0.5,
    ]
    assert all((mask[0, 0].numpy() != inside).sum() <= 4 for mask in masks)
    smaller, larger = (
        rasterize(shape._replace(width=shape.width + delta, height=shape.height + delta), 224)
        for delta in (-0.9 / 224, 0.9 / 224)
    )
    filled = ShapeMap(shape).scores > 0
    assert (smaller <= filled).all()
    assert (filled <= larger).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [0.0, 1e-12, 1e-4, 0.01])
def test_tiny_shapes_have_empty_masks_and_finite_gradients(kind, size):
    for generator in (AnalyticGenerator(kind, 0.02), ArctanGenerator(kind)):
        values = torch.tensor([[0.5 + 1 / 64, 0.5 + 1 / 64, size, size, 0.3]], requires_grad=True)
        mask = generator(values, 32)  # the shape is centered on a pixel
        mask.sum().backward()
        assert 0 <= mask.min() <= mask.mean() < 0.01
        assert values.grad.abs().max() < 1e3


@pytest.mark.parametrize("kind", KINDS)
def test_analytic_generator_gradients_match_finite_differences(kind):
    generator, values = AnalyticGenerator(kind, 0.05), torch.tensor([[0.4, 0.55, 0.5, 0.3, 0.4]])
    weights = torch.linspace(0, 1, 48)[:, None] ** 2 * torch.linspace(0, 1, 48)
    steps = 1e-3 * torch.eye(5)
    change = (generator(values + steps, 48) - generator(values - steps, 48)) * weights
    (generator(values.requires_grad_(), 48) * weights).sum().backward()
    torch.testing.assert_close(values.grad[0], change.sum((1, 2, 3)) / 2e-3, rtol=0.01, atol=0.05)


def test_learned_generator_matches_unfused_layers():
    torch.manual_seed(0)
    generator, activations = LearnedGenerator("rotated_ellipse", (2, 4, 4, 3)), []
    generator.body.register_forward_hook(
        lambda _, inputs, output: activations.extend([*inputs, output])
    )
    masks = generator(torch.rand(3, 5))
    assert activations[0].shape[2:] == (12, 12)
    torch.testing.assert_close(
        masks, generator.last(interpolate(activations[1], scale_factor=2)).sigmoid()
    )


@pytest.mark.parametrize(
    "shape",
    [
        Shape("rectangle", 0.3, 0.6, 0.4, 0.2, 0),
        Shape("rotated_rectangle", 0.5, 0.45, 0.6, 0.2, 0.4),
        Shape("rotated_ellipse", 0.6, 0.5, 0.25, 0.7, -0.3),
    ],
)
def test_moment_head_recovers_shape_from_features(shape):
    inside = torch.tensor(rasterize(shape, 64)).float()
    head = MomentHead(2, shape.kind, selectivity=1.6)
    head.linear.weight.data = torch.tensor([[9.0, -9.0]])
    predicted = head(torch.stack([inside, 1 - inside])[None])[0].tolist()
    assert predicted == pytest.approx(shape[1:], abs=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_shape_heads_have_valid_initial_outputs(kind):
    features = torch.randn(2, 8, 5, 5)
    head = MomentHead(8, kind, 1.2)
    initial = head(features)
    initial.sum().backward()
    assert Shape(kind, *initial[0].tolist()).box((1, 1)) == pytest.approx((0, 0, 1, 1), abs=1e-5)
    assert 0 < head.linear.weight.grad.abs().max() < 100
    angles = PooledHead(8, kind)(features * 100)[:, 4]
    assert angles.abs().max() <= (0 if kind == "rectangle" else math.pi / 2 + 1e-6)


def test_shape_map_is_scored_by_its_box_at_every_threshold():
    diamond = ShapeMap(Shape("rotated_rectangle", 0.5, 0.5, 0.7, 0.02, math.pi / 4))
    hits = count_hits([diamond, diamond], [[(55, 55, 169, 169)], [(0, 0, 223, 223)]])
    assert (hits[0] == 1).all()
    assert compute_max_box_accuracies(hits, 2) == {"max_box_acc": 0.5, "max_box_acc_v2": 0.5}
