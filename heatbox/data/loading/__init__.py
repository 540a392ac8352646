"""PyTorch datasets and batch samplers."""
