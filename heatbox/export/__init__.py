"""Batch prediction on files and directories, written to an output directory."""

from heatbox.export.inputs import Inputs
from heatbox.export.writer import Exported, export

__all__ = ["Exported", "Inputs", "export"]
