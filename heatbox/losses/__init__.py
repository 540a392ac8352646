"""Loss functions."""

from heatbox.losses.classification import label_loss

__all__ = ["label_loss"]
