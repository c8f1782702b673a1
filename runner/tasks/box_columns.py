"""A detector's records as arrays with a row for each box, so that scoring has no Python loop over boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

Record = dict[str, Any]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Objects:
    """The true boxes of all records, in the records' order."""

    images: Integers  # positions among the records
    labels: Integers  # positions among the classes
    boxes: Floats  # (objects, 4): left, top, right, bottom
    areas: Floats
    difficult: Flags
    crowd: Flags

    @cached_property
    def counts(self) -> Flags:
        """Those that a detector has to find."""
        return ~(self.difficult | self.crowd)


@dataclass(frozen=True)
class Found:
    """The detections of all records, in the records' order."""

    images: Integers
    labels: Integers
    boxes: Floats
    scores: Floats


def columns(records: Sequence[Record], classes: Sequence[str]) -> tuple[Objects, Found]:
    truths = [record["truth"] for record in records]
    objects = Objects(
        *_labelled_boxes(truths, classes),
        areas=np.fromiter(_joined(truths, "areas"), np.float64),
        difficult=np.fromiter(_joined(truths, "difficult"), bool),
        crowd=np.fromiter(_joined(truths, "crowd"), bool),
    )
    return objects, Found(*_labelled_boxes(records, classes), np.fromiter(_joined(records, "scores"), np.float64))


def _labelled_boxes(parts: Sequence[Record], classes: Sequence[str]) -> tuple[Integers, Integers, Floats]:
    ids = {name: number for number, name in enumerate(classes)}
    images = np.repeat(np.arange(len(parts)), [len(part["boxes"]) for part in parts])
    labels = np.fromiter(map(ids.__getitem__, _joined(parts, "labels")), np.int64)
    # Faster than np.array, which first walks nested lists to learn their shape.
    corners = np.fromiter(chain.from_iterable(_joined(parts, "boxes")), np.float64)
    return images, labels, corners.reshape(len(images), 4)


def _joined(parts: Sequence[Record], key: str) -> Iterator[Any]:
    for position, part in enumerate(parts):
        if len(part[key]) != len(part["boxes"]):  # it would shift the rows of every later record
            raise ValueError(f"Record {position} has {len(part['boxes'])} boxes but {len(part[key])} in {key!r}.")
    return chain.from_iterable(part[key] for part in parts)
