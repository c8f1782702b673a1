"""Crops and images with keypoints drawn on them: a ring is the ground truth, and a dot the prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from runner.data.views import Points, View
from runner.vision.draw.grid import RIGHT_COLOUR, WRONG_COLOUR, class_colour, thumbnail, with_caption, with_heatmap
from runner.vision.draw.text import line_and_font
from runner.vision.metrics.keypoints import Record, keypoint_errors

MAX_MAPS = 5  # beside each crop
MAX_NAMED = 6  # with more keypoints, their names would hide the object


def keypoint_panel(crop: Tensor, view: View, record: Record, tolerance: float) -> Image.Image:
    """Draw an object's predicted and true keypoints on its crop, captioned with how many are correct.

    Args:
        crop: The network's input, uint8 (3, height, width).
        view: Where the crop lies in the original image.
        record: The object's record, with its ground truth.
        tolerance: The largest correct error, as a fraction of the box's longer side.
    """
    pixels, relative, labelled = (values[0] for values in keypoint_errors([record]))
    near = relative[labelled] <= tolerance
    caption = f"{near.sum()} of {len(near)} right, error {pixels[labelled].mean():.1f} px"
    image = _draw_points(thumbnail(crop), view, record, range(len(labelled)))
    return with_caption(image, caption, RIGHT_COLOUR if near.all() else WRONG_COLOUR)


def heatmap_panels(
    crop: Tensor, view: View, record: Record, maps: NDArray[Any], names: Sequence[str]
) -> list[Image.Image]:
    """Draw the heatmap of each of an object's first keypoints on its crop. Each is scaled to its own peak.

    Args:
        crop: The network's input, uint8 (3, height, width).
        view: Where the crop lies in the original image.
        record: The object's record, with its ground truth.
        maps: Its heatmaps, (keypoints, rows, columns).
        names: The keypoints' names, for the captions.
    """
    image = thumbnail(crop)
    return [
        with_caption(
            _draw_points(with_heatmap(image, maps[i] / maps[i].max()), view, record, [i]),
            f"{name[:20]} {record['scores'][i]:.2f}",
        )
        for i, name in enumerate(names[:MAX_MAPS])
    ]


def with_keypoints(
    image: Image.Image, record: Record, names: Sequence[str], skeleton: Sequence[Sequence[int]], threshold: float
) -> Image.Image:
    """Return a copy of `image`, of the same size, with an object's predicted keypoints on it.

    Args:
        image: The original image.
        record: The object's record.
        names: The keypoints' names, which are written only if there are few.
        skeleton: The pairs of keypoint indices to join with a line.
        threshold: The least score of a point that is drawn.
    """
    image, unit = image.copy(), max(max(image.size) / 480, 1)
    pen = ImageDraw.Draw(image)
    shown = {i: tuple(record["points"][i]) for i, score in enumerate(record["scores"]) if score >= threshold}
    for a, b in skeleton:
        if a in shown and b in shown:
            pen.line([shown[a], shown[b]], "white", round(unit))
    for i, (x, y) in shown.items():
        pen.ellipse(_around((x, y), 3.5 * unit), class_colour(i), "black")
        if len(names) <= MAX_NAMED:
            name, font = line_and_font(names[i], 12 * unit)
            left = max(min(x + 6 * unit, image.width - pen.textlength(name, font)), 0)
            pen.text((left, max(y - 16 * unit, 0)), name, class_colour(i), font, stroke_width=1, stroke_fill="black")
    return image


def _draw_points(image: Image.Image, view: View, record: Record, points: Sequence[int]) -> Image.Image:
    pen, zoom, ground_truth = ImageDraw.Draw(image), image.width / view.size[0], np.array(record["truth"], np.float64)
    true: Points = view.to_input(ground_truth[:, :2]) * zoom
    found: Points = view.to_input(np.array(record["points"])) * zoom
    for i in points:
        if ground_truth[i, 2]:
            pen.line([*true[i], *found[i]], "white")
            pen.ellipse(_around(true[i].tolist(), 8), outline="black", width=4)
            pen.ellipse(_around(true[i].tolist(), 7), outline=class_colour(i), width=2)
        pen.ellipse(_around(found[i].tolist(), 3.5), class_colour(i), "black")
    return image


def _around(point: Sequence[float], radius: float) -> tuple[float, float, float, float]:
    return point[0] - radius, point[1] - radius, point[0] + radius, point[1] + radius
