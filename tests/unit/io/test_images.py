import numpy as np
import pytest
from PIL import Image

from heatbox import HeatboxError
from heatbox.io.images import decode_image
from tests.helpers.fakes import write_random_image

# The pixels that a camera stores for each EXIF orientation, as a function of the upright pixels.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def compute_mean_error(image, pixels):
    return np.abs(np.asarray(image, float) - pixels).mean()


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_decode_applies_exif_orientation(tmp_path, orientation, suffix):
    upright = np.asarray(Image.open(write_random_image(tmp_path / "upright.png", size=(100, 40))))
    exif, path = Image.Exif(), tmp_path / f"rotated.{suffix}"
    exif[274] = orientation
    Image.fromarray(STORED[orientation](upright)).save(path, exif=exif)
    for source in (path, Image.open(path)):
        image, size = decode_image(source)
        assert size == image.size == (100, 40)
        assert compute_mean_error(image, upright) < 6


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "GIF"), ("LA", "PNG")],
)
def test_decode_converts_every_mode_to_rgb(tmp_path, mode, kind):
    expected = Image.open(write_random_image(tmp_path / "plain.png")).convert(mode).convert("RGB")
    image = decode_image(write_random_image(tmp_path / "odd.JPEG", mode, format=kind)).image
    assert image.mode == "RGB"
    assert compute_mean_error(image, np.asarray(expected)) < 6


def test_decode_composites_on_white_and_scales_16_bits():
    assert (
        decode_image(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).image.getpixel((0, 0)) == (255,) * 3
    )
    assert decode_image(Image.new("I;16", (2, 2), 100 * 257)).image.getpixel((0, 0)) == (100,) * 3


def test_decode_downscales_jpeg_and_reports_original_size(tmp_path):
    image, size = decode_image(
        write_random_image(tmp_path / "large.jpg", size=(2000, 1000)), min_size=224
    )
    assert (image.size, size) == ((500, 250), (2000, 1000))


@pytest.mark.parametrize(
    "array", [np.zeros((3, 9, 9), np.uint8), np.full((9, 9, 3), 200.0), np.zeros(9)]
)
def test_decode_rejects_ambiguous_array(array):
    with pytest.raises(HeatboxError, match="image array"):
        decode_image(array)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.7])
def test_decode_error_names_truncated_file(tmp_path, suffix, fraction):
    path = write_random_image(tmp_path / f"cut.{suffix}", size=(200, 200))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(HeatboxError, match=path.name):
        decode_image(path)


def test_decode_rejects_oversized_image_from_header(tmp_path):
    path = tmp_path / "huge.ppm"
    path.write_bytes(b"P6 30000 30000 255 ")
    with pytest.raises(HeatboxError, match=r"huge\.ppm.*pixels"):
        decode_image(path)
