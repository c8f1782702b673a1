"""Captioned panels, and sheets of them."""

import colorsys
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from runner.data.images import Pixels

PANEL = 480  # pixels, an image's longer side on a sheet
CAPTION = 22  # pixels
GAP = 6  # pixels
TILE = 200  # pixels, the longer side of a network's input on a sheet
RIGHT, WRONG = "darkgreen", "red"


def scaled(pixels: Pixels, zoom: float) -> Image.Image:
    return Image.fromarray(pixels).resize((max(round(pixels.shape[1] * zoom), 1), max(round(len(pixels) * zoom), 1)))


def tile(image: Tensor) -> Image.Image:
    """Of a uint8 input of (3, height, width)."""
    return scaled(image.permute(1, 2, 0).cpu().numpy(), TILE / max(image.shape[1:]))


def glowing(image: Image.Image, values: NDArray[Any]) -> Image.Image:
    """The image in grey, under a map from 0 to 1 of (rows, columns)."""
    grey = np.asarray(image.convert("L"), np.float32)[..., None] * 0.6
    heat = np.asarray(Image.fromarray(values.astype(np.float32)).resize(image.size, Image.Resampling.BILINEAR))
    heat = heat.clip(0, 1)[..., None]
    glow = np.concatenate([np.full_like(heat, 255), 255 * heat, np.zeros_like(heat)], -1)  # red to yellow
    cover = (2.5 * heat).clip(0, 0.95)
    return Image.fromarray((grey * (1 - cover) + glow * cover).astype(np.uint8))


def headed(image: Image.Image, lines: Sequence[str]) -> Image.Image:
    """A copy of the same size, with text in its top left corner."""
    image, unit = image.copy(), max(max(image.size) / 480, 1)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(14 * unit)
    for number, line in enumerate(map(_printable, lines)):
        top = 18 * unit * number
        pen.rectangle((0, top, pen.textlength(line, font) + 8 * unit, top + 18 * unit), "white")
        pen.text((4 * unit, top), line, "black", font)
    return image


def captioned(image: Image.Image, caption: str, ink: str = "black") -> Image.Image:
    caption, font = _printable(caption), ImageFont.load_default(14)
    panel = Image.new(
        "RGB", (max(image.width, min(round(font.getlength(caption)), PANEL)), CAPTION + image.height), "white"
    )
    panel.paste(image, (0, CAPTION))
    ImageDraw.Draw(panel).text((2, 4), caption, ink, font)
    return panel


def sheet(panels: Sequence[Image.Image], columns: int) -> Image.Image:
    width = max(panel.width for panel in panels) + GAP
    rows = [panels[row * columns : (row + 1) * columns] for row in range(math.ceil(len(panels) / columns))]
    heights = [max(panel.height for panel in row) for row in rows]
    page, top = Image.new("RGB", (columns * width - GAP, sum(heights)), "white"), 0
    for row, height in zip(rows, heights, strict=True):
        for column, panel in enumerate(row):
            page.paste(panel, (column * width, top))
        top += height
    return page


def colour(class_id: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of any number of classes apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.15 + 0.618 * class_id) % 1, 0.65, 1))


def _printable(text: str) -> str:
    """On one line, and without the stand-ins for a file name's bytes that are not UTF-8."""
    return " ".join(text.encode(errors="replace").decode().split())
