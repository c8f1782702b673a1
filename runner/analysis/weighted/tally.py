"""Running sums over the detections of a split, for many resamples at once."""

from collections.abc import Callable, Collection, Iterator
from typing import Protocol

import numpy as np
from scipy import sparse

from runner.vision.metrics.box_matching import Floats, Integers

_CELLS = 10**6  # of one table of sums

OfWeights = Callable[[Integers], dict[str, Floats]]
"""Scores by name, one for each column of the weights: how often each image is drawn, (images, resamples)."""


class WeightedScores(Protocol):
    """A head's scores on resamples."""

    def has(self, name: str) -> bool:
        """Whether `name` is one of the head's scores."""

    def prepare(self, names: Collection[str]) -> OfWeights:
        """Match the detections, and return what computes at least the scores of these `names`."""


class Tally:
    """Sums `values`, each of one of `images` and due at one of `places`, up to each of `shape[0]` places.

    `shape[1]` is the number of images. A value at a later place than the last is left out.
    """

    def __init__(self, places: Integers, images: Integers, values: Floats, shape: tuple[int, int]) -> None:
        kept = (places < shape[0]) & (values != 0)
        self._table = sparse.csr_array((values[kept], (places[kept], images[kept])), shape)

    def sums(self, weights: Integers) -> Floats:
        """The sums under `weights`: (places, resamples)."""
        return np.asarray(np.cumsum(self._table @ weights, axis=0))


def in_blocks(weights: Integers, places: int) -> Iterator[Integers]:
    """The columns of `weights`, so few at a time that a table of sums at this many `places` stays small."""
    step = max(_CELLS // max(places, 1), 1)
    return (weights[:, start : start + step] for start in range(0, weights.shape[1], step))


def mean_of_defined(rows: Collection[Floats], resamples: int, otherwise: float) -> Floats:
    """For each of the `resamples`, the mean of those `rows` that are not NaN there, or `otherwise` if all are."""
    table = np.reshape(list(rows), (-1, resamples))
    counts = np.isfinite(table).sum(0)
    return np.where(counts > 0, np.nansum(table, 0) / counts.clip(min=1), otherwise)
