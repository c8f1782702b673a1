"""The `data` section of a detector, and the samples and batches that it leads to."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, field_validator
from torch import Tensor
from torch.utils.data import Dataset

from runner import Section
from runner.data.augment import Augment, Scene, augment, stretch
from runner.data.labels import Labels
from runner.data.sources import Source

Side = Annotated[int, Field(ge=64, le=4096)]


class DetectionData(Section):
    """Where the images and labels are, and how the network sees them."""

    root: Annotated[Literal["generated:shapes"] | Path, Field(union_mode="left_to_right")]
    """A Pascal VOC folder, or `generated:shapes` for a built-in set that needs no download."""
    size: tuple[Side, Side] = (512, 512)
    """The network's input in pixels, width first: `320`, `320 240` or `320x240`. Images are stretched to it."""
    classes: tuple[str, ...] = ()
    """The classes to detect, in this order; other objects are background. By default all of them, sorted by name."""

    @field_validator("size", mode="before")
    @classmethod
    def _width_and_height(cls, size: Any) -> list[str]:
        parts = size if isinstance(size, list | tuple) else [size]
        sides = re.split(r"\s*[xX\u00d7,]\s*|\s+", " ".join(map(str, parts)).strip())
        if len(sides) > 2:
            raise ValueError("write one side, or a width and a height, such as 320 or 320x240")
        return sides * 2 if len(sides) == 1 else sides

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if repeated := sorted({name for name in classes if classes.count(name) > 1}):
            raise ValueError(f"name {', '.join(repeated)} only once")
        return classes


@dataclass(frozen=True)
class Original:
    """An image's labels in its own pixels, which is where it is scored."""

    name: str
    size: tuple[int, int]  # width, height
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    difficult: NDArray[np.bool_]

    def restore(self, boxes: Tensor, input_size: tuple[int, int]) -> Tensor:
        """Take corners from the pixels of an input that was not augmented to the original's, and clip them."""
        limits = boxes.new_tensor(self.size * 2)
        return (boxes * limits / boxes.new_tensor(input_size * 2)).clamp(min=0).minimum(limits)


Sample = tuple[Scene, Original]


class Batch(TypedDict):
    images: Tensor  # uint8 (batch, 3, height, width)
    boxes: list[Tensor]  # each (boxes, 4), corners in the input's pixels
    labels: list[Tensor]  # each (boxes,)
    originals: list[Original]


@dataclass(frozen=True, eq=False)
class DetectionSet(Dataset[Sample]):
    source: Source
    labels: Labels
    size: tuple[int, int]
    augment: Augment | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        labels, name, rows = self.labels, str(self.labels.names[index]), self.labels.rows(index)
        pixels = self.source.pixels(name)
        size = pixels.shape[1], pixels.shape[0]
        original = Original(name, size, labels.corners[rows], labels.class_ids[rows], labels.difficult[rows])
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        scene = Scene(image, torch.tensor(original.boxes), torch.tensor(original.labels))
        return augment(scene, self.size, self.augment) if self.augment else stretch(scene, self.size), original


def collate(samples: list[Sample]) -> Batch:
    scenes = [scene for scene, _ in samples]
    return Batch(
        images=torch.stack([scene.image for scene in scenes]),
        boxes=[scene.boxes for scene in scenes],
        labels=[scene.labels for scene in scenes],
        originals=[original for _, original in samples],
    )
