"""A sheet of images with their true boxes on the left and the predicted ones on the right."""

import colorsys
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from runner.data.images import Pixels

PICTURED = 4  # images on a sheet
SHOWN_SCORE = 0.3
PANEL = 480  # pixels, an image's longer side
CAPTION = 22  # pixels
GAP = 6  # pixels


def truth_and_predictions(
    images: Sequence[Pixels], records: Sequence[dict[str, Any]], classes: Sequence[str]
) -> Image.Image:
    rows = []
    for pixels, record in zip(images, records, strict=True):
        truth = record["truth"]
        true = zip(truth["boxes"], truth["labels"], truth["difficult"], strict=True)
        found = zip(record["boxes"], record["labels"], record["scores"], strict=True)
        left = [(box, name, f"{name} (difficult)" if difficult else name) for box, name, difficult in true]
        right = [(box, name, f"{name} {score:.2f}") for box, name, score in found if score >= SHOWN_SCORE]
        rows.append(
            (
                _panel(pixels, left, classes, f"truth: {record['image']}"),
                _panel(pixels, right[::-1], classes, f"predicted, score {SHOWN_SCORE} or more"),  # the best on top
            )
        )
    sheet = Image.new("RGB", (2 * PANEL + GAP, sum(row[0].height for row in rows)), "white")
    top = 0
    for row in rows:
        for column, panel in enumerate(row):
            sheet.paste(panel, (column * (PANEL + GAP), top))
        top += row[0].height
    return sheet


def _panel(
    pixels: Pixels, boxes: Sequence[tuple[Sequence[float], str, str]], classes: Sequence[str], caption: str
) -> Image.Image:
    """One image under its caption. A box is its corners, its class and its tag."""
    zoom = PANEL / max(pixels.shape[:2])
    image = Image.fromarray(pixels).resize((max(round(pixels.shape[1] * zoom), 1), max(round(len(pixels) * zoom), 1)))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(12)
    for corners, name, _ in boxes:
        pen.rectangle([value * zoom for value in corners], outline=_colour(classes.index(name)), width=2)
    for corners, name, tag in boxes:  # after all outlines, so that none strikes a tag through
        width, height = pen.textlength(tag, font) + 4, 14
        x, y = max(min(corners[0] * zoom, image.width - width), 0), max(corners[1] * zoom - height, 0)
        pen.rectangle((x, y, x + width, y + height), _colour(classes.index(name)))
        pen.text((x + 2, y), tag, "black", font)
    panel = Image.new("RGB", (PANEL, CAPTION + image.height), "white")
    panel.paste(image, (0, CAPTION))
    ImageDraw.Draw(panel).text((2, 4), caption, "black", ImageFont.load_default(14))
    return panel


def _colour(class_id: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of any number of classes apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.15 + 0.618 * class_id) % 1, 0.65, 1))
