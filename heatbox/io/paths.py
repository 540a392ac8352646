"""Paths within a run directory."""

BEST_CHECKPOINT = "checkpoints/best.ckpt"
LAST_CHECKPOINT = "checkpoints/last.ckpt"
CURVES_FILE = "curves.json"
