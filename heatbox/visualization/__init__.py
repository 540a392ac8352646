"""Drawing heatmaps, bounding boxes and episodes."""
