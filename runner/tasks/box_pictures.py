"""Images with boxes or confidence maps drawn on them."""

import colorsys
import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from runner.data.images import Pixels
from runner.tasks.box_matching import Floats, Record

PANEL = 480  # pixels, an image's longer side on a sheet
CAPTION = 22  # pixels
GAP = 6  # pixels
MOST_MAPS = 5  # beside each image

Tagged = tuple[Sequence[float], str, str]
"""A box's corners, its class and the text on it."""


def truth_and_predictions(
    images: Sequence[Pixels],
    records: Sequence[Record],
    classes: Sequence[str],
    threshold: float,
    notes: Sequence[str] = (),
) -> Image.Image:
    """A row for each image: the truth on the left, and the predictions on the right."""
    panels = []
    for position, (pixels, record) in enumerate(zip(images, records, strict=True)):
        truth, zoom = record["truth"], PANEL / max(pixels.shape[:2])
        marks = (
            " (crowd)" if c else " (difficult)" if d else ""
            for c, d in zip(truth["crowd"], truth["difficult"], strict=True)
        )
        true = [
            (box, name, name + mark) for box, name, mark in zip(truth["boxes"], truth["labels"], marks, strict=True)
        ]
        note = f": {notes[position]}" if notes else ""
        image = _scaled(pixels, zoom)
        panels.append(_captioned(_with_boxes(image, true, classes, zoom), f"truth: {record['image'][-55:]}"))
        found = _with_boxes(image, _confident(record, threshold), classes, zoom)
        panels.append(_captioned(found, f"predicted, score {threshold:.2f} or more{note}"))
    return _sheet(panels, columns=2)


def annotated(image: Image.Image, record: Record, classes: Sequence[str], threshold: float) -> Image.Image:
    """The image at its own size, with the predictions on it."""
    return _with_boxes(image, _confident(record, threshold), classes, zoom=1)


def overlays(images: Sequence[Pixels], maps: Mapping[str, Floats]) -> Image.Image:
    """A row for each network input, and a column for each map of (images, rows, columns); the strongest, if many."""
    strongest = set(sorted(maps, key=lambda name: -maps[name].max())[:MOST_MAPS])
    panels = []
    for position, pixels in enumerate(images):
        image = _scaled(pixels, 0.66 * PANEL / max(pixels.shape[:2]))
        grey = np.asarray(image.convert("L"), np.float32)[..., None] * 0.6
        for name in (name for name in maps if name in strongest):
            values = maps[name][position]
            heat = np.asarray(Image.fromarray(values.astype(np.float32)).resize(image.size, Image.Resampling.BILINEAR))
            heat = heat.clip(0, 1)[..., None]
            glow = np.concatenate([np.full_like(heat, 255), 255 * heat, np.zeros_like(heat)], -1)  # red to yellow
            cover = (2.5 * heat).clip(0, 0.95)
            blend = Image.fromarray((grey * (1 - cover) + glow * cover).astype(np.uint8))
            panels.append(_captioned(blend, f"{name}, highest {values.max():.2f}"))
    return _sheet(panels, columns=len(strongest))


def _confident(record: Record, threshold: float) -> list[Tagged]:
    found = zip(record["boxes"], record["labels"], record["scores"], strict=True)
    return [(box, name, f"{name} {score:.2f}") for box, name, score in found if score >= threshold][::-1]  # best on top


def _scaled(pixels: Pixels, zoom: float) -> Image.Image:
    return Image.fromarray(pixels).resize((max(round(pixels.shape[1] * zoom), 1), max(round(len(pixels) * zoom), 1)))


def _with_boxes(image: Image.Image, boxes: Sequence[Tagged], classes: Sequence[str], zoom: float) -> Image.Image:
    image, unit = image.copy(), max(max(image.size) / 640, 1)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(12 * unit)
    for corners, name, _ in boxes:
        pen.rectangle([value * zoom for value in corners], outline=_colour(classes.index(name)), width=round(2 * unit))
    for corners, name, tag in boxes:  # after all outlines, so that none strikes a tag through
        tag = " ".join(tag.split())
        width, height = pen.textlength(tag, font) + 4 * unit, 14 * unit
        x, y = max(min(corners[0] * zoom, image.width - width), 0), max(corners[1] * zoom - height, 0)
        pen.rectangle((x, y, x + width, y + height), _colour(classes.index(name)))
        pen.text((x + 2 * unit, y), tag, "black", font)
    return image


def _captioned(image: Image.Image, caption: str) -> Image.Image:
    font = ImageFont.load_default(14)
    panel = Image.new(
        "RGB", (max(image.width, min(round(font.getlength(caption)), PANEL)), CAPTION + image.height), "white"
    )
    panel.paste(image, (0, CAPTION))
    ImageDraw.Draw(panel).text((2, 4), caption, "black", font)
    return panel


def _sheet(panels: Sequence[Image.Image], columns: int) -> Image.Image:
    width = max(panel.width for panel in panels) + GAP
    rows = [panels[row * columns : (row + 1) * columns] for row in range(math.ceil(len(panels) / columns))]
    sheet, top = Image.new("RGB", (columns * width - GAP, sum(row[0].height for row in rows)), "white"), 0
    for row in rows:
        for column, panel in enumerate(row):
            sheet.paste(panel, (column * width, top))
        top += row[0].height
    return sheet


def _colour(class_id: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of any number of classes apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.15 + 0.618 * class_id) % 1, 0.65, 1))
