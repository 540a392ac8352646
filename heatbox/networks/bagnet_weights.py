"""Downloading and reading the BagNet authors' ImageNet checkpoints."""

from http.client import HTTPException
from pathlib import Path

from torch import Tensor
from torch.hub import download_url_to_file

from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.cache import get_or_build_path
from heatbox.io.legacy_weights import load_weights
from heatbox.networks.bagnet_backbone import PatchSize

NAMES: dict[str, PatchSize] = {"bagnet9": 9, "bagnet17": 17, "bagnet33": 33}
WEIGHTS_URL = (
    "https://bitbucket.org/wielandbrendel/bag-of-feature-pretrained-models/raw/"
    "249e8fa82c0913623a807d9d35eeab9da7dcc2a8/"
)
_FILES = {
    9: "bagnet8-34f4ccd2.pth.tar",
    17: "bagnet16-105524de.pth.tar",
    33: "bagnet32-2ddd53ed.pth.tar",
}


def download_weights(patch: PatchSize) -> Path:
    url = WEIGHTS_URL + _FILES[patch]

    def download(temporary_path: Path) -> None:
        with wrap_read_errors(url, HTTPException):
            download_url_to_file(url, str(temporary_path))
        read_released_weights(temporary_path, url)  # rejects an error page before it is cached

    try:
        return get_or_build_path("downloads", url, download)
    except HeatboxError as error:
        raise HeatboxError(f"{error}. If you have {_FILES[patch]}, specify its path.") from error


def read_released_weights(path: Path, name: object = None) -> tuple[dict[str, Tensor], PatchSize]:
    """Return a checkpoint's state dict, and the patch size that its kernel sizes imply."""
    with wrap_read_errors(path), path.open("rb") as file:
        try:
            state = load_weights(file)
            kernel3, kernel4 = (state[f"layer{n}.0.conv2.weight"].shape[-1] for n in (3, 4))
            is_bagnet = state["conv1.weight"].shape[-1] == 1 and "fc.weight" in state
        except Exception:  # a corrupt file can raise almost any exception
            is_bagnet = False
    if not is_bagnet:
        raise HeatboxError(f"{name or path} is not a heatbox checkpoint or a BagNet's weights")
    return state, 33 if kernel4 > 1 else 17 if kernel3 > 1 else 9
