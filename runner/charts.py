"""Render matplotlib figures as PIL images, with no window and no global state, and find fonts for any script."""

import functools
import logging
import re
import unicodedata
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from numpy.typing import NDArray
from PIL import Image

log = logging.getLogger(__name__)

DEJAVU = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))  # Latin, Greek, Cyrillic, Arabic, Hebrew
ASCII = frozenset(map(chr, range(32, 127)))


def new_figure(width: float, height: float) -> Figure:
    """An empty figure whose `width` and `height` are in inches, at 100 pixels to the inch."""
    return Figure(figsize=(width, height), dpi=100, layout="constrained")


def render(figure: Figure) -> Image.Image:
    """Draw `figure` as an RGB image, with each text in a font that has its characters."""
    for label in figure.findobj(Text):
        if not label.get_text().isascii():
            text, font = with_font(label.get_text())
            label.set_text(text)
            label.get_fontproperties().set_file(font)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def with_font(text: str) -> tuple[str, str]:
    """Return `text` as it can be drawn, and the file of the font to draw it in.

    A character that the best font lacks is replaced by its code, such as `[U+732B]`, so that names stay distinct.
    """
    text = unicodedata.normalize("NFC", text.encode(errors="replace").decode())  # macOS writes an accent apart
    font, missing = _best_font(ASCII.union(text) - {"\n"})
    if missing:
        _warn_of_missing_glyphs()
    return "".join(f"[U+{ord(letter):04X}]" if letter in missing else letter for letter in text), font


@functools.lru_cache(maxsize=4096)
def _best_font(characters: frozenset[str]) -> tuple[str, frozenset[str]]:
    """The font that lacks the fewest of `characters`, and those that it lacks."""
    codes = np.array(sorted(map(ord, characters)))
    best, missing = DEJAVU, np.setdiff1d(codes, _codes_in(DEJAVU))
    for font in _system_fonts() if len(missing) else ():
        if len(lacked := np.setdiff1d(codes, _codes_in(font), assume_unique=True)) < len(missing):
            best, missing = font, lacked
        if not len(missing):
            break
    return best, frozenset(map(chr, missing.tolist()))


@functools.cache
def _system_fonts() -> list[str]:
    """The installed fonts' files, plain ones first. matplotlib's own list would lack those installed after it ran."""
    styled = re.compile("bold|italic|oblique|light|thin|black|mono|serif", re.IGNORECASE)
    return sorted(font_manager.findSystemFonts(), key=lambda font: (len(styled.findall(Path(font).name)), font))


@functools.cache
def _codes_in(font: str) -> NDArray[np.int32]:
    """The codes of the characters that the file `font` can draw at any size. A damaged file can draw none."""
    try:
        face = FT2Font(font)
        return np.array(list(face.get_charmap()) if face.scalable else [], np.int32)
    except (OSError, RuntimeError):
        return np.zeros(0, np.int32)


@functools.cache
def _warn_of_missing_glyphs() -> None:
    log.warning(
        "No installed font has all the characters of some names, so images show their codes, as in [U+732B]. "
        "Install a font for that script, such as one of Noto's."
    )
