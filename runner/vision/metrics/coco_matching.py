"""Match detections to objects by COCO's rules and keep the matches, so that they can be resampled or explained."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from runner.vision.metrics.box_matching import (
    Flags,
    Floats,
    GroundTruth,
    Integers,
    Predictions,
    Record,
    as_arrays,
    pairs_by_group,
)
from runner.vision.metrics.boxes import detection_limit, precision_envelope, ranks_by_id

IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
_CELLS = 10**7  # of one array, while resamples are scored


@dataclass(frozen=True)
class CocoMatches:
    """The `objects` of some images, and those of their `detections` that COCO counts, best first."""

    objects: GroundTruth
    detections: Predictions
    matched: Integers
    """(IoU thresholds, detections): the row of the object that each was matched to, or -1."""
    shape: tuple[int, int]
    """The number of images, and of classes."""

    @classmethod
    def of(cls, records: Sequence[Record], classes: Sequence[str], ious: Floats = IOUS) -> "CocoMatches":
        """Match the detections of `records` at each of the `ious`. `classes` gives the labels their indices."""
        (objects, found), shape = as_arrays(records, classes), (len(records), len(classes))
        order = np.lexsort((ranks_by_id(records)[found.images], -np.fmax(found.scores, -np.inf)))
        ranks = _ranks((found.images * len(classes) + found.labels)[order])
        most = _ranks((objects.images * len(classes) + objects.labels)[objects.required]).max(initial=-1) + 1
        counted = ranks < detection_limit(int(most))
        found = Predictions(*(column[order[counted]] for column in vars(found).values()))
        return cls(objects, found, _greedy(objects, found, ranks[counted], ious, shape), shape)

    def outcomes(self, threshold: int = 0) -> tuple[Flags, Flags]:
        """Which detections are true, and which are ignored, at the IoU `threshold` of this index."""
        matched = self.matched[threshold]
        is_true = np.append(self.objects.required, False)[matched]
        return is_true, (matched >= 0) & ~is_true

    def weighted_aps(self, weights: Integers) -> Floats:
        """AP where each image counts as often as a column of `weights`, (images, resamples), says.

        Returns (IoU thresholds, classes, resamples), with NaN where a class has no object.
        """
        aps = np.full((len(self.matched), self.shape[1], weights.shape[1]), np.nan)
        outcomes, weights = [self.outcomes(i) for i in range(len(self.matched))], weights.astype(np.int32)
        for label in np.unique(self.objects.labels[self.objects.required]):
            rows = np.flatnonzero(self.detections.labels == label)
            images = self.detections.images[rows]
            wanted = self.objects.images[self.objects.required & (self.objects.labels == label)]
            step = max(_CELLS // max(len(rows), len(wanted)), 1)
            for some in (slice(start, start + step) for start in range(0, weights.shape[1], step)):
                own = np.ascontiguousarray(weights[:, some])
                so_far, total = _running_sum(own[images]), own[wanted].sum(0)
                for threshold, (is_true, is_ignored) in enumerate(outcomes):
                    hits, ignored = np.flatnonzero(is_true[rows]), np.flatnonzero(is_ignored[rows])
                    kept = so_far[hits + 1] - _running_sum(own[images[ignored]])[np.searchsorted(ignored, hits)]
                    aps[threshold, label, some] = average_precision(_running_sum(own[images[hits]])[1:], kept, total)
        return aps


def average_precision(found: Integers, kept: Integers, total: Integers) -> Floats:
    """COCO's AP of each column. At each true detection, `found` of `total` objects are among `kept` detections."""
    precision = precision_envelope(found / np.maximum(kept, 1))
    recalls = found / np.maximum(total, 1)
    nearest = (recalls * (len(RECALLS) - 1) + 0.5).astype(np.intp)
    reached = nearest + (recalls >= RECALLS[nearest])  # how many of `RECALLS`, whose rounding decides a tie
    firsts = np.diff(reached, axis=0, prepend=0)  # those that take their precision from this detection
    return np.where(total > 0, np.einsum("dc,dc->c", precision, firsts) / len(RECALLS), np.nan)


def overlaps(
    objects: GroundTruth, detections: Predictions, shape: tuple[int, int], least: float
) -> tuple[Integers, Integers, Floats]:
    """The rows of the `detections` and `objects` of one image and class whose IoU is `least` or more, and that IoU.

    For an object that is ignored, it is the share of the detection that lies inside it. `shape` is as in `CocoMatches`.
    """

    def close_pairs() -> Iterator[tuple[Integers, Integers, Floats]]:
        yield np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0)
        for rows, true_rows in pairs_by_group(objects, detections, shape):
            found, true = detections.boxes[rows], objects.boxes[true_rows]
            common = box_areas(np.hstack([np.maximum(found, true)[:, :2], np.minimum(found, true)[:, 2:]]))
            whole = box_areas(found) + np.where(objects.required[true_rows], box_areas(true) - common, 0)
            ious = common / np.maximum(whole, 1e-12)
            yield rows[ious >= least], true_rows[ious >= least], ious[ious >= least]

    rows, true_rows, ious = map(np.concatenate, zip(*close_pairs(), strict=True))
    return rows, true_rows, ious


def box_areas(boxes: Floats) -> Floats:
    """The area of each of `boxes`, (boxes, 4) corners. It is 0 for one that is inside out."""
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(1))


def _greedy(
    objects: GroundTruth, found: Predictions, ranks: Integers, ious: Floats, shape: tuple[int, int]
) -> Integers:
    """The best detections of all images and classes choose at once, then the second best, and so on."""
    rows, true_rows, overlap = overlaps(objects, found, shape, ious.min())
    # Each detection's best object comes last.
    order = np.lexsort((true_rows, overlap, objects.required[true_rows], rows, ranks[rows]))
    matched, taken = np.full((len(ious), len(ranks)), -1), np.zeros((len(ious), len(objects.images)), bool)
    for pairs in np.split(order, np.flatnonzero(np.diff(ranks[rows[order]])) + 1) if len(order) else ():
        is_open = (overlap[pairs] >= ious[:, None]) & ~taken[:, true_rows[pairs]]
        starts = np.flatnonzero(np.diff(rows[pairs], prepend=-1))
        chosen = np.maximum.reduceat(np.where(is_open, np.arange(len(pairs)), -1), starts, axis=1)
        thresholds, winners = np.nonzero(chosen >= 0)[0], pairs[chosen[chosen >= 0]]
        matched[thresholds, rows[winners]] = true_rows[winners]
        taken[thresholds, true_rows[winners]] = objects.required[true_rows[winners]]
    return matched


def _ranks(groups: Integers) -> Integers:
    """How many earlier rows are of the same group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _running_sum(rows: Integers) -> Integers:
    """The sum of none of the `rows`, of the first, of the first two, and so on."""
    sums = np.zeros((len(rows) + 1, rows.shape[1]), rows.dtype)
    np.cumsum(rows, axis=0, out=sums[1:])
    return sums
