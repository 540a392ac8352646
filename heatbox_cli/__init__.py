"""The `heatbox` command line."""
