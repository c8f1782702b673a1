"""Augment a detector's training images and their boxes, as its `augment` section says."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, WrapValidator, model_validator
from torch import Tensor

from runner import Section, added
from runner.config.keys import NamesCode
from runner.data.fixed_views import Views
from runner.data.transforms import (
    Fit,
    ImageWithBoxes,
    Outline,
    Size,
    adjust_colour,
    blur,
    crop,
    flip,
    join,
    placement,
    rotate,
    shift_hue,
    stretch,
    transpose,
)


def _ascending(zooms: tuple[float, float]) -> tuple[float, float]:
    if zooms[0] > zooms[1]:
        raise ValueError("write the smaller zoom first")
    return zooms


Fraction = Annotated[float, Field(ge=0, le=1)]
Zoom = Annotated[float, Field(ge=0.1, le=4)]
Zooms = Annotated[tuple[Zoom, Zoom], AfterValidator(_ascending)]

# A task that is built by hand may be given the object itself.
ImportPath = Annotated[
    str | None, NamesCode, WrapValidator(lambda value, check: value if callable(value) else check(value))
]

MOSAIC_CENTRE_RANGE = 0.25, 0.75  # where a mosaic's tiles may meet, as fractions of the input's size


class Augment(Section):
    """Random changes to training images. Evaluation never augments."""

    horizontal_flip: Fraction = 0.5
    """The probability of mirroring left and right."""
    vertical_flip: Fraction = 0.0
    """The probability of mirroring top and bottom, for images that have no up (microscopy, aerial)."""
    scale: Zooms = (0.6, 1.4)
    """The least and the greatest zoom. Above 1 the input is a random crop; below 1 it is padded. `1 1` is off."""
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """How much further the crop may move past the image's edges, as a fraction of the input's size."""
    min_visible: Fraction = 0.25
    """A box is dropped when the crop leaves less than this fraction of its area."""
    colour: Fraction = 0.2
    """The greatest relative change of brightness, of contrast and of saturation."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = added(0.0)
    """The greatest shift of hue, as a fraction of the colour wheel."""
    blur: Fraction = added(0.0)
    """The probability of a Gaussian blur."""
    blur_sigma: Annotated[float, Field(ge=0.1, le=16)] = added(1.5)
    """The greatest standard deviation of that blur, in input pixels."""
    rotation: Annotated[float, Field(ge=0, le=180)] = added(0.0)
    """The greatest rotation either way, in degrees."""
    outline: Outline = added("ellipse")
    """What a rotated box is fitted to: the `ellipse` inside the old box, or the whole `rectangle`, which grows."""
    transpose: Fraction = added(0.0)
    """The probability of swapping x and y. With both flips it gives every quarter turn, and boxes stay exact."""
    mosaic: Fraction = added(0.0)
    """The probability that the input is four tiles, cut from this image and from three others."""
    views: Views = added(0)
    """Limit each image to this many fixed views, so that a frozen backbone's features can be cached. The first is
    plain, the second is mirrored if flips are on, and the others are augmented. 0 is no limit.
    """
    transform: ImportPath = added(None)
    """Your own transform, applied last, as `file.py:name` or `package.module:name`: a function of the image and its
    `Instances`, or a pipeline of albumentations or of torchvision's v2.
    """

    @property
    def own_transform(self) -> Any:
        """The value of `transform`, unless a subclass has a key of that name with a meaning of its own."""
        return self.transform if NamesCode in type(self).model_fields["transform"].metadata else None

    @model_validator(mode="after")
    def _views_stay_fixed(self) -> Self:
        if self.own_transform is not None and self.views:
            raise ValueError("a transform of your own cannot be held to fixed views; set augment/views=0")
        return self


def augment(
    sample: ImageWithBoxes, size: Size, fit: Fit, settings: Augment, random_sample: Callable[[], ImageWithBoxes]
) -> ImageWithBoxes:
    """Make a randomly augmented input from a sample. It draws from `random`, which the runner seeds for each sample.

    An added option draws no number while it is off, so that runs which began without it resume exactly.

    Args:
        sample: The decoded image and its boxes.
        size: The input's width and height in pixels.
        fit: How the image would be brought to `size` without augmentation, which is what a zoom of 1 means.
        settings: The `augment` section.
        random_sample: Returns another image of the data set. A mosaic calls it three times.
    """
    if not _happens(settings.mosaic):
        augmented = _random_window(sample, size, size, fit, settings)
    else:
        x, y = (round(side * random.uniform(*MOSAIC_CENTRE_RANGE)) for side in size)
        samples = [sample, random_sample(), random_sample(), random_sample()]
        random.shuffle(samples)
        rows = []
        for height in (y, size[1] - y):
            tiles = [_random_window(samples.pop(), size, (width, height), fit, settings) for width in (x, size[0] - x)]
            rows.append(join(tiles, axis=0))
        augmented = join(rows, axis=1)
    image = jitter_colour(augmented.image, settings.colour, settings.hue)
    if _happens(settings.blur):
        image = blur(image, random.uniform(0.1, settings.blur_sigma))
    return replace(augmented, image=image)


def jitter_colour(image: Tensor, colour: float, hue: float) -> Tensor:
    """Randomly change `image`, uint8 (3, height, width), within the limits `colour` and `hue` of `[augment]`."""
    if colour:
        image = adjust_colour(image, *(1 + random.uniform(-colour, colour) for _ in range(3)))
    if hue:
        image = shift_hue(image, random.uniform(-hue, hue))
    return image


def _random_window(sample: ImageWithBoxes, size: Size, window: Size, fit: Fit, settings: Augment) -> ImageWithBoxes:
    """Zoom, rotate, crop and flip `sample` to a size of `window`. A zoom of 1 is its scale in an input of `size`."""
    zoom = math.exp(random.uniform(*map(math.log, settings.scale)))
    _, (width, height) = placement(sample.full_size or sample.size, size, fit)
    sample = stretch(sample, (max(round(width * zoom), 1), max(round(height * zoom), 1)))
    if _happens(settings.transpose):
        sample = transpose(sample)
    left, top = (_crop_start(sample.size[axis], window[axis], settings.shift) for axis in (0, 1))
    if settings.rotation:
        width, height = sample.size
        sample = rotate(sample, random.uniform(-settings.rotation, settings.rotation), settings.outline)
        left = _clamp_start(left + (sample.size[0] - width) // 2, sample.size[0], window[0])
        top = _clamp_start(top + (sample.size[1] - height) // 2, sample.size[1], window[1])
    sample = crop(sample, (left, top), window, settings.min_visible)
    if random.random() < settings.horizontal_flip:
        sample = flip(sample, axis=0)
    if random.random() < settings.vertical_flip:
        sample = flip(sample, axis=1)
    return sample


def _happens(probability: float) -> bool:
    """Return true with `probability`, drawing no random number if that is 0."""
    return probability > 0 and random.random() < probability


def _crop_start(image_side: int, window_side: int, shift: float) -> int:
    """Draw where a window starts along one axis. It may pass the image's edges by `shift` of its own side."""
    slack = image_side - window_side
    start = round(random.uniform(min(slack, 0) - shift * window_side, max(slack, 0) + shift * window_side))
    return _clamp_start(start, image_side, window_side)


def _clamp_start(start: int, image_side: int, window_side: int) -> int:
    """Return the nearest `start` at which the window still overlaps the image by a pixel."""
    return min(max(start, 1 - window_side), image_side - 1)
