"""Circles, squares and triangles on noise: a detection set that needs no download and writes no files."""

import colorsys

import numpy as np
from PIL import Image, ImageDraw

from runner.data.images import Pixels
from runner.data.labels import Box, LabelledImage, Labels

CLASSES = ("circle", "square", "triangle")
COUNTS = {"train": 512, "val": 96, "test": 96}
SIDE = 128  # pixels
OBJECT_SIDES = (18, 48)  # pixels


class Shapes:
    format = "generated"
    notes: tuple[str, ...] = ()

    def labels(self, split: str) -> Labels | None:
        if split not in COUNTS:
            return None
        names = (f"{split}/{index:04}" for index in range(COUNTS[split]))
        return Labels.pack([LabelledImage(name, 0, _lay_out(_generator(name)), (SIDE, SIDE)) for name in names])

    def remedy(self, split: str) -> str:
        return f"Its splits are {', '.join(COUNTS)}."

    def pixels(self, name: str, reduction: int = 1) -> Pixels:
        rng = _generator(name)
        boxes = _lay_out(rng)
        noise = rng.integers(0, 40, (SIDE, SIDE, 3), np.uint8)
        image = Image.fromarray(noise + rng.integers(0, 70, 3, np.uint8))
        pen = ImageDraw.Draw(image)
        for box in boxes:
            left, top, right, bottom = box.corners
            right, bottom = right - 1, bottom - 1  # Pillow's corners are inclusive
            fill = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(*rng.uniform((0, 0.2, 0.8), (1, 0.7, 1))))
            if box.name == "circle":
                pen.ellipse((left, top, right, bottom), fill)
            elif box.name == "square":
                pen.rectangle((left, top, right, bottom), fill)
            else:
                pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill)
        return np.array(image)


def _generator(name: str) -> np.random.Generator:
    """An image is a function of its name alone, whatever the run's seed."""
    return np.random.default_rng(list(name.encode()))


def _lay_out(rng: np.random.Generator) -> list[Box]:
    """One to five shapes whose boxes do not touch."""
    boxes: list[Box] = []
    for _ in range(rng.integers(2, 6)):
        side = int(rng.integers(*OBJECT_SIDES))
        x, y = rng.integers(0, SIDE - side + 1, 2).tolist()
        others = (box.corners for box in boxes)
        if all(x > right or y > bottom or x + side < left or y + side < top for left, top, right, bottom in others):
            boxes.append(Box(CLASSES[rng.integers(len(CLASSES))], (x, y, x + side, y + side)))
    return boxes
