"""The eight rotations and reflections of a square image."""

from torch import Tensor

DIHEDRAL_TRANSFORMS = [
    f"{prefix}rot{angle:03d}" for prefix in ("", "mirror_") for angle in range(0, 360, 90)
]


def apply_dihedral_transform(images: Tensor, index: int) -> Tensor:
    """Rotate the last two axes counterclockwise `index` times by 90 degrees; flip from 4 on."""
    rotated = images.rot90(index, (-2, -1)) if index else images
    return rotated.flip(-1) if index >= 4 else rotated
