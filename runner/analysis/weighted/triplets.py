"""The scores of `vision.metrics.triplets` on resamples."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from runner.analysis.weighted.tally import OfWeights, Tally, in_blocks, mean_of_defined
from runner.vision.metrics.box_matching import Floats, Integers, Record
from runner.vision.metrics.triplets import RARE_BELOW, Kind, judge_triplets, kind_of


@dataclass(frozen=True)
class WeightedTriplets:
    """The `WeightedScores` of the interactions in `records`. `trained` is as for `triplet_scores`.

    The copies of a triplet rank side by side, also among triplets of the same image that have exactly its score.
    """

    records: Sequence[Record]
    trained: Mapping[Kind, int]

    def has(self, name: str) -> bool:
        """Whether `name` is a score of interactions."""
        return name.startswith(("hoi_map", "hoi_ap/"))

    def prepare(self, names: Collection[str]) -> OfWeights:
        """Judge each triplet, and return what computes all scores, whichever `names` are asked for."""
        true: dict[Kind | str, list[int]] = defaultdict(list)  # by kind, and by verb
        found: dict[Kind | str, list[tuple[float, int, bool]]] = defaultdict(list)
        for image, record in enumerate(self.records):
            for kind in (kind_of(record["truth"], one) for one in record["truth"]["interactions"]):
                true[kind].append(image)
                true[kind[1]].append(image)
            for kind, score, is_right in judge_triplets(record):
                found[kind].append(row := (score, image, is_right))
                found[kind[1]].append(row)
        curves = {key: _Curve(images, found[key], len(self.records)) for key, images in true.items()}
        return lambda weights: self._scores({key: one.aps(weights) for key, one in curves.items()}, weights.shape[1])

    def _scores(self, aps: Mapping[Kind | str, Floats], count: int) -> dict[str, Floats]:
        of_kinds = {kind: both for kind, both in aps.items() if not isinstance(kind, str)}
        of_verbs = {f"hoi_ap/{verb}": both[0] for verb, both in aps.items() if isinstance(verb, str)}
        means = {
            "hoi_map_rare": [both[0] for kind, both in of_kinds.items() if self.trained.get(kind, 0) < RARE_BELOW],
            "hoi_map_nonrare": [both[0] for kind, both in of_kinds.items() if self.trained.get(kind, 0) >= RARE_BELOW],
            "hoi_map_voc07": [both[1] for both in of_kinds.values()],
            "hoi_map_verbs": list(of_verbs.values()),
        }
        scores = {"hoi_map": mean_of_defined([both[0] for both in of_kinds.values()], count, 0)}
        return scores | {name: mean_of_defined(rows, count, math.nan) for name, rows in means.items()} | of_verbs


class _Curve:
    """One kind or verb: the images of its `true` triplets, and the score, image and truth of those `found`."""

    def __init__(self, true: Sequence[int], found: Sequence[tuple[float, int, bool]], images: int) -> None:
        rows = np.array(sorted(found, key=lambda row: -row[0])).reshape(-1, 3)
        owners, hits = rows[:, 1].astype(np.int64), np.flatnonzero(rows[:, 2])
        self._true, self._hits = np.array(true), owners[hits]
        self._kept = Tally(np.searchsorted(hits, np.arange(len(rows))), owners, np.ones(len(rows)), (len(hits), images))

    def aps(self, weights: Integers) -> Floats:
        """The area under the curve and its mean at 11 points, (2, resamples). They are NaN where nothing is true."""
        return np.hstack([self._aps(some) for some in in_blocks(weights, len(self._true))])

    def _aps(self, weights: Integers) -> Floats:
        copies, total = weights[self._hits], weights[self._true].sum(0)
        found = copies.cumsum(0)
        best_ahead = np.maximum.accumulate((found / self._kept.sums(weights).clip(min=1))[::-1])[::-1]
        eleven = [np.where(10 * found >= tenths * total, best_ahead, 0).max(0, initial=0) for tenths in range(11)]
        return np.where(total > 0, [(best_ahead * copies).sum(0) / total.clip(min=1), np.mean(eleven, 0)], math.nan)
