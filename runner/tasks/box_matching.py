"""Match a detector's records to their truth at one IoU, by the rules of the Pascal VOC challenge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Record = dict[str, Any]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Matches:
    """A split's detections, best first, without those that fell on a difficult object or a crowd."""

    scores: Floats
    hits: NDArray[np.bool_]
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


def match(records: Sequence[Record], classes: Sequence[str], iou: float = 0.5) -> Matches:
    """A detection goes to the object of its class that it overlaps most; only the best one of each object is a hit."""
    ids = {name: number for number, name in enumerate(classes)}
    objects = np.zeros((len(records), len(classes)), np.int64)
    parts = []
    for position, record in enumerate(records):
        truth, (boxes, scores, labels) = _Truth(record, ids), _detections(record, ids)
        objects[position] = np.bincount(truth.labels[truth.counts], minlength=len(classes))
        hits, ignored = np.zeros(len(boxes), bool), np.zeros(len(boxes), bool)
        if len(truth.boxes) and len(boxes):
            ious, inside = _overlaps(boxes, truth.boxes)
            same = labels[:, None] == truth.labels
            ious = ious * (same & ~truth.crowd)
            nearest, close = ious.argmax(1), ious.max(1) >= iou
            claims = np.flatnonzero(close & truth.counts[nearest])
            hits[claims[np.unique(nearest[claims], return_index=True)[1]]] = True
            ignored = (close & truth.difficult[nearest]) | (~hits & ((inside >= iou) & same & truth.crowd).any(1))
        parts.append([column[~ignored] for column in (scores, hits, labels, np.full(len(boxes), position))])
    scores, hits, labels, images = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(-scores, kind="stable")
    return Matches(scores[order], hits[order], labels[order], images[order], objects)


def confusion(records: Sequence[Record], classes: Sequence[str], threshold: float, iou: float = 0.5) -> Integers:
    """Counts by true class (rows) and predicted class; the last row is background, and the last column missed."""
    ids, nothing = {name: number for number, name in enumerate(classes)}, len(classes)
    counts = np.zeros((nothing + 1, nothing + 1), np.int64)
    for record in records:
        truth, (boxes, scores, labels) = _Truth(record, ids), _detections(record, ids)
        boxes, labels = boxes[scores >= threshold], labels[scores >= threshold]
        ious, inside = _overlaps(boxes, truth.boxes)
        excused = ((ious >= iou) & truth.difficult | (inside >= iou) & truth.crowd).any(1)
        unfound, unused = truth.counts.copy(), np.ones(len(boxes), bool)
        # Pairs of one class go first, so that a right detection is never blamed on a neighbour of another class.
        pairs = np.argwhere((ious >= iou) & truth.counts).tolist()
        for found, true in sorted(pairs, key=lambda pair: labels[pair[0]] != truth.labels[pair[1]]):
            if unused[found] and unfound[true]:
                unused[found] = unfound[true] = False
                counts[truth.labels[true], labels[found]] += 1
        np.add.at(counts[:, nothing], truth.labels[unfound], 1)
        np.add.at(counts[nothing], labels[unused & ~excused], 1)
    return counts


class _Truth:
    def __init__(self, record: Record, ids: dict[str, int]) -> None:
        truth = record["truth"]
        self.boxes = np.array(truth["boxes"], np.float64).reshape(-1, 4)
        self.labels = np.array([ids[name] for name in truth["labels"]], np.int64)
        self.difficult, self.crowd = np.array(truth["difficult"], bool), np.array(truth["crowd"], bool)
        self.counts = ~(self.difficult | self.crowd)


def _detections(record: Record, ids: dict[str, int]) -> tuple[Floats, Floats, Integers]:
    scores = np.array(record["scores"], np.float64)
    order = np.argsort(-scores, kind="stable")
    labels = np.array([ids[name] for name in record["labels"]], np.int64)
    return np.array(record["boxes"], np.float64).reshape(-1, 4)[order], scores[order], labels[order]


def _overlaps(found: Floats, true: Floats) -> tuple[Floats, Floats]:
    """IoU, and the share of the detection inside the true box; (found, true). VOC counts both edge pixels."""
    corners = np.maximum(found[:, None, :2], true[:, :2]), np.minimum(found[:, None, 2:], true[:, 2:])
    shared = (corners[1] - corners[0] + 1).clip(min=0).prod(-1)
    own, other = ((boxes[:, 2:] - boxes[:, :2] + 1).clip(min=1).prod(-1) for boxes in (found, true))
    return shared / (own[:, None] + other - shared), shared / own[:, None]
