"""HOTA (Luiten and others, 2021) and IDF1 (Ristani and others, 2016), the scores that pair identities over a sequence.

Only the pairs of identities that overlap in some frame are kept. A table of all pairs, as the usual evaluators have,
grows with the square of the sequence's length.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Frame = tuple[Integers, Integers, Floats]
"""The true identities of one frame, those that were found, and their boxes' IoU: (true, found)."""

HOTA_IOUS = np.arange(0.05, 0.99, 0.05)
IDF1_IOU = 0.5
EPSILON = np.finfo(float).eps


@dataclass(frozen=True)
class Overlaps:
    """Each overlap of a true box with a found one in some `frames`, in their order."""

    frames: Sequence[Frame]
    ious: Floats
    pairs: Integers
    """For each overlap, the number of its pair of identities."""
    ends: Integers
    """(2, pairs): the true and the found identity, each numbered from 0."""
    lengths: tuple[Integers, Integers]
    """The number of boxes of each true identity, and of each found one."""

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> Self:
        """Find the overlaps in `frames`, of which there is at least one."""
        places, ends, lengths = [np.nonzero(ious) for _, _, ious in frames], [], []
        for side in 0, 1:
            ids, counts = np.unique(np.concatenate([frame[side] for frame in frames]), return_counts=True)
            own = np.concatenate([frame[side][at[side]] for frame, at in zip(frames, places, strict=True)])
            ends.append(np.searchsorted(ids, own))
            lengths.append(counts)
        _, firsts, pairs = np.unique(ends[0] * len(lengths[1]) + ends[1], return_index=True, return_inverse=True)
        ious = np.concatenate([frame[2][at] for frame, at in zip(frames, places, strict=True)])
        return cls(frames, ious, pairs, np.array(ends)[:, firsts], (lengths[0], lengths[1]))

    def hota(self) -> dict[str, float]:
        """HOTA and its parts, by the evaluator's names. Each is a mean over `HOTA_IOUS`."""
        is_matched, boxes, rows = self._matched(), sum(lengths.sum() for lengths in self.lengths), []
        for least in HOTA_IOUS:
            is_right = is_matched & (self.ious >= least - EPSILON)
            counts, right = self._by_pair(is_right), is_right.sum()
            detection, association = right / max(boxes - right, 1), counts @ self._jaccard(counts) / max(right, 1)
            location = self.ious[is_right].mean() if right else 1.0
            rows.append((np.sqrt(detection * association), detection, association, location))
        return dict(zip(("HOTA", "DetA", "AssA", "LocA"), np.array(rows).mean(0).tolist(), strict=True))

    def identity(self) -> dict[str, float]:
        """IDF1 with its precision and recall, by the evaluator's names."""
        counts, (true, found) = self._by_pair(self.ious >= IDF1_IOU), self.lengths
        # Each true identity also gets a stand-in that shares no box, so that all can be paired. Weights must not be 0.
        real = sparse.csr_matrix((counts + 1, tuple(self.ends)), (len(true), len(found)))
        weights = sparse.hstack([real, sparse.identity(len(true))], "csr")
        right = float(weights[min_weight_full_bipartite_matching(weights, maximize=True)].sum()) - len(true)
        objects, results = int(true.sum()), int(found.sum())
        return {"IDF1": 2 * right / (objects + results), "IDP": right / max(results, 1), "IDR": right / objects}

    def _matched(self) -> NDArray[np.bool_]:
        """Which overlaps HOTA matches. In each frame, it prefers the identities that go together over all frames."""
        shares = []
        for _, _, ious in self.frames:
            rivals = (ious.sum(0) + ious.sum(1)[:, None] - ious)[ious != 0]
            shares.append(np.where(rivals > EPSILON, ious[ious != 0] / rivals, 0))
        merits = self._jaccard(self._by_pair(np.concatenate(shares)))[self.pairs] * self.ious
        matched, start = [], 0
        for (_, _, ious), own in zip(self.frames, shares, strict=True):
            table, is_chosen = np.zeros(ious.shape), np.zeros(ious.shape, bool)
            table[ious != 0], start = merits[start : start + len(own)], start + len(own)
            is_chosen[linear_sum_assignment(-table)] = True
            matched.append(is_chosen[ious != 0])
        return np.concatenate(matched)

    def _by_pair(self, values: Floats | NDArray[np.bool_]) -> Floats:
        return np.bincount(self.pairs, values, self.ends.shape[1]).astype(np.float64)

    def _jaccard(self, shared: Floats) -> Floats:
        """For each pair, its `shared` boxes as a share of all that either identity has."""
        return np.asarray(shared / (self.lengths[0][self.ends[0]] + self.lengths[1][self.ends[1]] - shared))
