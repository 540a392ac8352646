"""Builders of bounding boxes and detections."""

import numpy as np
from hypothesis import strategies as st

from heatbox.records import Detections

SEEDS = st.integers(0, 10_000)


def sample_boxes(rng, count, side=12):
    starts = rng.integers(0, side, (count, 2))
    return np.hstack([starts, starts + rng.integers(1, side, (count, 2))]).astype(float)


def make_detections(*rows):
    """Build detections from (box, score, label) rows."""
    corners, scores, labels = zip(*rows, strict=True) if rows else ([], [], [])
    return Detections(np.reshape(corners, (-1, 4)), np.array(scores), np.array(labels, int))
