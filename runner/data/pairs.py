"""Pairs of images as samples: drawn from class folders, or listed in a file."""

import functools
import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.utils.data import Dataset

from runner.data.classification import ClassificationSet
from runner.data.decoding import SharedImages
from runner.data.formats.splits import name_hash
from runner.data.inspection.samples import FromFiles, SampleFiles
from runner.data.labels import UNLABELLED, ImageFiles
from runner.data.section import FolderData, LocalPath

Rows = NDArray[np.int64]
"""Shape (pairs, 3): the indices of two images, and 1 if they are the same."""


class PairData(FolderData):
    """Where the images are, how they are paired, and how the network sees them."""

    root: LocalPath
    """Class folders as for `classify`, or a pairs file with a line such as `a.jpg,b.jpg,1` for each pair."""
    partners: Annotated[int, Field(ge=1, le=1000)] = 5
    """With class folders, each scored image is paired with this many of its own class, and as many of others."""
    reference: Path | None = None
    """For `runner predict`: an image with which every other is compared."""


class Sample(NamedTuple):
    """A pair of images and whether they show the same thing, or a single image to embed."""

    images: Sequence[Tensor]  # one or two, each uint8 (3, height, width)
    names: Sequence[str]
    same: int = UNLABELLED  # otherwise 1 or 0


class Batch(TypedDict):
    """A batch of pairs. All images lie in one tensor, and `members` says which belong to each pair."""

    images: Tensor  # uint8 (images, 3, height, width)
    names: list[str]  # of `images`
    members: Tensor  # (batch, 1 or 2), into `images`
    same: Tensor  # (batch,)


def collate(samples: Sequence[Sample], deduplicate: bool) -> Batch:
    """Stack `samples` into a batch. With `deduplicate`, an image that is in several pairs is in it only once."""
    images: list[Tensor] = []
    names: list[str] = []
    known: dict[str, int] = {}
    members = []
    for sample in samples:
        for image, name in zip(sample.images, sample.names, strict=True):
            # Pixels are compared too, because all frames of a video have the same name.
            if not (deduplicate and name in known and torch.equal(image, images[known[name]])):
                known[name] = len(images)
                images.append(image)
                names.append(name)
            members.append(known[name])
    return Batch(
        images=torch.stack(images),
        names=names,
        members=torch.tensor(members).view(len(samples), -1),
        same=torch.tensor([sample.same for sample in samples]),
    )


@dataclass(frozen=True, eq=False)
class SingleImages(Dataset[Sample]):
    """A data set of unpaired images, for extracting their embeddings."""

    images: ClassificationSet

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        sample = self.images[index]
        return Sample([sample["image"]], [sample["name"]])


@dataclass(frozen=True, eq=False)
class ListedPairs(FromFiles, Dataset[Sample]):
    """A data set of fixed pairs of `images`, one for each of `rows`."""

    images: ClassificationSet
    rows: Rows
    inputs: SharedImages | None = None  # caches the finished inputs, so only for images that are not augmented

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Sample:
        *members, same = self.rows[index].tolist()
        return Sample([self._input(i) for i in members], [str(self.images.photos.names[i]) for i in members], same)

    def sample_files(self) -> SampleFiles:
        """Say which two images each pair shows."""
        return self.images.sample_files()._replace(rows=self.rows[:, :2])

    def _input(self, index: int) -> Tensor:
        if self.inputs is None:
            return self.images[index]["image"]
        pixels = self.inputs.get(index, lambda: self.images[index]["image"].permute(1, 2, 0).numpy())
        return torch.from_numpy(pixels.copy()).permute(2, 0, 1)


@dataclass(frozen=True, eq=False)
class RandomPairs(FromFiles, Dataset[Sample]):
    """A data set that gives each image a new random partner, which is of its own class half of the time."""

    images: ClassificationSet

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        start, end = _class_span(self._boundaries, index)
        same = end - start > 1 and random.random() < 0.5
        draw = random.randrange(end - start - 1 if same else len(self) - (end - start))
        first, second = self.images[index], self.images[_partner(index, start, end, same, draw)]
        return Sample([first["image"], second["image"]], [first["name"], second["name"]], int(same))

    def sample_files(self) -> SampleFiles:
        """Say which image each pair begins with. Its partner is another of those."""
        return self.images.sample_files()

    @functools.cached_property
    def _boundaries(self) -> NDArray[np.int64]:
        return class_boundaries(self.images.photos)


def fixed_pairs(photos: ImageFiles, partners: int) -> Rows:
    """Pair each of `photos` with up to `partners` images of its own class, and as many of others.

    Partners are chosen by a hash of the image's name, so that no seed changes them. No pair comes twice.
    """
    boundaries, pairs = class_boundaries(photos), set()
    for index in range(len(photos)):
        start, end = _class_span(boundaries, index)
        name = name_hash(str(photos.names[index]))
        for same, choices in ((True, end - start - 1), (False, len(photos) - (end - start))):
            draws: set[int] = set()
            hashed = name + bytes([same])
            while len(draws) < min(partners, choices):
                hashed = hashlib.sha256(hashed).digest()
                draws.add(int.from_bytes(hashed) % choices)
            pairs |= {(*sorted((index, _partner(index, start, end, same, draw))), same) for draw in draws}
    return np.array(sorted(pairs), np.int64).reshape(-1, 3)


def class_boundaries(photos: ImageFiles) -> NDArray[np.int64]:
    """Return the index at which each class begins in `photos`, and where the last ends. A class is all in a row."""
    return np.concatenate([[0], np.flatnonzero(np.diff(photos.class_ids)) + 1, [len(photos)]])


def _class_span(boundaries: NDArray[np.int64], index: int) -> tuple[int, int]:
    """Return the start and end of the class that image `index` belongs to."""
    position = np.searchsorted(boundaries, index, side="right")
    return int(boundaries[position - 1]), int(boundaries[position])


def _partner(index: int, start: int, end: int, same: bool, draw: int) -> int:
    """Return the index of the `draw`-th other image in the class from `start` to `end` if `same`, else outside it."""
    if same:
        return start + draw + (start + draw >= index)
    return draw if draw < start else draw + end - start
