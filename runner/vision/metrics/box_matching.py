"""Match a detector's predictions to the ground truth by Pascal VOC's rules.

Records are first flattened into arrays with a row for each box, so that scoring has no Python loop over boxes.
"""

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
class GroundTruth:
    """The ground-truth boxes of all records, as arrays with a row for each box, in the records' order."""

    images: Integers  # indices into the records
    labels: Integers  # indices into the classes
    boxes: Floats  # (objects, 4): left, top, right, bottom
    areas: Floats
    difficult: Flags
    crowd: Flags

    @cached_property
    def required(self) -> Flags:
        """Which objects a detector has to find: those that are neither difficult nor a crowd."""
        return ~(self.difficult | self.crowd)


@dataclass(frozen=True)
class Predictions:
    """The detections of all records, as arrays with a row for each box, in the records' order."""

    images: Integers
    labels: Integers
    boxes: Floats
    scores: Floats


@dataclass(frozen=True)
class Matches:
    """A split's detections, best first, each marked as a true or a false positive.

    Those that fell on a difficult object or a crowd are left out.
    """

    scores: Floats
    true_positive: Flags
    labels: Integers
    images: Integers  # indices into the records
    object_counts: Integers  # (images, classes): how many there are to find

    @property
    def can_cut(self) -> Flags:
        """After which detections a threshold can cut. None separates equal scores."""
        return np.append(np.diff(self.scores) < 0, True)

    def curve(self, label: int) -> tuple[Integers, Floats]:
        """Return the number of objects found, and the precision, after each detection of the class `label`."""
        found = np.cumsum(self.true_positive[self.labels == label])
        return found, found / np.arange(1, len(found) + 1)

    def errors_per_image(self, threshold: float) -> tuple[Integers, Integers]:
        """Count each image's missed objects and false positives, for detections that score `threshold` or more."""
        kept, count = self.scores >= threshold, len(self.object_counts)
        found = np.bincount(self.images[kept & self.true_positive], minlength=count)
        false = np.bincount(self.images[kept & ~self.true_positive], minlength=count)
        return self.object_counts.sum(1) - found, false


def as_arrays(records: Sequence[Record], classes: Sequence[str]) -> tuple[GroundTruth, Predictions]:
    """Flatten `records` into arrays, in which a label is its index in `classes`."""
    per_image = [record["truth"] for record in records]
    objects = GroundTruth(
        *_labelled_boxes(per_image, classes),
        areas=np.fromiter(_joined(per_image, "areas"), np.float64),
        difficult=np.fromiter(_joined(per_image, "difficult"), bool),
        crowd=np.fromiter(_joined(per_image, "crowd"), bool),
    )
    return objects, Predictions(*_labelled_boxes(records, classes), np.fromiter(_joined(records, "scores"), np.float64))


def match(records: Sequence[Record], classes: Sequence[str], iou: float = 0.5) -> Matches:
    """Match the detections in `records` to their ground truth. `classes` gives the labels their indices.

    A detection goes to the object of its class that it overlaps most, if their IoU is `iou` or more. Only an object's
    best detection is a true positive.
    """
    return match_arrays(*as_arrays(records, classes), (len(records), len(classes)), iou)


def match_arrays(
    ground_truth: GroundTruth, predictions: Predictions, shape: tuple[int, int], iou: float = 0.5
) -> Matches:
    """Do what `match` does, for records that `as_arrays` has already flattened.

    Args:
        ground_truth: The objects of all records.
        predictions: Their detections.
        shape: The number of records, and of classes.
        iou: The least overlap of a match.
    """
    nearest, in_crowd = _nearest(ground_truth, predictions, shape, iou)
    order = np.argsort(-predictions.scores, kind="stable")
    close = order[nearest[order] >= 0]  # best first, so that the first claim on an object wins
    claims = close[ground_truth.required[nearest[close]]]
    true_positive = np.zeros(len(order), bool)
    true_positive[claims[np.unique(nearest[claims], return_index=True)[1]]] = True
    ignored = in_crowd & ~true_positive
    ignored[close] |= ground_truth.difficult[nearest[close]]
    kept = order[~ignored[order]]
    objects = np.zeros(shape, np.int64)
    np.add.at(objects, (ground_truth.images[ground_truth.required], ground_truth.labels[ground_truth.required]), 1)
    return Matches(
        predictions.scores[kept], true_positive[kept], predictions.labels[kept], predictions.images[kept], objects
    )


