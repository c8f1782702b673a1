"""The scores of `vision.metrics.kitti` on resamples."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from runner.analysis.weighted.tally import OfWeights, Tally, in_blocks, mean_of_defined
from runner.data.formats.kitti import SCORE, Objects
from runner.tasks.centernet.heads.box3d import result_rows
from runner.vision.metrics.box_matching import Floats, Integers, Record
from runner.vision.metrics.kitti import (
    ERRORS,
    LEVELS,
    UNSCORED,
    ClassFrame,
    Level,
    average_over_recall,
    recall_thresholds,
    tally_frame,
    true_positive_scores,
)

MEANS = "ap3d", "ap3d_loose", "apbev", "apbev_loose", "ap2d", "aos"


@dataclass(frozen=True)
class WeightedKitti:
    """The `WeightedScores` of the 3D boxes in `records`. `classes` are as for `kitti_scores`."""

    records: Sequence[Record]
    classes: Sequence[str]

    def has(self, name: str) -> bool:
        """Whether `name` is one of KITTI's scores."""
        return name.partition("/")[0] in (*MEANS, *ERRORS, "matched")

    def prepare(self, names: Collection[str]) -> OfWeights:
        """Match the boxes for the scores of these `names`, and return what computes them."""
        truths = (record["truth"]["kitti"] for record in self.records)
        labels = (Objects(truth["types"], np.array(truth["rows"]).reshape(-1, 14)) for truth in truths)
        pairs, curves = list(zip(labels, map(result_rows, self.records), strict=True)), list[_Curve]()
        errors = np.zeros((len(pairs), len(ERRORS) + 1))  # each frame's sums, and its number of matched objects
        for name in [name for name in self.classes if name.lower() not in UNSCORED] or self.classes:
            frames = [ClassFrame.of(truth, found, name.lower()) for truth, found in pairs]
            curves += _curves(frames, name, names)
            errors += [[*own.sum(0), len(own)] for own in (frame.errors() for frame in frames)]

        def scores(weights: Integers) -> dict[str, Floats]:
            found = {name: values for curve in curves for name, values in curve.aps(weights).items()}
            for kind in set(MEANS).intersection(names):
                rows = [row for key, row in found.items() if key.startswith(f"{kind}/") and key.endswith("/moderate")]
                found[kind] = mean_of_defined(rows, weights.shape[1], 0)
            *sums, matched = errors.T @ weights
            means = (total / np.where(matched > 0, matched, math.nan) for total in sums)
            return found | dict(zip(ERRORS, means, strict=True)) | {"matched": matched}

        return scores


def _curves(frames: Sequence[ClassFrame], name: str, wanted: Collection[str]) -> Iterator["_Curve"]:
    """Those curves of the class `name` that the `wanted` scores need."""
    strict, loose = (0.7, 0.5) if name.lower() == "car" else (0.5, 0.25)
    rules = {("ap2d", "aos"): ("2d", strict), ("apbev",): ("bev", strict), ("ap3d",): ("3d", strict)}
    rules |= {("apbev_loose",): ("bev", loose), ("ap3d_loose",): ("3d", loose)}
    for title, level in LEVELS.items():
        for kinds, (overlap, least) in rules.items():
            keys = [f"{kind}/{name}/{title}" for kind in kinds]
            if any(key in wanted for key in (*keys, *(kinds if title == "moderate" else ()))):
                yield _Curve(keys, frames, overlap, least, level)


class _Curve:
    """One class in `frames` at one `level`, where boxes match if their `kind` of overlap is more than `least`.

    `keys` name its AP, and for 2D boxes also its similarity of orientation.
    """

    def __init__(
        self, keys: Sequence[str], frames: Sequence[ClassFrame], kind: str, least: float, level: Level
    ) -> None:
        self._keys, self._objects = keys, np.array([frame.counted(level).sum() for frame in frames])
        true = sorted(
            (-s, i) for i, frame in enumerate(frames) for s in true_positive_scores(frame, kind, least, level)
        )
        self._hits = np.array([image for _, image in true], np.int64)
        # Any threshold is a true positive's score. A frame's counts change only at the scores of its own detections.
        thresholds, self._places = np.unique([score for score, _ in true], return_inverse=True)
        own = [np.unique(frame.found[:, SCORE])[::-1] for frame in frames]
        counts = (tally_frame(frame, kind, least, level, scores) for frame, scores in zip(frames, own, strict=True))
        changes = np.hstack([np.diff(some, prepend=0) for some in counts])
        places = np.searchsorted(thresholds, -np.concatenate(own))
        images = np.repeat(np.arange(len(frames)), list(map(len, own)))
        self._tallies = [Tally(places, images, values, (len(thresholds), len(frames))) for values in changes]

    def aps(self, weights: Integers) -> dict[str, Floats]:
        """The scores under `weights` by name. They are NaN where no object counts."""
        rows = [row for some in in_blocks(weights, len(self._hits)) for row in self._aps(some)]
        return dict(zip(self._keys, np.array(rows).T, strict=False))

    def _aps(self, weights: Integers) -> Iterator[tuple[float, float]]:
        sums, found = [tally.sums(weights) for tally in self._tallies], weights[self._hits].cumsum(0)
        for column, total in enumerate((self._objects @ weights).tolist()):
            ranks, last = _ranks(total), found[-1:, column]  # the last true positive always gives a threshold
            ranks = np.append(ranks[ranks < last.sum()], last[last > 0])
            places = self._places[np.searchsorted(found[:, column], ranks)]
            right, wrong, similarity = (table[places, column] for table in sums)
            kept = (right + wrong).clip(min=1)
            yield (
                (average_over_recall(right / kept), average_over_recall(similarity / kept))
                if total
                else (math.nan, math.nan)
            )


@functools.lru_cache(4096)
def _ranks(total: int) -> Integers:
    """The ranks, from 1, of the true positives that give the thresholds if all of `total` objects are found."""
    return -recall_thresholds(range(-total, 0), total).astype(np.int64)
