"""Image files as upright RGB pixels."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from runner import InputError

Pixels = NDArray[np.uint8]
"""Shape (height, width, 3)."""

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
UNREADABLE = (OSError, Image.DecompressionBombError)


def image_size(path: Path) -> tuple[int, int]:
    """The width and height of what `read_image` returns, from the header alone."""
    with Image.open(path) as image:
        sideways = _orientation(image) in (5, 6, 7, 8)
        return (image.height, image.width) if sideways else image.size


def read_image(path: Path) -> Pixels:
    try:
        with Image.open(path) as image:
            if _orientation(image) != 1:
                ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # `convert` would clip these at 255
                return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
            return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    except UNREADABLE as error:
        raise InputError(f"Cannot read the image {path}: {error}. Replace it, or take it out of its split.") from error


def _orientation(image: Image.Image) -> int:
    # Asking a PNG for EXIF that its header does not hold would decode the whole file.
    return int(image.getexif().get(ExifTags.Base.Orientation, 1)) if "exif" in image.info else 1
