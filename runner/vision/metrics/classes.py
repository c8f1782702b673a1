"""A classifier's scores, from records that hold the ground truth (`truth`) and the likeliest `labels`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOP_K = 5
MAX_CHARTED_CLASSES = 50  # classes; of more, the confusion matrix shows those with the lowest recall

Record = dict[str, Any]


def classification_scores(records: Sequence[Record], classes: Sequence[str]) -> dict[str, float]:
    """Compute accuracy and top-5 accuracy from `records`, and the recall of each of `classes` that has an image."""
    recalls = _recalls(records, classes)
    return {
        "accuracy": sum(record["label"] == record["truth"] for record in records) / len(records),
        "top5": sum(record["truth"] in record["labels"][:TOP_K] for record in records) / len(records),
        "mean_recall": sum(recalls.values()) / len(recalls),
    } | {f"recall/{name}": recall for name, recall in recalls.items()}


def confusion(records: Sequence[Record], classes: Sequence[str]) -> tuple[NDArray[np.int64], list[str]]:
    """Count `records` by true class (rows) and predicted class (columns). Also return the names of the rows.

    With too many `classes` to chart, those with the lowest recall are kept and the rest become `(others)`.
    """
    names = list(classes)
    if len(classes) > MAX_CHARTED_CLASSES:
        recalls = _recalls(records, classes)
        names = [*sorted(recalls, key=recalls.__getitem__)[:MAX_CHARTED_CLASSES], "(others)"]
    ids, counts = {name: i for i, name in enumerate(names)}, np.zeros((len(names),) * 2, np.int64)
    for record in records:
        counts[ids.get(record["truth"], -1), ids.get(record["label"], -1)] += 1
    return counts, names


def most_confident_errors(records: Sequence[Record]) -> list[Record]:
    """Return the misclassified `records`, the highest score first."""
    wrong = (record for record in records if record["label"] != record["truth"])
    return sorted(wrong, key=lambda record: -record["scores"][0])


def _recalls(records: Sequence[Record], classes: Sequence[str]) -> dict[str, float]:
    """Return the recall of each class that has an image."""
    totals = Counter(record["truth"] for record in records)
    found = Counter(record["truth"] for record in records if record["label"] == record["truth"])
    return {name: found[name] / totals[name] for name in classes if totals[name]}
