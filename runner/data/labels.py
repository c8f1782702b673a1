"""The labels of one split, in the form that every format is read into."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from runner.data import images

Corners = tuple[float, float, float, float]
"""Left, top, right and bottom in pixels, where (0, 0) is the image's top left corner."""

PER_IMAGE = ("names", "file_bytes", "sizes", "image_ids")
PER_BOX = ("corners", "class_ids", "difficult", "crowd", "areas")
UNLABELLED = -1


class Box(NamedTuple):
    name: str
    corners: Corners
    difficult: bool = False
    crowd: bool = False
    area: float | None = None  # of its mask, where the file states one


class LabelledImage(NamedTuple):
    name: str  # the path from the data set's folder, or the whole path of an image outside it
    file_bytes: int
    boxes: Sequence[Box]
    size: tuple[int, int] = (0, 0)  # width, height


@dataclass(frozen=True, eq=False)
class Labels:
    """Flat arrays: unlike an object for each box, forked loader workers can read them without copying them."""

    classes: tuple[str, ...]
    names: NDArray[np.str_]  # (images,)
    file_bytes: NDArray[np.int64]  # (images,)
    starts: NDArray[np.int64]  # (images + 1,), each image's first row in the arrays below
    corners: NDArray[np.float32]  # (boxes, 4)
    class_ids: NDArray[np.int64]  # (boxes,), into `classes`
    difficult: NDArray[np.bool_]  # (boxes,)
    crowd: NDArray[np.bool_]  # (boxes,)
    areas: NDArray[np.float64]  # (boxes,), for COCO's size classes
    sizes: NDArray[np.int64]  # (images, 2), width and height
    image_ids: NDArray[Any]  # (images,), as COCO results must name them
    category_ids: Mapping[str, int]  # by class, likewise
    problems: tuple[str, ...] = ()  # what was left out or is in doubt, each naming its file

    @classmethod
    def pack(cls, images: Sequence[LabelledImage], problems: Sequence[str] = ()) -> Self:
        boxes = [box for image in images for box in image.boxes]
        ids = {name: i for i, name in enumerate(sorted({box.name for box in boxes}))}
        return cls(
            classes=tuple(ids),
            names=np.array([image.name for image in images], np.str_),
            file_bytes=np.array([image.file_bytes for image in images], np.int64),
            starts=np.cumsum([0, *(len(image.boxes) for image in images)], dtype=np.int64),
            corners=np.array([box.corners for box in boxes], np.float32).reshape(-1, 4),
            class_ids=np.array([ids[box.name] for box in boxes], np.int64),
            difficult=np.array([box.difficult for box in boxes], np.bool_),
            crowd=np.array([box.crowd for box in boxes], np.bool_),
            areas=np.array([_area(box) for box in boxes], np.float64),
            sizes=np.array([image.size for image in images], np.int64).reshape(-1, 2),
            image_ids=np.arange(1, len(images) + 1),
            category_ids={name: i + 1 for name, i in ids.items()},
            problems=tuple(problems),
        )

    @classmethod
    def join(cls, subsets: Sequence[Self]) -> Self:
        """The images of each in turn, with classes matched by name. Ids are kept as they are, even if they clash."""
        classes = sorted({name for subset in subsets for name in subset.classes})
        subsets = [subset.select_classes(classes) for subset in subsets]
        arrays = {
            field: np.concatenate([getattr(subset, field) for subset in subsets]) for field in PER_IMAGE + PER_BOX
        }
        return cls(
            classes=tuple(classes),
            starts=np.cumsum(np.concatenate([[0], *(np.diff(subset.starts) for subset in subsets)])),
            category_ids={name: i for subset in reversed(subsets) for name, i in subset.category_ids.items()},
            problems=tuple(problem for subset in subsets for problem in subset.problems),
            **arrays,
        )

    def __len__(self) -> int:
        return len(self.names)

    def rows(self, index: int) -> slice:
        """Where the boxes of one image lie."""
        return slice(self.starts[index], self.starts[index + 1])

    def filter_images(self, keep: NDArray[np.bool_]) -> Self:
        """The marked images, and the classes that occur in them."""
        counts = np.diff(self.starts)
        boxes = np.repeat(keep, counts)
        arrays = {field: getattr(self, field)[keep] for field in PER_IMAGE}
        arrays |= {field: getattr(self, field)[boxes] for field in PER_BOX}
        kept = replace(self, starts=np.concatenate([[0], np.cumsum(counts[keep])]), **arrays)
        return kept.select_classes([self.classes[i] for i in np.unique(kept.class_ids)])

    def select_classes(self, classes: Sequence[str]) -> Self:
        """The same images with only the boxes of `classes`, numbered in that order."""
        ids = {name: i for i, name in enumerate(classes)}
        class_ids = np.array([ids.get(name, -1) for name in self.classes], np.int64)[self.class_ids]
        keep = class_ids >= 0
        return replace(
            self,
            classes=tuple(classes),
            starts=np.concatenate([[0], np.cumsum(keep)])[self.starts],
            corners=self.corners[keep],
            class_ids=class_ids[keep],
            difficult=self.difficult[keep],
            crowd=self.crowd[keep],
            areas=self.areas[keep],
        )

    def digest(self) -> str:
        """A hash of the file names, file sizes and boxes. Neither folders nor the order of the classes enter it."""
        used = self.select_classes(sorted(self.classes[i] for i in np.unique(self.class_ids)))
        files = [name.rpartition("/")[2] for name in used.names.tolist()]
        digest = hashlib.sha256(json.dumps([used.classes, files]).encode())
        for array in (used.file_bytes, used.starts, used.corners, used.class_ids, used.difficult, used.crowd):
            digest.update(array.astype("<f8").tobytes())
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Photos:
    """Flat arrays, which forked loader workers can read without copying them."""

    top: Path
    names: NDArray[np.str_]  # paths from `top`
    class_ids: NDArray[np.int64]
    sizes: images.Sizes

    @classmethod
    def of(
        cls, top: Path, names: Sequence[str], sizes: Sequence[tuple[int, int]], class_ids: Sequence[int] | None = None
    ) -> Self:
        ids = [UNLABELLED] * len(names) if class_ids is None else class_ids
        return cls(top, np.array(names, np.str_), np.array(ids, np.int64), np.array(sizes, np.int64).reshape(-1, 2))

    def __len__(self) -> int:
        return len(self.names)

    def path(self, index: int) -> Path:
        return self.top / str(self.names[index])

    def identity(self, index: int) -> tuple[str, int]:
        """What a fingerprint knows of a file: its name and size, and none of its folders."""
        path = self.path(index)
        return path.name, path.stat().st_size


def size_or_problem(path: Path) -> tuple[int, int] | str:
    """An image's width and height, or why it cannot be read, judged by its header."""
    try:
        return images.read_header(path).size
    except images.UNREADABLE as error:
        return f"left out, as it cannot be read ({error})"


def digest(rows: Iterable[object]) -> str:
    """The fingerprint of a split, from a row of plain values for each sample."""
    hashed = hashlib.sha256()
    for row in rows:
        hashed.update(ascii(row).encode())
    return hashed.hexdigest()


def _area(box: Box) -> float:
    left, top, right, bottom = box.corners
    return (right - left) * (bottom - top) if box.area is None else box.area
