"""Whole images as samples, each with its class if it has one."""

import functools
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from runner.data.augment import jitter_colour
from runner.data.decoding import Decoder, RequiredResolution
from runner.data.fixed_views import fixed_view
from runner.data.images import read_image
from runner.data.inspection.samples import FromFiles, SampleFiles
from runner.data.labels import ImageFiles
from runner.data.section import FolderData
from runner.data.transforms import Size
from runner.data.views import View, ViewAugment, max_reductions


class Sample(TypedDict):
    """One image as the network's input, with its class index and its name."""

    image: Tensor  # uint8 (3, height, width)
    label: int  # or UNLABELLED
    name: str


class Batch(TypedDict):
    """A batch of `Sample`s, as torch's default collation makes it."""

    image: Tensor  # uint8 (batch, 3, height, width)
    label: Tensor
    name: list[str]


@dataclass(frozen=True, eq=False)
class ClassificationSet(FromFiles, Dataset[Sample]):
    """A data set of whole images with their classes. Without `augment`, samples are not random."""

    photos: ImageFiles
    data: FolderData
    augment: ViewAugment | None = None
    decoder: Decoder = field(default_factory=Decoder)

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> Sample:
        pixels = self.decoder.pixels(index, functools.partial(read_image, self.photos.path(index)))
        with fixed_view(self.augment, index) as augment:
            image = as_input(Image.fromarray(pixels), self.data, augment, tuple(self.photos.sizes[index]))
        return Sample(image=image, label=int(self.photos.class_ids[index]), name=str(self.photos.names[index]))

    def sample_classes(self) -> list[list[int]]:
        """Each sample's class, for `train/sampling`."""
        return [[number] for number in self.photos.class_ids.tolist()]

    def sample_files(self) -> SampleFiles:
        """Say which image each sample is."""
        return SampleFiles(self.photos.top, self.photos.names, np.arange(len(self.photos))[:, None])


def required_resolution(photos: ImageFiles, data: FolderData, augment: ViewAugment) -> RequiredResolution:
    """Find how much smaller each of `photos` can be decoded, for the input size of `data` and the zoom of `augment`."""
    return RequiredResolution(photos.names, photos.sizes, max_reductions(photos.sizes, data.size, data.fit, augment))


def as_input(
    image: Image.Image, data: FolderData, augment: ViewAugment | None = None, full_size: Size | None = None
) -> Tensor:
    """Make the network's input, uint8 (3, height, width), from an image.

    Args:
        image: The whole image, which may have been decoded smaller than its file.
        data: The `data` section, which gives the input's size and fit.
        augment: The random changes to apply, if any.
        full_size: The file's width and height, if `image` was decoded smaller.
    """
    full_size = full_size or image.size
    view = View.of((0, 0, *full_size), data.size, data.fit).on_reduced(image, full_size)
    if augment is None:
        return view.render(image)
    return jitter_colour(view.jittered(augment).render(image), augment.colour, augment.hue)
