"""Fit anchor boxes to a data set's boxes by k-means, with IoU as the measure of similarity."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_BOXES = 20_000  # that are clustered; more would not move the anchors
MAX_ITERATIONS = 100


def fit_anchors(sides: NDArray[np.floating[Any]], count: int) -> NDArray[np.float64]:
    """Cluster `sides`, the (boxes, 2) widths and heights, into (`count`, 2) anchors, smallest area first.

    The result does not depend on the boxes' order. With fewer distinct boxes than anchors, anchors repeat.
    """
    boxes = np.asarray(sides, np.float64).reshape(-1, 2)
    boxes = boxes[(np.isfinite(boxes) & (boxes > 0)).all(1)]
    if not len(boxes):
        raise ValueError("anchors need at least one box with an area")
    boxes = _evenly_spaced(_sorted_by_area(boxes), min(len(boxes), MAX_BOXES))
    # k-means finds only a local optimum, so it starts both from the common boxes and from the outlying ones.
    fits = [_k_means(boxes, start) for start in (_evenly_spaced(boxes, count), _farthest_first(boxes, count))]
    return _sorted_by_area(max(fits, key=lambda anchors: mean_iou(boxes, anchors)))


def mean_iou(sides: NDArray[np.floating[Any]], anchors: NDArray[np.floating[Any]]) -> float:
    """How well `anchors` fit the boxes of `sides`: the mean IoU of each box with its best anchor.

    Both hold widths and heights, in the shape (n, 2). Boxes are compared with their centres aligned.
    """
    return float(_ious(sides, anchors).max(1).mean())


def _k_means(boxes: NDArray[np.float64], anchors: NDArray[np.float64]) -> NDArray[np.float64]:
    for _ in range(MAX_ITERATIONS):
        nearest = _ious(boxes, anchors).argmax(1)
        members = np.bincount(nearest, minlength=len(anchors))[:, None]
        totals = np.stack([np.bincount(nearest, side, len(anchors)) for side in boxes.T], 1)
        moved = np.where(members > 0, totals / np.maximum(members, 1), anchors)
        if np.allclose(moved, anchors, rtol=1e-4, atol=0):
            return moved
        anchors = moved
    return anchors


def _evenly_spaced(boxes: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Cut the boxes into `count` equal runs, and take the middle box of each."""
    return boxes[(2 * np.arange(count) + 1) * len(boxes) // (2 * count)]


def _farthest_first(boxes: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Take the median box, and then repeatedly the box that the chosen ones fit worst."""
    chosen = [len(boxes) // 2]
    while len(chosen) < count:
        chosen.append(int(_ious(boxes, boxes[chosen]).max(1).argmin()))
    return boxes[chosen]


def _sorted_by_area(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return boxes[np.lexsort((boxes[:, 0], boxes.prod(1)))]


def _ious(sides: NDArray[np.floating[Any]], anchors: NDArray[np.floating[Any]]) -> NDArray[np.floating[Any]]:
    intersection = np.minimum(sides[:, :1], anchors[:, 0]) * np.minimum(sides[:, 1:], anchors[:, 1])  # (boxes, anchors)
    ious: NDArray[np.floating[Any]] = intersection / (sides.prod(1)[:, None] + anchors.prod(1) - intersection)
    return ious
