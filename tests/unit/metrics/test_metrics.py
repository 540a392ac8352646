import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from heatbox.maps import PAPER_RULE, THRESHOLDS, BoxRule, Heatmap
from heatbox.metrics import BoxAccuracy, LabelAveragePrecision, PixelAveragePrecision, Scoreboard
from heatbox.protocol.box_accuracy import select_threshold
from heatbox.protocol.contours import find_contour_boxes
from heatbox.records import Batch, Classes, GroundTruth, Instance, Prediction, Sample
from tests.helpers import oracles


def create_map(*rectangles):
    scores = np.zeros((224, 224))
    for (x0, y0, x1, y1), value in rectangles:
        scores[y0:y1, x0:x1] = value
    return scores


def compute_box_metrics(maps, ground_truths, ranks=None, relative_to="range"):
    metric = BoxAccuracy(relative_to)
    metric.update([Heatmap(scores) for scores in maps], ground_truths, ranks)
    return metric.compute()


def assert_contours_match(levels, thresholds):
    contours = find_contour_boxes(levels)
    for threshold in thresholds:
        largest, all_boxes = oracles.find_contour_boxes(levels, threshold)
        rows = contours[contours[:, 0] == threshold]
        assert sorted(map(tuple, rows[:, 1:5].tolist())) == sorted(all_boxes)
        assert rows[rows[:, 5] == 1, 1:5].tolist() == [list(largest)]


@settings(max_examples=400)
@given(
    arrays(
        np.uint8,
        array_shapes(min_dims=2, max_dims=2, max_side=12),
        elements=st.sampled_from([0, 1, 2, 254, 255]),
        fill=st.nothing(),
    )
)
def test_contours_match_opencv_on_small_maps_with_ties(levels):
    assert_contours_match(levels, (0, 1, 2, 253, 254))


@pytest.mark.parametrize("resolution", [3, 14, 40, 96])
def test_contours_match_opencv_at_every_threshold(resolution):
    coarse = np.random.default_rng(resolution).integers(
        0, 256, (resolution, resolution), dtype=np.uint8
    )
    assert_contours_match(cv2.resize(coarse, (96, 96), interpolation=cv2.INTER_CUBIC), range(255))


def test_max_box_acc_matches_reference_implementation():
    rng = np.random.default_rng(0)
    maps = [
        Heatmap.from_raw(rng.random((4, 4)) ** 3).scores * peak for peak in (1, 1, 0.4, 1, 0, 1)
    ]
    nearby_boxes = [
        oracles.find_contour_boxes(scores * 255, rng.integers(20, 200))[0] for scores in maps
    ]
    ground_truths = [[np.add(box, (9, 9, 20, 20)), (0, 0, 60, 90)] for box in nearby_boxes]
    scores = compute_box_metrics(maps, ground_truths)
    expected = oracles.compute_max_box_accuracies(maps, ground_truths)
    assert 0 < expected[0] < 1
    assert (scores["max_box_acc"].item(), scores["max_box_acc_v2"].item()) == pytest.approx(
        expected
    )


def test_max_box_acc_uses_one_threshold_for_all_images():
    large, small = (20, 20, 200, 200), (90, 90, 130, 130)
    correct_at_low, correct_at_high = (
        create_map((large, 0.3), (small, 1)),
        create_map((large, 0.7), (small, 1)),
    )
    assert (
        compute_box_metrics([correct_at_low, correct_at_high], [[large], [small]])["max_box_acc"]
        == 0.5
    )


def test_max_box_acc_uses_largest_contour_and_v2_any_contour():
    scores = compute_box_metrics(
        [create_map(((0, 0, 100, 100), 1), ((150, 150, 200, 200), 1))], [[(150, 150, 200, 200)]]
    )
    assert (scores["max_box_acc"], scores["max_box_acc_v2"]) == (0, 1)


def test_max_box_acc_accepts_any_ground_truth_box():
    box = (150, 150, 200, 200)
    assert compute_box_metrics([create_map((box, 1))], [[(0, 0, 50, 50), box]])["max_box_acc"] == 1


def test_top_k_loc_requires_correct_class():
    box = (50, 50, 150, 150)
    scores = compute_box_metrics([create_map((box, 1))] * 4, [[box]] * 4, [0, 2, 4, 5])
    names = ("gt_known_loc", "top1_loc", "top5_loc", "top5_loc_heuristic")
    assert [scores[name][200].item() for name in names] == [1, 0.25, 0.75, 0.5]


@pytest.mark.parametrize(
    ("rank", "tight_hits", "loose_hits"), [(0, 1, 1), (1, 1, 1), (2, 0, 1), (3, 0, 0)]
)
def test_top5_heuristic_uses_tight_and_loose_boxes(rank, tight_hits, loose_hits):
    loose, default, tight = (0, 0, 220, 220), (60, 60, 160, 160), (90, 90, 130, 130)
    scores = create_map((loose, 0.15), (default, 0.3), (tight, 1))
    for box, hits in ((tight, tight_hits), (loose, loose_hits), (default, 0)):
        assert compute_box_metrics([scores], [[box]], [rank])["top5_loc_heuristic"][200] == hits


def test_paper_rule_is_relative_to_peak():
    raw = create_map(((0, 0, 224, 224), -9), ((20, 20, 200, 200), 0.1), ((90, 90, 130, 130), 1))
    heatmap = Heatmap.from_raw(raw)
    assert heatmap.box(PAPER_RULE) == (90, 90, 130, 130)
    assert heatmap.box(BoxRule(0.2), (448, 112)) == (40, 10, 400, 100)
    metric = BoxAccuracy("peak")
    metric.update([heatmap], [[(90, 90, 130, 130)]])
    assert metric.compute()["gt_known_loc"][PAPER_RULE.step] == 1


