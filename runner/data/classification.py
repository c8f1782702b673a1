"""Whole images as samples, each with its class if it has one."""

import functools
from dataclasses import dataclass, field
from typing import TypedDict

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from runner.data.decoding import Decoder, RequiredResolution
from runner.data.images import read_image
from runner.data.labels import Photos
from runner.data.section import FolderData
from runner.data.transforms import Size
from runner.data.views import View, ViewAugment, jitter_colour, max_reductions


class Sample(TypedDict):
    image: Tensor  # uint8 (3, height, width)
    label: int  # or UNLABELLED
    name: str


class Batch(TypedDict):
    image: Tensor  # uint8 (batch, 3, height, width)
    label: Tensor
    name: list[str]


@dataclass(frozen=True, eq=False)
class ClassificationSet(Dataset[Sample]):
    photos: Photos
    data: FolderData
    augment: ViewAugment | None = None
    decoder: Decoder = field(default_factory=Decoder)

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> Sample:
        pixels = self.decoder.pixels(index, functools.partial(read_image, self.photos.path(index)))
        image = as_input(Image.fromarray(pixels), self.data, self.augment, tuple(self.photos.sizes[index]))
        return Sample(image=image, label=int(self.photos.class_ids[index]), name=str(self.photos.names[index]))


def required_resolution(photos: Photos, data: FolderData, augment: ViewAugment) -> RequiredResolution:
    return RequiredResolution(photos.names, photos.sizes, max_reductions(photos.sizes, data.size, data.fit, augment))


def as_input(
    image: Image.Image, data: FolderData, augment: ViewAugment | None = None, full_size: Size | None = None
) -> Tensor:
    """`full_size` is that of the file, where `image` may be a reduced one."""
    full_size = full_size or image.size
    view = View.of((0, 0, *full_size), data.size, data.fit).on_reduced(image, full_size)
    return view.render(image) if augment is None else jitter_colour(view.jittered(augment).render(image), augment)
