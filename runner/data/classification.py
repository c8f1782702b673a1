"""Whole images as samples, each with its class if it has one."""

from dataclasses import dataclass
from typing import TypedDict

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from runner.data.image_section import FolderData
from runner.data.photos import Photos
from runner.data.views import View, ViewAugment, open_image, retouch


class Sample(TypedDict):
    image: Tensor  # uint8 (3, height, width)
    label: int  # or UNLABELLED
    name: str


class Batch(TypedDict):
    image: Tensor  # uint8 (batch, 3, height, width)
    label: Tensor
    name: list[str]


@dataclass(frozen=True, eq=False)
class PhotoSet(Dataset[Sample]):
    photos: Photos
    data: FolderData
    augment: ViewAugment | None = None

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> Sample:
        image = as_input(open_image(self.photos.path(index)), self.data, self.augment)
        return Sample(image=image, label=int(self.photos.class_ids[index]), name=str(self.photos.names[index]))


def as_input(image: Image.Image, data: FolderData, augment: ViewAugment | None = None) -> Tensor:
    view = View.of((0, 0, *image.size), data.size, data.fit)
    return view.render(image) if augment is None else retouch(view.jittered(augment).render(image), augment)
