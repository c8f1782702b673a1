"""A detector's samples and batches."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from runner.data.augment import Augment, Scene, augment, stretch
from runner.data.labels import Labels
from runner.data.sources import Source


@dataclass(frozen=True)
class Original:
    """An image's labels in its own pixels, which is where it is scored."""

    name: str
    size: tuple[int, int]  # width, height
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    difficult: NDArray[np.bool_]
    crowd: NDArray[np.bool_]
    areas: NDArray[np.float64]
    image_id: int | str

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
        columns = labels.corners, labels.class_ids, labels.difficult, labels.crowd, labels.areas
        corners, class_ids, difficult, crowd, areas = (column[rows] for column in columns)
        original = Original(name, size, corners, class_ids, difficult, crowd, areas, labels.image_ids[index].item())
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
