"""Fitting an image and its boxes to the network's input, plainly or at random."""

import math
import random
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field, field_validator
from torch import Tensor
from torch.nn import functional as F

from runner import Section

Fraction = Annotated[float, Field(ge=0, le=1)]
Zoom = Annotated[float, Field(ge=0.1, le=4)]

PADDING = 114  # a mid grey
THINNEST = 2  # input pixels; what a crop leaves of a box must be at least this wide and high


class Augment(Section):
    """Random changes to training images. Evaluation never augments."""

    horizontal_flip: Fraction = 0.5
    """The probability of mirroring left and right."""
    vertical_flip: Fraction = 0.0
    """The probability of mirroring top and bottom, for images that have no up (microscopy, aerial)."""
    scale: tuple[Zoom, Zoom] = (0.6, 1.4)
    """The least and the greatest zoom. Above 1 the input is a random crop; below 1 it is padded. `1 1` is off."""
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """How much further the crop may move past the image's edges, as a fraction of the input's size."""
    min_visible: Fraction = 0.25
    """A box is dropped when the crop leaves less than this fraction of its area."""
    colour: Fraction = 0.2
    """The greatest relative change of brightness, of contrast and of saturation."""

    @field_validator("scale")
    @classmethod
    def _ascending(cls, scale: tuple[float, float]) -> tuple[float, float]:
        if scale[0] > scale[1]:
            raise ValueError("write the smaller zoom first")
        return scale


@dataclass(frozen=True)
class Scene:
    image: Tensor  # uint8 (3, height, width)
    boxes: Tensor  # float32 (boxes, 4), corners in this image's pixels
    labels: Tensor  # int64 (boxes,)


def stretch(scene: Scene, size: tuple[int, int]) -> Scene:
    """Resize to (width, height), whatever the aspect ratio."""
    height, width = scene.image.shape[1:]
    if (width, height) == size:
        return scene
    image = F.interpolate(scene.image[None], size[::-1], mode="bilinear", antialias=True)[0]
    return Scene(image, scene.boxes * torch.tensor([size[0] / width, size[1] / height] * 2), scene.labels)


def augment(scene: Scene, size: tuple[int, int], settings: Augment) -> Scene:
    """A random view of (width, height). It draws from `random`, which the runner seeds for each sample."""
    zoom = math.exp(random.uniform(*map(math.log, settings.scale)))
    zoomed = round(size[0] * zoom), round(size[1] * zoom)
    left, top = (_crop_start(have, want, settings.shift) for have, want in zip(zoomed, size, strict=True))
    scene = crop(stretch(scene, zoomed), (left, top), size, settings.min_visible)
    if random.random() < settings.horizontal_flip:
        scene = flip(scene, axis=0)
    if random.random() < settings.vertical_flip:
        scene = flip(scene, axis=1)
    if settings.colour:
        gains = (1 + random.uniform(-settings.colour, settings.colour) for _ in range(3))
        scene = replace(scene, image=recolour(scene.image, *gains))
    return scene


def crop(scene: Scene, start: tuple[int, int], size: tuple[int, int], min_visible: float) -> Scene:
    """The window of (width, height) at (left, top), padded where it leaves the image."""
    (left, top), (width, height) = start, size
    margins = -left, left + width - scene.image.shape[2], -top, top + height - scene.image.shape[1]
    whole = scene.boxes - torch.tensor(start * 2)
    boxes = whole.clamp(min=0).minimum(torch.tensor(size * 2))
    sides, whole_sides = boxes[:, 2:] - boxes[:, :2], whole[:, 2:] - whole[:, :2]
    keep = (sides.prod(1) >= min_visible * whole_sides.prod(1)) & (sides >= whole_sides.clamp(max=THINNEST)).all(1)
    return Scene(F.pad(scene.image, margins, value=PADDING), boxes[keep], scene.labels[keep])


def flip(scene: Scene, axis: int) -> Scene:
    """Mirror x (axis 0) or y (axis 1)."""
    boxes = scene.boxes.clone()
    boxes[:, [axis, axis + 2]] = scene.image.shape[2 - axis] - scene.boxes[:, [axis + 2, axis]]
    return Scene(scene.image.flip(2 - axis), boxes, scene.labels)


def recolour(image: Tensor, brightness: float, contrast: float, saturation: float) -> Tensor:
    """Apply three gains, for each of which 1 changes nothing."""
    gain = brightness * contrast
    mean = int(image.sum()) / image.numel()  # an integer sum does not depend on the number of threads
    pixels = image.float()
    grey = (pixels[0] + pixels[1] + pixels[2]) * (gain * (1 - saturation) / 3) + brightness * (1 - contrast) * mean
    return pixels.mul_(gain * saturation).add_(grey).round_().clamp_(0, 255).to(torch.uint8)


def _crop_start(have: int, want: int, shift: float) -> int:
    slack = have - want
    start = round(random.uniform(min(slack, 0) - shift * want, max(slack, 0) + shift * want))
    return min(max(start, 1 - want), have - 1)  # the window always meets the image
