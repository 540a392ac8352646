"""Callbacks for checkpoints, logging, visualization and export. None depends on the method."""

from callbacks.checkpoints import AtomicCheckpointIO, CheckpointWriter
from callbacks.detection_writer import DetectionWriter
from callbacks.history import HistoryWriter
from callbacks.map_writer import MapWriter
from callbacks.progress import MetricProgressBar
from callbacks.report import ReportLogger
from callbacks.training_monitor import TrainingMonitor
from callbacks.visualization import VisualizationLogger

__all__ = [
    "AtomicCheckpointIO",
    "CheckpointWriter",
    "DetectionWriter",
    "HistoryWriter",
    "MapWriter",
    "MetricProgressBar",
    "ReportLogger",
    "TrainingMonitor",
    "VisualizationLogger",
]
