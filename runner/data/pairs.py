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

from runner import InputError
from runner.data.classification import ClassificationSet
from runner.data.decoding import SharedImages
from runner.data.formats.class_folders import ClassFolders, find_classes, list_images
from runner.data.formats.holding_out import HoldOut
from runner.data.formats.pairs_file import PairTable, split_pairs
from runner.data.formats.splits import name_hash
from runner.data.formats.validate import report
from runner.data.inspection.samples import FromFiles, SampleFiles
from runner.data.labels import UNLABELLED, ImageFiles, digest
from runner.data.section import FolderData, LocalPath
from runner.errors import suggest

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
        return _class_boundaries(self.images.photos)


def fixed_pairs(photos: ImageFiles, partners: int) -> Rows:
    """Pair each of `photos` with up to `partners` images of its own class, and as many of others.

    Partners are chosen by a hash of the image's name, so that no seed changes them. No pair comes twice.
    """
    boundaries, pairs = _class_boundaries(photos), set()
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


class PairSplits:
    """The images and pairs of each split that the section `data` describes. Nothing is read until it is asked for."""

    def __init__(self, data: PairData) -> None:
        self.data = data
        self._splits: dict[str, tuple[ImageFiles, Rows] | None] = {}

    @property
    def is_listed(self) -> bool:
        """Whether `data/root` is a pairs file, rather than class folders."""
        return self.data.root.is_file()

    def photos(self, split: str) -> ImageFiles | None:
        """Return the images of `split`, each once, or None if there is no such split."""
        if not self.is_listed:
            return self._folders.photos(split)
        found = self.pairs(split)
        return None if found is None else found[0]

    def pairs(self, split: str) -> tuple[ImageFiles, Rows] | None:
        """Return the images of `split` and its fixed pairs, or None if there is no such split.

        A split that lacks either same or different pairs is refused.
        """
        if split not in self._splits:
            found = self._listed(split) if self.is_listed else self._paired(split)
            if found is not None and len(set(found[1][:, 2].tolist())) < 2:
                raise InputError(
                    f"The {split} split of {self.data.root} has {len(found[1])} pairs, and needs both same and "
                    "different ones. Add images or pairs to it, or change data/val_share or data/test_share."
                )
            self._splits[split] = found
        return self._splits[split]

    def check_training(self) -> None:
        """Refuse data from which no same and different training pairs can be made."""
        if not self.is_listed:
            find_classes(self.data)
        elif self.pairs("train") is None:
            raise InputError(f"{self.data.root} leaves no pairs to train on. Mark some as train in a split column.")
        photos = self.photos("train")
        if not self.is_listed and photos is not None and not 1 < len(_class_boundaries(photos)) - 1 < len(photos):
            raise InputError(f"{self.data.root} needs training images of two classes, and two of one class. Add some.")

    def fingerprint(self, split: str) -> str | None:
        """Hash the pairs of `split`, or return None if there is no such split.

        Training pairs from class folders are random, so there the images and their classes are hashed instead.
        """
        if split == "train" and not self.is_listed:
            return self._folders.fingerprint(split)
        if (found := self.pairs(split)) is None:
            return None
        files = [found[0].identity(i) for i in range(len(found[0]))]
        return digest((files[first], files[second], same) for first, second, same in found[1].tolist())

    @functools.cached_property
    def _folders(self) -> ClassFolders:
        if self.data.classes:
            found = {name for classes in list_images(self.data).splits.values() for name in classes}
            if unknown := [name for name in self.data.classes if name not in found]:
                raise InputError(
                    f"data/classes names {unknown[0]}, which is not in {self.data.root}. {suggest(unknown[0], found)}"
                )
        return ClassFolders(self.data, None)

    @functools.cached_property
    def _file(self) -> PairTable:
        if self.data.classes:
            raise InputError(f"The pairs file {self.data.root} has no classes. Remove the key: -m data/classes=")
        pairing = split_pairs(self.data.root, self.data.test_share, self.data.val_share, HoldOut.of(self.data))
        report(self.data.root, tuple(pairing.notes))
        return pairing

    def _listed(self, split: str) -> tuple[ImageFiles, Rows] | None:
        if (pairs := self._file.splits.get(split)) is None:
            return None
        ids = {name: i for i, name in enumerate(sorted({name for pair in pairs for name in (pair.first, pair.second)}))}
        rows = np.array([(ids[pair.first], ids[pair.second], pair.same) for pair in pairs], np.int64)
        return ImageFiles.of(self.data.root.parent, list(ids), [self._file.sizes[name] for name in ids]), rows

    def _paired(self, split: str) -> tuple[ImageFiles, Rows] | None:
        photos = self._folders.photos(split)
        return None if photos is None else (photos, fixed_pairs(photos, self.data.partners))


def _class_boundaries(photos: ImageFiles) -> NDArray[np.int64]:
    """Return the index at which each class begins, and where the last ends. A class's images are adjacent."""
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
