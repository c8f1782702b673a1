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


@dataclass(frozen=True)
class Matches:
    """A split's detections, best first, without those that fell on a difficult object or a crowd."""

    scores: Floats
    hits: Flags
    labels: Integers
    images: Integers  # positions among the records
    objects: Integers  # (images, classes): how many there are to find

    def curve(self, label: int) -> tuple[Integers, Floats]:
        """After each detection of a class: the number of objects found, and the precision."""
        found = np.cumsum(self.hits[self.labels == label])
        return found, found / np.arange(1, len(found) + 1)

    def mistakes(self, threshold: float) -> tuple[Integers, Integers]:
        """For each image, the objects missed and the false detections at this threshold."""
        kept, count = self.scores >= threshold, len(self.objects)
        found, false = (np.bincount(self.images[kept & (self.hits == hit)], minlength=count) for hit in (True, False))
        return self.objects.sum(1) - found, false


def columns(records: Sequence[Record], classes: Sequence[str]) -> tuple[Objects, Found]:
    truths = [record["truth"] for record in records]
    objects = Objects(
        *_labelled_boxes(truths, classes),
        areas=np.fromiter(_joined(truths, "areas"), np.float64),
        difficult=np.fromiter(_joined(truths, "difficult"), bool),
        crowd=np.fromiter(_joined(truths, "crowd"), bool),
    )
    return objects, Found(*_labelled_boxes(records, classes), np.fromiter(_joined(records, "scores"), np.float64))


def match(records: Sequence[Record], classes: Sequence[str], iou: float = 0.5) -> Matches:
    """A detection goes to the object of its class that it overlaps most; only the best one of each object is a hit."""
    return match_columns(*columns(records, classes), (len(records), len(classes)), iou)


def match_columns(truth: Objects, found: Found, shape: tuple[int, int], iou: float = 0.5) -> Matches:
    """`shape` is the number of records and of classes."""
    nearest, in_crowd = _nearest(truth, found, shape, iou)
    order = np.argsort(-found.scores, kind="stable")
    close = order[nearest[order] >= 0]  # best first, so that the first claim on an object wins
    claims = close[truth.counts[nearest[close]]]
    hits = np.zeros(len(order), bool)
    hits[claims[np.unique(nearest[claims], return_index=True)[1]]] = True
    ignored = in_crowd & ~hits
    ignored[close] |= truth.difficult[nearest[close]]
    kept = order[~ignored[order]]
    objects = np.zeros(shape, np.int64)
    np.add.at(objects, (truth.images[truth.counts], truth.labels[truth.counts]), 1)
    return Matches(found.scores[kept], hits[kept], found.labels[kept], found.images[kept], objects)


def confusion(records: Sequence[Record], classes: Sequence[str], threshold: float, iou: float = 0.5) -> Integers:
    """Counts by true class (rows) and predicted class; the last row is background, and the last column missed."""
    (truth, found), nothing = columns(records, classes), len(classes)
    kept = np.flatnonzero(found.scores >= threshold)
    kept = kept[np.lexsort((-found.scores[kept], found.images[kept]))]  # by image, then best first
    ends = np.arange(1, len(records))
    detections = np.split(kept, np.searchsorted(found.images[kept], ends))
    objects = np.split(np.arange(len(truth.images)), np.searchsorted(truth.images, ends))
    counts = np.zeros((nothing + 1, nothing + 1), np.int64)
    for rows, true_rows in zip(detections, objects, strict=True):
        labels, true_labels = found.labels[rows], truth.labels[true_rows]
        ious, inside = _overlaps(found.boxes[rows, None], truth.boxes[true_rows])
        excused = ((ious >= iou) & truth.difficult[true_rows] | (inside >= iou) & truth.crowd[true_rows]).any(1)
        unfound, unused = truth.counts[true_rows], np.ones(len(rows), bool)
        # Pairs of one class go first, so that a right detection is never blamed on a neighbour of another class.
        pairs = np.argwhere((ious >= iou) & unfound).tolist()
        for detection, true in sorted(pairs, key=lambda pair: labels[pair[0]] != true_labels[pair[1]]):
            if unused[detection] and unfound[true]:
                unused[detection] = unfound[true] = False
                counts[true_labels[true], labels[detection]] += 1
        np.add.at(counts[:, nothing], true_labels[unfound], 1)
        np.add.at(counts[nothing], labels[unused & ~excused], 1)
    return counts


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


def _nearest(truth: Objects, found: Found, shape: tuple[int, int], iou: float) -> tuple[Integers, Flags]:
    """For each detection: the object that it overlaps most, or -1 if none by `iou`, and whether it lies in a crowd."""
    count = len(found.scores)
    nearest, best, in_crowd = np.full(count, -1), np.zeros(count), np.zeros(count, bool)
    for rows, true_rows in _pairs(truth, found, shape):
        ious, inside = _overlaps(found.boxes[rows], truth.boxes[true_rows])
        crowd = truth.crowd[true_rows]
        in_crowd[rows[crowd & (inside >= iou)]] = True
        closer = ~crowd & (ious >= iou) & (ious > best[rows])  # of equal overlaps, the first object's stands
        nearest[rows[closer]], best[rows[closer]] = true_rows[closer], ious[closer]
    return nearest, in_crowd


def _pairs(truth: Objects, found: Found, shape: tuple[int, int]) -> Iterator[tuple[Integers, Integers]]:
    """The rows of detections, each beside the first object of its image and class, then beside the second, and so on.

    All pairs at once would take gigabytes where images hold hundreds of objects of one class.
    """
    true_groups, groups = (each.images * shape[1] + each.labels for each in (truth, found))
    by_group = np.argsort(true_groups, kind="stable")
    sizes = np.bincount(true_groups, minlength=shape[0] * shape[1])
    starts, sizes = (np.cumsum(sizes) - sizes)[groups], sizes[groups]
    rows = np.arange(len(groups))
    for place in range(sizes.max(initial=0)):
        rows = rows[sizes[rows] > place]
        yield rows, by_group[starts[rows] + place]


def _overlaps(found: Floats, true: Floats) -> tuple[Floats, Floats]:
    """IoU, and the share of the detection inside the true box, of (..., 4) corners that broadcast."""
    corners = np.maximum(found[..., :2], true[..., :2]), np.minimum(found[..., 2:], true[..., 2:])
    shared = _pixels(*corners, least=0)
    own, other = (_pixels(boxes[..., :2], boxes[..., 2:], least=1) for boxes in (found, true))
    return shared / (own + other - shared), shared / own


def _pixels(start: Floats, end: Floats, least: int) -> Floats:
    sides = np.maximum(end - start + 1, least)  # VOC counts both edge pixels
    return sides[..., 0] * sides[..., 1]
