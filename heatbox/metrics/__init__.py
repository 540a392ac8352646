"""Exact localization and classification metrics, as torchmetrics."""

from heatbox.metrics.box_accuracy import BoxAccuracy
from heatbox.metrics.classification import LabelAveragePrecision, TopKAccuracy
from heatbox.metrics.localization import Scoreboard
from heatbox.metrics.pixel_ap import PixelAveragePrecision

__all__ = [
    "BoxAccuracy",
    "LabelAveragePrecision",
    "PixelAveragePrecision",
    "Scoreboard",
    "TopKAccuracy",
]
