"""Crops and images with keypoints drawn on them: a ring is the truth, and a dot the prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from runner.data.views import Points, View
from runner.vision.draw import grid
from runner.vision.metrics.keypoints import Record, errors

MOST_MAPS = 5  # beside each crop
NAMED = 6  # with more keypoints, their names would hide the object


def compared(crop: Tensor, view: View, record: Record, tolerance: float) -> Image.Image:
    pixels, relative, labelled = (values[0] for values in errors([record]))
    near = relative[labelled] <= tolerance
    caption = f"{near.sum()} of {len(near)} right, error {pixels[labelled].mean():.1f} px"
    image = _marked(grid.tile(crop), view, record, range(len(labelled)))
    return grid.captioned(image, caption, grid.RIGHT if near.all() else grid.WRONG)


def heatmaps(crop: Tensor, view: View, record: Record, maps: NDArray[Any], names: Sequence[str]) -> list[Image.Image]:
    """A panel for each of the first keypoints. Each map is scaled to its own peak."""
    image = grid.tile(crop)
    return [
        grid.captioned(
            _marked(grid.glowing(image, maps[i] / maps[i].max()), view, record, [i]),
            f"{name[:20]} {record['scores'][i]:.2f}",
        )
        for i, name in enumerate(names[:MOST_MAPS])
    ]


def annotated(
    image: Image.Image, record: Record, names: Sequence[str], skeleton: Sequence[Sequence[int]], threshold: float
) -> Image.Image:
    """The image at its own size, with the points that score `threshold` or more."""
    image, unit = image.copy(), max(max(image.size) / 480, 1)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(12 * unit)
    shown = {i: tuple(record["points"][i]) for i, score in enumerate(record["scores"]) if score >= threshold}
    for a, b in skeleton:
        if a in shown and b in shown:
            pen.line([shown[a], shown[b]], "white", round(unit))
    for i, (x, y) in shown.items():
        pen.ellipse(_around((x, y), 3.5 * unit), grid.colour(i), "black")
        if len(names) <= NAMED:
            name = " ".join(names[i].split())
            left = max(min(x + 6 * unit, image.width - pen.textlength(name, font)), 0)
            pen.text((left, max(y - 16 * unit, 0)), name, grid.colour(i), font, stroke_width=1, stroke_fill="black")
    return image


def _marked(image: Image.Image, view: View, record: Record, points: Sequence[int]) -> Image.Image:
    pen, zoom, truth = ImageDraw.Draw(image), image.width / view.size[0], np.array(record["truth"], np.float64)
    true: Points = view.to_input(truth[:, :2]) * zoom
    found: Points = view.to_input(np.array(record["points"])) * zoom
    for i in points:
        if truth[i, 2]:
            pen.line([*true[i], *found[i]], "white")
            pen.ellipse(_around(true[i].tolist(), 8), outline="black", width=4)
            pen.ellipse(_around(true[i].tolist(), 7), outline=grid.colour(i), width=2)
        pen.ellipse(_around(found[i].tolist(), 3.5), grid.colour(i), "black")
    return image


def _around(point: Sequence[float], radius: float) -> tuple[float, float, float, float]:
    return point[0] - radius, point[1] - radius, point[0] + radius, point[1] + radius
