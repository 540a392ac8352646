"""Finds image files by extension or signature, including those that cannot be decoded."""

import mimetypes
import os
import re
import stat
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from heatbox.errors import wrap_read_errors
from heatbox.io.discovery import walk_files
from heatbox.io.images import is_image_name
from heatbox.io.output_layout import find_output_directory

_HEADER_BYTES = 132  # DICOM's signature ends here
_TIFF = rb"II[*+]\x00|MM\x00[*+]"
_DECODABLE = (
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|BM....\x00{4}|....ftypavi[fs]"
    rb"|....ftypmif1.{4,20}avif|\x00\x00\x00\x0cjP  "
)
# The extensions and the signature of each format that has no decoder.
_UNSUPPORTED_FORMATS: dict[str, tuple[str, bytes | None]] = {
    "HEIC": (".heic .heics .heif .heifs .hif", rb"....ftyp(hei[cmsx]|hev[cx]|m[is]f1)"),
    "DICOM": (".dcm .dicom .ima", rb".{128}DICM"),
    "camera raw": (
        ".3fr .arw .cr2 .cr3 .crw .dcr .dng .erf .iiq .kdc .mef .mos .mrw .nef .nrw .orf .pef "
        ".raf .raw .rw2 .rwl .sr2 .srf .srw .x3f",
        rb"II\*\x00....CR|....ftypcrx |FUJIFILMCCD|IIR[OS]\x08\x00|IIU\x00",
    ),
    "JPEG XL": (".jxl", rb"\x00\x00\x00\x0cJXL "),
    "JPEG XR": (".jxr .wdp", None),
    "OpenEXR": (".exr", rb"v/1\x01"),
    "Radiance HDR": (".hdr", rb"#\?RADIANCE"),
    "medical volume": (".mha .nii .nii.gz .nrrd", None),
    "microscopy": (".czi .lif .mrxs .nd2 .ndpi .svs", None),
    "vector": (".eps .svg .svgz", None),
    "GIMP": (".xcf", rb"gimp xcf "),
}
_FORMAT_BY_EXTENSION = {
    extension: name
    for name, (extensions, _) in _UNSUPPORTED_FORMATS.items()
    for extension in extensions.split()
}
_UNSUPPORTED_EXTENSIONS = tuple(_FORMAT_BY_EXTENSION)


def find_images(directory: Path) -> Iterator[Path]:
    """Yield the paths below `directory` for which `is_image_candidate` is true, in sorted order."""
    return filter(is_image_candidate, walk_files(directory, include_unreadable=True))


def is_image_candidate(path: Path) -> bool:
    """Return whether `path` is an image, or is unreadable and could be or contain one.

    The overlays and masks in an output directory of `predict` are not candidates.
    """
    if is_image_name(path.name):
        return find_output_directory(path) is None
    if path.name.lower().endswith(_UNSUPPORTED_EXTENSIONS) or path.is_dir():
        return True
    if path.exists() and not path.is_file():  # opening a pipe would block
        return False
    try:
        header = _read_header(path)
    except OSError:
        media_type = _load_media_types().guess_file_type(path)[0]
        return media_type is None or media_type.startswith("image/")
    return _matches(_DECODABLE, header) or _matches(_TIFF, header) or bool(_identify_format(header))


def validate_image_file(path: Path) -> None:
    """Raise `HeatboxError`, with the cause, if `path` is unreadable or in an unsupported format."""
    with wrap_read_errors(path):
        if stat.S_ISDIR(mode := _read_mode(path)):
            os.listdir(path)  # raises the error that kept `walk_files` out
        if not stat.S_ISREG(mode):
            raise ValueError("it is not a regular file")
        if _matches(_DECODABLE, header := _read_header(path)):
            return
        # Most raw files are TIFF containers, of which Pillow would decode only the thumbnail.
        extensions = filter(path.name.lower().endswith, _UNSUPPORTED_EXTENSIONS)
        if name := _identify_format(header) or _FORMAT_BY_EXTENSION.get(next(extensions, "")):
            raise ValueError(f"{name} files are not supported: convert it to PNG or JPEG")


def _read_mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except FileNotFoundError:
        if path.is_symlink():
            raise ValueError(f"it is a broken symbolic link to {path.readlink()}") from None
        raise


def _read_header(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file.read(_HEADER_BYTES)


def _matches(signature: bytes | None, header: bytes) -> bool:
    return signature is not None and re.match(signature, header, re.DOTALL) is not None


def _identify_format(header: bytes) -> str | None:
    """Return the name of the unsupported format whose signature `header` has, if any."""
    formats = _UNSUPPORTED_FORMATS.items()
    return next((name for name, (_, signature) in formats if _matches(signature, header)), None)


@cache
def _load_media_types() -> mimetypes.MimeTypes:
    """Return Python's built-in table, which does not depend on the system's."""
    return mimetypes.MimeTypes()
