"""Choose a detector's score thresholds on one split, and apply them to another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from runner.vision.metrics.box_matching import Matches
from runner.vision.metrics.boxes import at_best_threshold


def choose_threshold(matches: Matches, precision: float | None = None, recall: float | None = None) -> float | None:
    """The lowest threshold that reaches `precision` on `matches`, or the highest that reaches `recall`.

    With neither, it is that of the best F1. It is None if no threshold reaches the goal.
    """
    if not matches.true_positive.any():
        return None
    if precision is None and recall is None:
        return at_best_threshold(matches)["threshold"]
    found = np.cumsum(matches.true_positive)
    if recall is not None:
        cuts = np.flatnonzero(matches.can_cut & (found / matches.object_counts.sum() >= recall))
    else:
        cuts = np.flatnonzero(matches.can_cut & (found / np.arange(1, len(found) + 1) >= (precision or 0)))
        cuts = cuts[found[cuts] == found[cuts].max(initial=0)]  # to go on would only add false ones
    return float(matches.scores[cuts[0]]) if len(cuts) else None


def of_class(matches: Matches, label: int) -> Matches:
    """The part of `matches` that is of the class `label`."""
    own = matches.labels == label
    columns = {name: getattr(matches, name)[own] for name in ("scores", "true_positive", "labels", "images")}
    return replace(matches, **columns, object_counts=matches.object_counts[:, [label]])


def by_class(thresholds: Mapping[str, float], classes: Sequence[str]) -> list[float]:
    """The threshold of each of `classes`: `threshold/NAME` in `thresholds`, or else `threshold`."""
    return [thresholds.get(f"threshold/{name}", thresholds["threshold"]) for name in classes]


def at_thresholds(matches: Matches, least: Sequence[float]) -> dict[str, float]:
    """Precision, recall and F1 of those `matches` that score at `least` as much as it says for their class."""
    is_kept = matches.scores >= np.array(least)[matches.labels]
    found, kept, total = int(matches.true_positive[is_kept].sum()), int(is_kept.sum()), int(matches.object_counts.sum())
    return {"precision": found / max(kept, 1), "recall": found / max(total, 1), "f1": 2 * found / max(kept + total, 1)}
