"""Image decoding: any format that Pillow opens becomes 8-bit RGB with EXIF orientation applied."""

import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.readers import read_bytes

Pixels = NDArray[np.uint8]
ImageSource = str | os.PathLike[str] | Image.Image | NDArray[Any]

MAX_PIXELS = 250_000_000
# Pillow's default limit would reject the 200-megapixel photos of current phones.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
_DECODER_ERRORS = Exception  # each of Pillow's decoders has its own exception types


class DecodedImage(NamedTuple):
    image: Image.Image  # may be smaller than `size`
    size: tuple[int, int]  # width and height of the original, after EXIF orientation


@dataclass(frozen=True)
class Preprocessing:
    """Resizes an image to a square without cropping, so that heatmaps cover the whole image."""

    size: int
    interpolation: str = "bicubic"

    @property
    def min_decode_size(self) -> int:
        """The minimum side length at which an image may be decoded."""
        return self.size

    def resize(self, image: Image.Image) -> Pixels:
        resample = Image.Resampling[self.interpolation.upper()]
        return np.array(image.resize((self.size, self.size), resample))


@cache
def _get_image_extensions() -> frozenset[str]:
    formats = Image.registered_extensions()
    readable = {suffix for suffix, name in formats.items() if name in Image.OPEN}
    # Pillow identifies these formats, but they are not images or need an external decoder.
    return frozenset(readable - {".bufr", ".eps", ".grib", ".h5", ".hdf", ".mpeg", ".mpg", ".ps"})


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and name[name.rfind(".") :].lower() in _get_image_extensions()


def is_single_image(images: object) -> bool:
    return isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 4) != 4


def to_image_iterable(images: Any) -> Iterable[ImageSource]:
    return [images] if is_single_image(images) else images


def open_image(path: str | os.PathLike[str], content: bytes | None = None) -> Image.Image:
    """Parse the header of the image in `content`, or in `path` if `content` is `None`."""
    return _parse_header(io.BytesIO(read_bytes(path) if content is None else content), path)


def read_image_sizes(path: str | os.PathLike[str]) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return (width, height) before and after EXIF orientation, reading as little as possible."""
    with wrap_read_errors(path), open(path, "rb") as file:
        image = _parse_header(file, path)
        return image.size, get_oriented_size(image, path)


def _parse_header(file: IO[bytes], name: object) -> Image.Image:
    with wrap_read_errors(name, _DECODER_ERRORS):
        try:
            image = Image.open(file)
        except UnidentifiedImageError:
            raise ValueError("it is not an image in a format that Pillow supports") from None
        if image.format == "EPS":  # Pillow would execute it with Ghostscript, whatever its name
            raise ValueError("it is a PostScript program, not an image")
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width}x{image.height} exceeds {MAX_PIXELS:,} pixels")
    return image


def get_oriented_size(
    image: Image.Image, name: object, ignore_exif: bool = False
) -> tuple[int, int]:
    if ignore_exif or image.format == "TIFF":  # Pillow orients TIFF files itself
        return image.size
    with wrap_read_errors(name, _DECODER_ERRORS):
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if is_transposed else image.size


def decode_image(
    source: ImageSource,
    min_size: int | None = None,
    *,
    content: bytes | None = None,
    ignore_exif: bool = False,
) -> DecodedImage:
    """Decode `source`, or raise `HeatboxError`. A JPEG may be downscaled to `min_size` per side."""
    name: object = "the image"
    if isinstance(source, str | os.PathLike):
        name, image = source, open_image(source, content)
    else:
        image = source if isinstance(source, Image.Image) else _convert_array(np.asarray(source))
    size = get_oriented_size(image, name, ignore_exif)
    with wrap_read_errors(name, _DECODER_ERRORS):
        if image is source:
            image = image.copy()
        elif min_size:
            image.draft(None, (min_size, min_size))
        image.load()
        if not ignore_exif:
            ImageOps.exif_transpose(image, in_place=True)
        return DecodedImage(_convert_to_rgb(image), size)


def load_thumbnail(path: str, ignore_exif: bool, side: int) -> Image.Image:
    """Return the image at `path`, resized to `side` by `side` pixels."""
    return decode_image(path, side, ignore_exif=ignore_exif).image.resize((side, side))


def read_single_channel(path: str | os.PathLike[str]) -> NDArray[Any]:
    """Return the `(H, W)` values of a single-channel image, such as a mask's palette indices."""
    image = open_image(path)
    with wrap_read_errors(path, _DECODER_ERRORS):
        if len(image.getbands()) == 1:
            return np.asarray(image)
        rgb = np.asarray(image.convert("RGB"))
        if (rgb != rgb[..., :1]).any():
            raise ValueError(f"expected a single-channel image, got color in mode {image.mode}")
        return rgb[..., 0]


def _convert_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_valid = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))
    if is_valid and array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if not is_valid or array.dtype != np.uint8:
        raise HeatboxError(
            "an image array must have shape (H, W), (H, W, 3) or (H, W, 4), and be uint8 or float "
            f"in [0, 1], got {array.shape} {array.dtype}"
        )
    return Image.fromarray(array)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip high bit depths to 255, which makes the image white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        low, high = (0, 65535) if image.mode.startswith("I;16") else (values.min(), values.max())
        gray = (values - low) * (255 / (high - low or 1))
        image = Image.fromarray(gray.round().astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
