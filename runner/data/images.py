"""Read image files as 8-bit RGB pixels, turned upright as their EXIF orientation says."""

import warnings
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from runner import InputError

Pixels = NDArray[np.uint8]
"""Shape (height, width, 3)."""
Sizes = NDArray[np.int64]
"""Shape (images, 2): widths and heights."""

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
SUFFIXES = (*JPEG_SUFFIXES, ".png", ".bmp", ".webp", ".tif", ".tiff")
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF")  # found from a file's content, not its suffix
MAX_PIXELS = 80_000_000
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError)  # Pillow raises each of these for damaged files


class Header(NamedTuple):
    """What an image file says of itself without being decoded."""

    size: tuple[int, int]  # width and height of what `read_image` returns
    orientation: int  # the EXIF value, 1 to 8; from 5 on, width and height are stored swapped


def read_header(path: Path) -> Header:
    """Read the size and orientation of the image at `path`. A damaged file raises one of `UNREADABLE`."""
    with path.open("rb") as file, _open(file) as image:
        orientation = _orientation(image)
        return Header((image.height, image.width) if orientation >= 5 else image.size, orientation)


def read_image(path: Path, reduction: int = 1) -> Pixels:
    """Decode the image at `path`, with its sides divided by `reduction` and rounded up.

    A JPEG is decoded directly at the smaller size, which is faster. A damaged file raises `InputError`.
    """
    try:
        with path.open("rb") as file, _open(file) as opened:
            needs_transpose = _orientation(opened) != 1
            image = opened if reduction == 1 else _reduced(opened, reduction)
            if needs_transpose:
                ImageOps.exif_transpose(image, in_place=True)
            return _rgb(image)
    except UNREADABLE as error:
        raise InputError(f"Cannot read the image {path}: {error}. Replace it, or leave it out.") from error


def _open(file: BinaryIO) -> Image.Image:
    """Open an image without decoding it, and refuse one that is too large or has float pixels.

    It takes an open file because, given a path, Pillow maps an uncompressed TIFF into memory and garbles a rotated one.
    """
    too_large = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=PILLOW_FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(PILLOW_FORMATS)}") from None
    if image.width * image.height > MAX_PIXELS or image.mode == "F":
        raise ValueError("its pixels are floats, which have no fixed range" if image.mode == "F" else too_large)
    return image


def _reduced(image: Image.Image, reduction: int) -> Image.Image:
    """Shrink an image by `reduction`. The result is not yet turned upright, and keeps its EXIF data for that."""
    size = -(-image.width // reduction), -(-image.height // reduction)
    if (drafted := image.draft(None, (max(image.width // reduction, 1), max(image.height // reduction, 1)))) is None:
        smaller = Image.fromarray(_rgb(image)).resize(size, Image.Resampling.LANCZOS)  # not really a JPEG
        smaller.info = image.info
        return smaller
    # Where a side does not divide, the last pixel reaches past the image's edge, which would move every label.
    box = drafted[1]
    return image if box[2:] == size else image.resize(size, Image.Resampling.LANCZOS, box)


def _rgb(image: Image.Image) -> Pixels:
    if image.mode.startswith("I"):  # `convert` would clip these at 255
        grey = np.asarray(image)
        if grey.min() < 0 or grey.max() > 0xFFFF:
            raise ValueError("its pixels do not fit 16 bits")
        return np.repeat((grey >> 8).astype(np.uint8)[..., None], 3, axis=2)
    image.info.pop("transparency", None)  # dropped like an alpha channel, and Pillow would warn of that
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _orientation(image: Image.Image) -> int:
    # Asking a PNG for EXIF that its header does not hold would decode the whole file. Pillow turns a TIFF itself.
    orientation = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
