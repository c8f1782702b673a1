"""The data of the task `keypoints`: its section and its samples, each a crop around one object's box."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, field_validator
from torch import Tensor
from torch.utils.data import Dataset

from runner import Section, added
from runner.data.augment import jitter_colour
from runner.data.decoding import Decoder, RequiredResolution
from runner.data.fixed_views import fixed_view
from runner.data.images import Sizes, read_image
from runner.data.inspection.samples import FromFiles, SampleFiles
from runner.data.labels import Corners, digest
from runner.data.section import (
    Fold,
    Group,
    GroupCopies,
    LocalPath,
    Names,
    Sides,
    SplitSubsets,
    assignments,
)
from runner.data.views import View, ViewAugment, max_reductions


class PoseData(Section):
    """Where the images and keypoints are, and how the network sees each object."""

    root: LocalPath
    """A COCO keypoints folder, or one JSON file of it."""
    size: Sides = (128, 128)
    """The crop in pixels, width first: `128`, `192 256` or `192x256`."""
    classes: Names = ()
    """The categories to use. By default all that have keypoints."""
    splits: SplitSubsets = ()
    """Which JSON files make each split, as in `train=train2017, val=val2017`. By default they are found by name."""
    padding: Annotated[float, Field(ge=1, le=4)] = 1.25
    """The crop is the box, grown by this factor and then to the shape of `size`."""
    flip_pairs: tuple[str, ...] = ()
    """Keypoints that trade places in a mirror, as in `port=starboard`. Left and right names do by themselves."""
    group: Group = added(None)
    """A regular expression for the part of a file name that related images share, such as `^video\\d+`. They stay on
    one side of a split that is held out.
    """
    fold: Fold = added(None)
    """As in `2/5`: pool `train` and `val`, divide them into 5 folds, and make the second one `val`."""
    group_copies: GroupCopies = added(False)
    """Keep files that have the same bytes on one side of a fold, or of a split that is held out."""

    @field_validator("flip_pairs")
    @classmethod
    def _pairs(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        """Normalise the spelling and order, so that equal choices give equal run ids."""
        pairs = [sorted(entry.split("=")) for entry in assignments(entries)]
        names = [name for pair in pairs for name in pair]
        if not all(len(pair) == 2 and all(pair) for pair in pairs) or len(set(names)) < len(names):
            raise ValueError("write each pair as NAME=NAME, and no name twice")
        return tuple(sorted("=".join(pair) for pair in pairs))


class ObjectMetadata(NamedTuple):
    """An object's box and ground truth in its image's original pixels, in which keypoints are scored."""

    image: str
    box: Corners
    points: NDArray[np.float64] | None  # (points, 3): x, y and visibility; None outside any data set
    view: View


class Sample(NamedTuple):
    """One object's crop, with its keypoints and its metadata."""

    image: Tensor  # uint8 (3, height, width)
    points: Tensor  # (points, 2), in the crop's pixels
    labelled: Tensor  # bool (points,), false also for a point outside the crop
    original: ObjectMetadata


class Batch(TypedDict):
    """The fields of `Sample`, stacked along a first dimension."""

    images: Tensor
    points: Tensor
    labelled: Tensor
    originals: list[ObjectMetadata]


@dataclass(frozen=True, eq=False)
class Objects:
    """The objects of one split as flat arrays, which forked loader workers can read without copying them."""

    top: Path
    images: NDArray[np.str_]  # (objects,)
    file_bytes: NDArray[np.int64]  # (objects,)
    image_ids: NDArray[np.int64]  # (objects,), counting the distinct images from 0
    image_sizes: Sizes  # (objects, 2)
    boxes: NDArray[np.float64]  # (objects, 4)
    points: NDArray[np.float64]  # (objects, the model's points, 3)

    def digest(self, names: Sequence[str]) -> str:
        """Hash the file names, file sizes, boxes and labelled keypoints, which are called `names`.

        Neither folders nor the order of the keypoints enter the hash.
        """
        rows = zip(self.images.tolist(), self.file_bytes.tolist(), self.boxes.tolist(), self.points, strict=True)
        return digest(
            (
                image.rpartition("/")[2],
                size,
                box,
                sorted(p for p in zip(names, points.tolist(), strict=True) if p[1][2]),
            )
            for image, size, box, points in rows
        )


