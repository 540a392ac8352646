"""Weakly supervised object localization: bounding boxes from image-level labels."""

import os
from typing import TYPE_CHECKING

from heatbox.errors import HeatboxError

if TYPE_CHECKING:
    from heatbox.inference.predictor import Predictor
    from heatbox.inference.support_set import Support

__all__ = ["HeatboxError", "load"]

# These libraries send telemetry unless it is disabled before they are imported.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

# Without its telemetry request, the hub client opens its first connection under these timeouts,
# which overflow above 2**31 milliseconds.
_MAX_HUB_TIMEOUT_SECONDS = 2_000_000
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if os.environ.get(_name, "").isdecimal():
        os.environ[_name] = str(min(int(os.environ[_name]), _MAX_HUB_TIMEOUT_SECONDS))


def load(
    model: str | os.PathLike[str],
    device: str | None = None,
    *,
    support: Support | None = None,
    attributes: str | os.PathLike[str] | None = None,
    question: str | None = None,
) -> Predictor:
    """Return a predictor for a run directory, a checkpoint file or a pretrained classifier's name.

    Args:
        device: A torch device name. The default is CUDA if it is available.
        support: For a few-shot model: a directory with one subdirectory of examples per class, or
            a dict from class names to images.
        attributes: For a zero-shot model: an attribute table that replaces its classes.
        question: For a VQA model: the question to answer for each image.

    Raises:
        HeatboxError: `model` cannot be loaded, or an argument does not apply to it.
    """
    from heatbox.checkpoint.factory import load_network  # keeps `heatbox --help` free of torch
    from heatbox.inference.predictor import Predictor

    return Predictor(load_network(model), device, support, attributes, question)
