"""Crop and augment an image with one affine transform, for the tasks `classify`, `siamese` and `keypoints`."""

import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field
from torch import Tensor

from runner import Section, added
from runner.data.augment import Fraction, Zooms
from runner.data.fixed_views import Views
from runner.data.images import read_image
from runner.data.section import Framing
from runner.data.transforms import PADDING, Size

Points = NDArray[np.float64]
"""Shape (points, 2): x and y in pixels, where (0, 0) is the image's top left corner."""


class ViewAugment(Section):
    """Random changes to training images. Evaluation never augments."""

    horizontal_flip: Fraction = 0.5
    """The probability of mirroring left and right."""
    vertical_flip: Fraction = 0.0
    """The probability of mirroring top and bottom, for images that have no up."""
    scale: Zooms = (0.8, 1.25)
    """The least and the greatest zoom. Above 1 the input is a crop; below 1 it may be padded. `1 1` is off."""
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The greatest move along each axis, as a fraction of the input's size."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    """The greatest rotation either way, in degrees."""
    colour: Fraction = 0.2
    """The greatest relative change of brightness, of contrast and of saturation."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The greatest shift of hue, as a fraction of the colour wheel."""
    views: Views = added(0)
    """Limit each image to this many fixed views, so that a frozen backbone's features can be cached. The first is
    plain, the second is mirrored if flips are on, and the others are augmented. 0 is no limit.
    """


@dataclass(frozen=True, eq=False)
class View:
    """An affine map between an image and the network's input: a window that may be zoomed, rotated and mirrored."""

    size: Size  # of the input
    centre: NDArray[np.float64]  # (2,), the image's point in the middle of the input
    axes: NDArray[np.float64]  # (2, 2), whose rows are the steps in the image for one input pixel right and down

    @classmethod
    def of(cls, box: tuple[float, float, float, float], size: Size, fit: Framing, padding: float = 1) -> Self:
        """Return the unaugmented view of a box.

        Args:
            box: Left, top, right and bottom in the image's pixels.
            size: The input's width and height.
            fit: Whether the box is cropped, stretched or letterboxed to the input's shape.
            padding: The factor by which the box grows first.
        """
        corners = np.array(box, np.float64).reshape(2, 2)
        pixel_ratios = padding * (corners[1] - corners[0]) / size
        if fit != "stretch":
            pixel_ratios = np.full(2, pixel_ratios.min() if fit == "crop" else pixel_ratios.max())
        return cls(size, corners.mean(0), np.diag(pixel_ratios))

    @property
    def mirrors(self) -> bool:
        """Whether the view swaps left and right. Two flips do not, since they make a half turn."""
        return bool(np.linalg.det(self.axes) < 0)

    def to_image(self, points: Points) -> Points:
        """Map `points`, (points, 2), from the input's pixels to the image's."""
        return np.asarray((points - np.array(self.size) / 2) @ self.axes + self.centre)

    def to_input(self, points: Points) -> Points:
        """Map `points`, (points, 2), from the image's pixels to the input's."""
        return np.asarray((points - self.centre) @ np.linalg.inv(self.axes) + np.array(self.size) / 2)

    def jittered(self, settings: ViewAugment) -> "View":
        """Return this view randomly zoomed, rotated, flipped and shifted within the limits of `settings`.

        It draws from `random`, which the runner seeds for each sample.
        """
        zoom = math.exp(random.uniform(*map(math.log, settings.scale)))
        angle = math.radians(random.uniform(-settings.rotation, settings.rotation))
        flips = [-1 if random.random() < p else 1 for p in (settings.horizontal_flip, settings.vertical_flip)]
        move = np.array([side * random.uniform(-settings.shift, settings.shift) for side in self.size])
        rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        axes = np.diag(flips) @ rotation @ self.axes / zoom
        return View(self.size, self.centre + move @ axes, axes)

    def on_reduced(self, image: Image.Image, full_size: Size) -> "View":
        """Return the same view for `image`, a smaller copy of the image of `full_size` that this view refers to."""
        scale = np.array(image.size) / full_size
        return View(self.size, self.centre * scale, self.axes * scale)

    def render(self, image: Image.Image) -> Tensor:
        """Resample `image` into the input, uint8 (3, height, width), padded where the window leaves the image."""
        width, height = self.size
        corners = self.to_image(np.array([[0, 0], [width, 0], [0, height], [width, height]], np.float64))
        low, high = corners.min(0).clip(0, image.size), corners.max(0).clip(0, image.size)
        if (high - low).min() < 1e-3:
            return torch.full((3, height, width), PADDING, dtype=torch.uint8)
        # Pillow's affine transform does not antialias, so the part in view is first brought to the input's scale.
        sides = ((high - low) / np.linalg.norm(self.axes, axis=0)).round().clip(min=1)
        visible = image.resize((int(sides[0]), int(sides[1])), Image.Resampling.BILINEAR, (*low, *high))
        scale = sides / (high - low)
        matrix = np.column_stack([(self.axes * scale).T, (corners[0] - low) * scale]).ravel().tolist()
        rendered = visible.transform(
            self.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=(PADDING,) * 3
        )
        return torch.from_numpy(np.array(rendered)).permute(2, 0, 1)


def max_reductions(sides: NDArray[Any], size: Size, fit: Framing, augment: ViewAugment) -> NDArray[np.float64]:
    """Return by how much each box's image could shrink before any view of it, augmented or not, has to enlarge it.

    Args:
        sides: The boxes' widths and heights in image pixels, (boxes, 2).
        size: The input's width and height.
        fit: How a box is brought to the input's shape.
        augment: The `augment` section, for its greatest zoom.
    """
    pixel_ratios = sides / size
    return np.asarray((pixel_ratios.max(1) if fit == "letterbox" else pixel_ratios.min(1)) / max(augment.scale[1], 1))


def open_image(path: Path) -> Image.Image:
    """Read the file at `path` as an upright RGB image, or raise an `InputError` that says why not."""
    return Image.fromarray(read_image(path))
