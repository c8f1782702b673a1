"""Read image files as 8-bit RGB pixels, turned upright as their EXIF orientation says."""

import itertools
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from runner.errors import InputError

Pixels = NDArray[np.uint8]
"""Shape (height, width, 3)."""
Sizes = NDArray[np.int64]
"""Shape (images, 2): widths and heights."""

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
SUFFIXES = (*JPEG_SUFFIXES, ".png", ".bmp", ".webp", ".tif", ".tiff")
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF")  # found from a file's content, not its suffix
FURTHER_FORMATS = ("MPO", "AVIF", "HEIF", "JPEG2000", "PPM", "TGA", "QOI", "PCX", "ICO", "DDS", "PSD", "SGI")
"""What `runner predict` reads besides, where Pillow can. Data sets do not, since their samples would change."""
MAX_PIXELS = 80_000_000
TOO_LARGE = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels"
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, TypeError, IndexError, struct.error)
"""Pillow raises each of these for damaged files."""
BACKDROP = (114, 114, 114)  # shows through transparent pixels; both black and white drawings stand out against it
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What sets an image upright, by its EXIF orientation."""


class Header(NamedTuple):
    """What an image file says of itself without being decoded."""

    size: tuple[int, int]  # width and height of what `read_image` returns
    orientation: int  # the EXIF value, 1 to 8; from 5 on, width and height are stored swapped


def read_header(path: Path) -> Header:
    """Read the size and orientation of the image at `path`. A damaged file raises one of `UNREADABLE`."""
    with path.open("rb") as file, _open(file) as image:
        orientation = _orientation(image)
        return Header((image.height, image.width) if orientation >= 5 else image.size, orientation)


def read_image(path: Path, reduction: int = 1, formats: Sequence[str] = PILLOW_FORMATS) -> Pixels:
    """Decode the image at `path`, with its sides divided by `reduction` and rounded up.

    A JPEG is decoded directly at the smaller size, which is faster. A damaged file, or one in none of Pillow's
    `formats`, raises `InputError`.
    """
    try:
        with path.open("rb") as file, _open(file, formats) as image:
            return _upright(image, reduction)
    except UNREADABLE as error:
        raise _unreadable(path, error) from error


def read_frames(path: Path) -> Iterator[tuple[int | None, Pixels | InputError]]:
    """Decode each frame of the animation, or page of the TIFF, at `path`. It may be in any of `readable_formats`.

    Each comes with its number from 0, which is None for a plain image. One that is damaged comes as its error.
    """
    try:
        with path.open("rb") as file, _open(file, readable_formats()) as image:
            # A photo's further images are its previews and depth maps, and a PSD's are its layers.
            is_one = image.format == "PSD" or (image.format == "MPO" and path.suffix.lower() != ".mpo")
            if is_one or not getattr(image, "is_animated", False):
                yield None, _upright(image)
                return
            yield from _frames(image, path)
    except UNREADABLE as error:
        raise _unreadable(path, error) from error


def read_opened(image: Image.Image, name: str) -> Pixels:
    """Decode an `image` that the caller has opened or made, as `read_image` would its file. Errors call it `name`."""
    try:
        _check_pixels(image)
        if not image.width or not image.height:
            raise ValueError("it has no pixels")
        if isinstance(image, ImageFile.ImageFile) and image.tile:  # it is not decoded yet
            if image.fp is None:
                raise ValueError("its file was closed before it was decoded")
            if image.format == "TIFF" and image.filename:  # which Pillow would garble, as `_open` explains
                with Path(os.fsdecode(image.filename)).open("rb") as file, _open(file) as again:
                    again.seek(image.tell())
                    return _upright(again)
        return _upright(image)
    except UNREADABLE as error:
        raise InputError(f"Cannot read {name}: {error}. Replace it, or leave it out.") from error


def decode_still(file: BinaryIO) -> Pixels:
    """Decode the one image in `file`. A damaged file, or one of several frames, raises one of `UNREADABLE`."""
    with _open(file, readable_formats()) as image:
        if getattr(image, "is_animated", False) and image.format not in ("PSD", "MPO"):
            raise ValueError("it has several frames; give each as a PIL image")
        return upright_pixels(image)


def decode_roughly(file: BinaryIO, least_side: int) -> tuple[Pixels, bool]:
    """Decode all of `file`, a JPEG as small as `least_side` allows, and say whether it has 16 bits to a channel.

    A damaged file raises one of `UNREADABLE`.
    """
    with _open(file) as image:
        is_deep = image.mode.startswith("I") or ";16" in str(getattr(image, "tile", ""))
        image.draft(None, (least_side, least_side))
        return _upright(image), is_deep


def upright_pixels(image: Image.Image) -> Pixels:
    """Convert an open `image` to 8-bit RGB, turned as its EXIF orientation says."""
    _check_pixels(image)
    return _upright(image)


def readable_suffixes() -> dict[str, str]:
    """The format of each suffix that `read_frames` can decode here."""
    known = Image.registered_extensions().items()
    return {suffix: name for suffix, name in known if name in (*PILLOW_FORMATS, *FURTHER_FORMATS)}


def readable_formats() -> list[str]:
    """The formats that `read_frames` can decode here, the usual ones first. An MPO is opened as a JPEG."""
    return [
        name for name in (*PILLOW_FORMATS, *FURTHER_FORMATS) if name in readable_suffixes().values() and name != "MPO"
    ]


def _frames(image: Image.Image, path: Path) -> Iterator[tuple[int, Pixels | InputError]]:
    for number in itertools.count():
        try:
            image.seek(number)
        except EOFError:
            return
        except UNREADABLE as error:
            yield number, _unreadable(path, error, f"frame {number} or any later one of ")
            return
        try:
            _check_pixels(image)
            yield number, _upright(image)
        except UNREADABLE as error:
            yield number, _unreadable(path, error, f"frame {number} of ")


def _unreadable(path: Path, error: Exception, part: str = "") -> InputError:
    return InputError(f"Cannot read {part}the image {path}: {error}. Replace it, or leave it out.")


def _open(file: BinaryIO, formats: Sequence[str] = PILLOW_FORMATS) -> Image.Image:
    """Open an image without decoding it, and refuse one that is too large or has float pixels.

    It takes an open file because, given a path, Pillow maps an uncompressed TIFF into memory and garbles a rotated one.
    """
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=tuple(formats))
    except Image.DecompressionBombError:
        raise ValueError(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(formats)}") from None
    _check_pixels(image)
    return image


def _check_pixels(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS or image.mode == "F":
        raise ValueError("its pixels are floats, which have no fixed range" if image.mode == "F" else TOO_LARGE)


def _upright(image: Image.Image, reduction: int = 1) -> Pixels:
    # Pillow's `exif_transpose` also writes the EXIF data anew, which fails if any other tag is malformed.
    turn = TURNS.get(_orientation(image))
    if reduction > 1:
        image = _reduced(image, reduction)
    return _rgb(image if turn is None else image.transpose(turn))


def _reduced(image: Image.Image, reduction: int) -> Image.Image:
    """Shrink an image by `reduction`. The result is not yet turned upright."""
    size = -(-image.width // reduction), -(-image.height // reduction)
    if (drafted := image.draft(None, (max(image.width // reduction, 1), max(image.height // reduction, 1)))) is None:
        return Image.fromarray(_rgb(image)).resize(size, Image.Resampling.LANCZOS)  # not really a JPEG
    # Where a side does not divide, the last pixel reaches past the image's edge, which would move every label.
    box = drafted[1]
    return image if box[2:] == size else image.resize(size, Image.Resampling.LANCZOS, box)


def _rgb(image: Image.Image) -> Pixels:
    if image.mode.startswith("I"):  # `convert` would clip these at 255
        grey = np.asarray(image)
        if grey.min() < 0 or grey.max() > 0xFFFF:
            raise ValueError("its pixels do not fit 16 bits")
        return np.repeat((grey >> 8).astype(np.uint8)[..., None], 3, axis=2)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = np.asarray(image.getchannel("A"))
        if alpha.min() < 255 and alpha.any():  # some programs leave the whole channel at 0, and mean nothing by it
            image = Image.alpha_composite(Image.new("RGBA", image.size, BACKDROP), image)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _orientation(image: Image.Image) -> int:
    # Asking a PNG for EXIF that its header does not hold would decode the whole file. Pillow turns a TIFF itself.
    orientation = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
