"""The scores of a model that measures the distance within pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Distances = NDArray[np.float64]


def split_distances(records: Sequence[dict[str, Any]]) -> tuple[Distances, Distances]:
    """Return the distances in `records` of the pairs that are truly the same, and of those that are different."""
    values = np.array([record["distance"] for record in records], np.float64)
    ground_truth = np.array([record["truth"] for record in records], np.bool_)
    return values[ground_truth], values[~ground_truth]


def verification_scores(records: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Compute the accuracy, the ROC AUC and each kind of pair's mean distance from `records`.

    `eval/limit` may leave pairs of only one kind, and the scores that need the other are then NaN.
    """
    same, different = split_distances(records)
    return {
        "accuracy": sum(record["same"] == record["truth"] for record in records) / len(records),
        "auc": auc(same, different),
        "positive_distance": float(same.mean()) if len(same) else np.nan,
        "negative_distance": float(different.mean()) if len(different) else np.nan,
    }


def auc(same: Distances, different: Distances) -> float:
    """Return the area under the ROC curve, from the distances of the `same` pairs and of the `different` ones.

    It is how often a same pair is nearer than a different one, with a tie counting half. It is NaN if either kind is
    missing or any distance is NaN.
    """
    if not (len(same) and len(different)) or np.isnan(same).any() or np.isnan(different).any():
        return np.nan
    ordered = np.sort(same)
    nearer = np.searchsorted(ordered, different, "left") + np.searchsorted(ordered, different, "right")
    return float(nearer.mean() / 2 / len(same))
