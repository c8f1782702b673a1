"""Images with boxes or confidence maps drawn on them."""

from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

from runner.data.images import Pixels
from runner.vision.draw.grid import PANEL, captioned, colour, glowing, scaled, sheet
from runner.vision.metrics.box_matching import Floats, Record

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
        image = scaled(pixels, zoom)
        panels.append(captioned(_with_boxes(image, true, classes, zoom), f"truth: {record['image'][-55:]}"))
        found = _with_boxes(image, _confident(record, threshold), classes, zoom)
        panels.append(captioned(found, f"predicted, score {threshold:.2f} or more{note}"))
    return sheet(panels, columns=2)


def annotated(image: Image.Image, record: Record, classes: Sequence[str], threshold: float) -> Image.Image:
    """The image at its own size, with the predictions on it."""
    return _with_boxes(image, _confident(record, threshold), classes, zoom=1)


def overlays(images: Sequence[Pixels], maps: Mapping[str, Floats]) -> Image.Image:
    """A row for each network input, and a column for each map of (images, rows, columns); the strongest, if many."""
    strongest = set(sorted(maps, key=lambda name: -maps[name].max())[:MOST_MAPS])
    panels = []
    for position, pixels in enumerate(images):
        image = scaled(pixels, 0.66 * PANEL / max(pixels.shape[:2]))
        for name in (name for name in maps if name in strongest):
            values = maps[name][position]
            panels.append(captioned(glowing(image, values), f"{name}, highest {values.max():.2f}"))
    return sheet(panels, columns=len(strongest))


def _confident(record: Record, threshold: float) -> list[Tagged]:
    found = zip(record["boxes"], record["labels"], record["scores"], strict=True)
    return [(box, name, f"{name} {score:.2f}") for box, name, score in found if score >= threshold][::-1]  # best on top


def _with_boxes(image: Image.Image, boxes: Sequence[Tagged], classes: Sequence[str], zoom: float) -> Image.Image:
    image, unit = image.copy(), max(max(image.size) / 640, 1)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(12 * unit)
    for corners, name, _ in boxes:
        pen.rectangle([value * zoom for value in corners], outline=colour(classes.index(name)), width=round(2 * unit))
    for corners, name, tag in boxes:  # after all outlines, so that none strikes a tag through
        tag = " ".join(tag.split())
        width, height = pen.textlength(tag, font) + 4 * unit, 14 * unit
        x, y = max(min(corners[0] * zoom, image.width - width), 0), max(corners[1] * zoom - height, 0)
        pen.rectangle((x, y, x + width, y + height), colour(classes.index(name)))
        pen.text((x + 2 * unit, y), tag, "black", font)
    return image
