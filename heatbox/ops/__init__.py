"""Tensor operations on boxes, proposals and heatmaps."""