@pytest.mark.parametrize("value", [0.0, -3.0, 7.0, np.nan, np.inf])
def test_constant_or_non_finite_map_gives_full_image_box(value):
    heatmap = Heatmap.from_raw(np.full((7, 7), value))
    assert not heatmap.scores.any()
    assert heatmap.box(PAPER_RULE, (50, 30)) == (0, 0, 50, 30)


def test_negative_map_keeps_its_peak():
    heatmap = Heatmap.from_raw(create_map(((10, 20, 60, 90), 1)) - 5)
    assert heatmap.box(PAPER_RULE) == (10, 20, 60, 90)


def test_threshold_selection_ignores_outliers():
    curve = torch.tensor(0.8 - (THRESHOLDS - 0.3) ** 2)
    curve[700] = 0.9
    assert select_threshold(curve) == pytest.approx(0.3, abs=0.005)


@pytest.mark.parametrize("steps", [255, 1000])
def test_pixel_ap_matches_threshold_sweep(steps):
    rng = np.random.default_rng(steps)
    scores = rng.integers(0, steps + 1, (2, 224, 224)) / steps
    foreground, ignored = rng.random(scores.shape) < scores, rng.random(scores.shape) < 0.3
    metric = PixelAveragePrecision()
    metric.update([Heatmap(image_scores) for image_scores in scores], foreground, ignored)
    valid_mask = foreground | ~ignored
    expected = oracles.compute_average_precision(
        scores[valid_mask], foreground[valid_mask], [*np.arange(0, 1, 0.001), 1]
    )
    assert metric.compute().item() == pytest.approx(expected, abs=1e-12)


def test_metric_state_has_constant_size():
    heatmap, mask = Heatmap(create_map(((9, 9, 99, 99), 1))), np.ones((224, 224), bool)
    for metric, ground_truth in (
        (BoxAccuracy(), [[[(0, 0, 9, 9)]]]),
        (PixelAveragePrecision(), [[mask], [mask]]),
    ):
        before = [state.shape for state in metric.metric_state.values()]
        for _ in range(3):
            metric.update([heatmap], *ground_truth)
        assert [state.shape for state in metric.metric_state.values()] == before


@given(st.integers(0, 1000), st.sampled_from([0.1, 1, 100]))
def test_label_ap_skips_ignored_labels_and_empty_classes(seed, scale):
    rng = np.random.default_rng(seed)
    logits = (rng.normal(size=(20, 3)).round(1) * scale).astype(np.float32)
    targets = rng.integers(-1, 2, (20, 3))
    targets[0, :2], targets[:, 2] = 1, 0
    metric = LabelAveragePrecision(3)
    for rows in (slice(0, 7), slice(7, 20)):
        metric.update(torch.tensor(logits[rows]), torch.tensor(targets[rows]))
    labeled_rows = [
        (logits[targets[:, c] >= 0, c], targets[targets[:, c] >= 0, c]) for c in range(2)
    ]
    expected = [
        oracles.compute_average_precision(scores, ground_truth, set(scores))
        for scores, ground_truth in labeled_rows
    ]
    assert metric.compute().tolist() == pytest.approx([*expected, np.nan], nan_ok=True, abs=1e-6)


def compute_scoreboard_metrics(logits, maps, samples, multilabel):
    classes = Classes(*[tuple("abcdefg"[: logits.shape[1]])] * 2, multilabel)
    targets = torch.tensor([[c in s.labels for c in range(len(classes))] for s in samples]).char()
    scoreboard = Scoreboard(classes, "range")
    ground_truths = [GroundTruth(n, sample, (448, 448), None) for n, sample in enumerate(samples)]
    scoreboard.update(
        Prediction(logits, maps, BoxRule(0.5), multilabel),
        Batch(targets, ground_truths=ground_truths),
    )
    return scoreboard.compute().get_metrics(BoxRule(0.5))


def test_scoreboard_breaks_ties_by_class_order_and_omits_box_metrics():
    samples = [Sample("", "", (label,)) for label in (0, 1, 4, 6)]
    scores = compute_scoreboard_metrics(
        torch.zeros(4, 7), torch.zeros(4, 7, 2, 2), samples, multilabel=False
    )
    assert scores == {"top1": 0.25, "top5": 0.75}


def test_scoreboard_scores_each_present_class_against_its_boxes():
    left, right = (0, 0, 100, 100), (120, 120, 220, 220)
    maps = torch.tensor(np.array([[create_map((left, 1))] * 3]))
    instances = tuple(
        Instance(c, tuple(2 * v for v in box)) for c, box in ((0, left), (0, right), (1, right))
    )
    sample = Sample("", "", (0, 1), instances=instances)
    scores = compute_scoreboard_metrics(torch.zeros(1, 3), maps, [sample], multilabel=True)
    assert (scores["gt_known_loc"], scores["centre_max_box_acc"]) == (0.5, 0)


@given(
    st.lists(st.tuples(st.integers(-4, 4), st.sampled_from([-1, 0, 1])), min_size=1, max_size=12)
)
def test_class_threshold_maximizes_matthews_correlation(rows):
    metric = LabelAveragePrecision(1)
    metric.update(*torch.tensor(rows).T[..., None])
    logits, targets = np.array([row for row in rows if row[1] >= 0]).reshape(-1, 2).T

    def compute_correlation(predicted):
        is_defined = len(set(predicted)) == len(set(targets)) == 2
        return np.corrcoef(predicted, targets)[0, 1] if is_defined else 0

    expected = max((compute_correlation(logits > logit) for logit in logits), default=0)
    threshold = metric.select_threshold()
    actual = compute_correlation(1 / (1 + np.exp(-logits)) > threshold) if threshold else 0
    assert actual == pytest.approx(expected, abs=1e-9)