@dataclass(frozen=True, eq=False)
class PoseSet(FromFiles, Dataset[Sample]):
    """A data set with a crop for each object. In a mirrored crop, left and right keypoints trade places."""

    objects: Objects
    data: PoseData
    mirrored: Sequence[int]  # for each keypoint, the one that it becomes in a mirror
    augment: ViewAugment | None = None
    decoder: Decoder = field(default_factory=Decoder)

    def __len__(self) -> int:
        return len(self.objects.images)

    def __getitem__(self, index: int) -> Sample:
        with fixed_view(self.augment, index) as augment:
            return self._crop(index, augment)

    def sample_files(self) -> SampleFiles:
        """Say which image each object is in."""
        return SampleFiles(self.objects.top, np.unique(self.objects.images), self.objects.image_ids[:, None])

    def _crop(self, index: int, augment: ViewAugment | None) -> Sample:
        name, box, points = str(self.objects.images[index]), self.objects.boxes[index], self.objects.points[index]
        corners: Corners = tuple(box.tolist())
        view = plain_view(corners, self.data)
        if augment:
            view = view.jittered(augment)
        read = functools.partial(read_image, self.objects.top / name)
        whole = Image.fromarray(self.decoder.pixels(self.objects.image_ids[index], read))
        image = view.on_reduced(whole, tuple(self.objects.image_sizes[index])).render(whole)
        reordered = points[list(self.mirrored)] if view.mirrors else points
        positions = view.to_input(reordered[:, :2])
        labelled = (reordered[:, 2] > 0) & (positions >= 0).all(1) & (positions <= self.data.size).all(1)
        return Sample(
            jitter_colour(image, augment.colour, augment.hue) if augment else image,
            torch.tensor(positions, dtype=torch.float32),
            torch.tensor(labelled),
            ObjectMetadata(name, corners, points, view),
        )


def required_resolution(objects: Objects, data: PoseData, augment: ViewAugment) -> RequiredResolution:
    """Find how much smaller each image of `objects` can be decoded, for the crops of `data` and the zoom of `augment`.

    An image's smallest object decides, since its crop needs the most detail.
    """
    sides = data.padding * (objects.boxes[:, 2:] - objects.boxes[:, :2])
    firsts = np.unique(objects.image_ids, return_index=True)[1]
    reductions = np.full(len(firsts), np.inf)
    np.minimum.at(reductions, objects.image_ids, max_reductions(sides, data.size, "letterbox", augment))
    return RequiredResolution(objects.images[firsts], objects.image_sizes[firsts], reductions)


def plain_view(box: Corners, data: PoseData) -> View:
    """Return the unaugmented crop around `box`, with the padding and size of `data`."""
    return View.of(box, data.size, "letterbox", data.padding)


def unlabelled(image: Image.Image, name: str, box: Corners, data: PoseData, count: int) -> Sample:
    """Make the sample of an object that has no ground truth.

    Args:
        image: The whole image.
        name: The image's name in the record.
        box: The object's left, top, right and bottom in the image's pixels.
        data: The `data` section.
        count: The number of the model's keypoints.
    """
    view = plain_view(box, data)
    nothing = torch.zeros(count, dtype=torch.bool)
    return Sample(view.render(image), torch.zeros(count, 2), nothing, ObjectMetadata(name, box, None, view))


def collate(samples: Sequence[Sample]) -> Batch:
    """Stack `samples` into a batch, keeping their metadata as a list."""
    images, points, labelled, originals = zip(*samples, strict=True)
    return Batch(
        images=torch.stack(images),
        points=torch.stack(points),
        labelled=torch.stack(labelled),
        originals=list(originals),
    )
