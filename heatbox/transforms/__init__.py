"""Image augmentation and normalization."""