def confusion(records: Sequence[Record], classes: Sequence[str], threshold: float, iou: float = 0.5) -> Integers:
    """Count detections and objects by true class (rows) and predicted class (columns).

    An extra last row holds the detections of background, and an extra last column the missed objects.

    Args:
        records: A split's records, with their ground truth.
        classes: The class names, in the order of the rows and columns.
        threshold: The least score of a detection that is counted.
        iou: The least overlap of a match.
    """
    (ground_truth, predictions), background = as_arrays(records, classes), len(classes)
    kept = np.flatnonzero(predictions.scores >= threshold)
    kept = kept[np.lexsort((-predictions.scores[kept], predictions.images[kept]))]  # by image, then best first
    ends = np.arange(1, len(records))
    detections = np.split(kept, np.searchsorted(predictions.images[kept], ends))
    objects = np.split(np.arange(len(ground_truth.images)), np.searchsorted(ground_truth.images, ends))
    counts = np.zeros((background + 1, background + 1), np.int64)
    for rows, true_rows in zip(detections, objects, strict=True):
        labels, true_labels = predictions.labels[rows], ground_truth.labels[true_rows]
        ious, inside = _overlaps(predictions.boxes[rows, None], ground_truth.boxes[true_rows])
        difficult, crowd = ground_truth.difficult[true_rows], ground_truth.crowd[true_rows]
        ignored = ((ious >= iou) & difficult | (inside >= iou) & crowd).any(1)
        missed, unused = ground_truth.required[true_rows], np.ones(len(rows), bool)
        # Pairs of one class go first, so that a right detection is never blamed on a neighbour of another class.
        pairs = np.argwhere((ious >= iou) & missed).tolist()
        for detection, true in sorted(pairs, key=lambda pair: labels[pair[0]] != true_labels[pair[1]]):
            if unused[detection] and missed[true]:
                unused[detection] = missed[true] = False
                counts[true_labels[true], labels[detection]] += 1
        np.add.at(counts[:, background], true_labels[missed], 1)
        np.add.at(counts[background], labels[unused & ~ignored], 1)
    return counts


def _labelled_boxes(records: Sequence[Record], classes: Sequence[str]) -> tuple[Integers, Integers, Floats]:
    ids = {name: number for number, name in enumerate(classes)}
    images = np.repeat(np.arange(len(records)), [len(record["boxes"]) for record in records])
    labels = np.fromiter(map(ids.__getitem__, _joined(records, "labels")), np.int64)
    # Faster than np.array, which first walks nested lists to learn their shape.
    corners = np.fromiter(chain.from_iterable(_joined(records, "boxes")), np.float64)
    return images, labels, corners.reshape(len(images), 4)


def _joined(records: Sequence[Record], key: str) -> Iterator[Any]:
    for position, record in enumerate(records):
        if len(record[key]) != len(record["boxes"]):  # it would shift the rows of every later record
            raise ValueError(f"Record {position} has {len(record['boxes'])} boxes but {len(record[key])} in {key!r}.")
    return chain.from_iterable(record[key] for record in records)


def _nearest(
    ground_truth: GroundTruth, predictions: Predictions, shape: tuple[int, int], iou: float
) -> tuple[Integers, Flags]:
    """For each detection, find the object that it overlaps most (-1 if below `iou`), and whether it is in a crowd."""
    count = len(predictions.scores)
    nearest, best, in_crowd = np.full(count, -1), np.zeros(count), np.zeros(count, bool)
    for rows, true_rows in pairs_by_group(ground_truth, predictions, shape):
        ious, inside = _overlaps(predictions.boxes[rows], ground_truth.boxes[true_rows])
        crowd = ground_truth.crowd[true_rows]
        in_crowd[rows[crowd & (inside >= iou)]] = True
        closer = ~crowd & (ious >= iou) & (ious > best[rows])  # of equal overlaps, the first object's stands
        nearest[rows[closer]], best[rows[closer]] = true_rows[closer], ious[closer]
    return nearest, in_crowd


def pairs_by_group(
    ground_truth: GroundTruth, predictions: Predictions, shape: tuple[int, int]
) -> Iterator[tuple[Integers, Integers]]:
    """Yield rows of detections with rows of the first object of their image and class, then of the second, and so on.

    `ground_truth`, `predictions` and `shape` are as for `match_arrays`. All pairs at once would take gigabytes where
    images hold hundreds of objects of one class.
    """
    true_groups, groups = (each.images * shape[1] + each.labels for each in (ground_truth, predictions))
    by_group = np.argsort(true_groups, kind="stable")
    sizes = np.bincount(true_groups, minlength=shape[0] * shape[1])
    starts, sizes = (np.cumsum(sizes) - sizes)[groups], sizes[groups]
    rows = np.arange(len(groups))
    for rank in range(sizes.max(initial=0)):
        rows = rows[sizes[rows] > rank]
        yield rows, by_group[starts[rows] + rank]


def _overlaps(found: Floats, true: Floats) -> tuple[Floats, Floats]:
    """Return the IoU, and the share of the detection inside the true box, for (..., 4) corners that broadcast."""
    corners = np.maximum(found[..., :2], true[..., :2]), np.minimum(found[..., 2:], true[..., 2:])
    intersection = _pixel_area(*corners, least=0)
    own, other = (_pixel_area(boxes[..., :2], boxes[..., 2:], least=1) for boxes in (found, true))
    return intersection / (own + other - intersection), intersection / own


def _pixel_area(start: Floats, end: Floats, least: int) -> Floats:
    sides = np.maximum(end - start + 1, least)  # VOC counts both edge pixels
    return sides[..., 0] * sides[..., 1]
