"""Keypoint scores: the percentage of correct keypoints (PCK) and the error in the original images' pixels.

Every labelled keypoint counts, whether it is hidden or visible.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Record = dict[str, Any]


def keypoint_errors(records: Sequence[Record]) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.bool_]]:
    """Measure the error of every keypoint in `records`.

    Return three arrays of (objects, points): the error in pixels, that error as a fraction of the box's longer side,
    and whether the point is labelled.
    """
    ground_truth, found, boxes = (np.array([r[key] for r in records], np.float64) for key in ("truth", "points", "box"))
    pixels = np.linalg.norm(found - ground_truth[..., :2], axis=2)
    return pixels, pixels / (boxes[:, 2:] - boxes[:, :2]).max(1, keepdims=True), ground_truth[..., 2] > 0


def errors_by_keypoint(records: Sequence[Record], names: Sequence[str]) -> dict[str, NDArray[np.float64]]:
    """Group the relative errors in `records` by the keypoints' `names`, leaving out those that are never labelled."""
    _, relative, labelled = keypoint_errors(records)
    return {name: relative[labelled[:, i], i] for i, name in enumerate(names) if labelled[:, i].any()}


def keypoint_scores(records: Sequence[Record], names: Sequence[str], tolerance: float) -> dict[str, float]:
    """Compute PCK and the mean pixel error from `records`, and the PCK of each keypoint in `names`.

    A point is correct within `tolerance`, a fraction of its box's longer side.
    """
    pixels, relative, labelled = keypoint_errors(records)
    scores = {"pck": float((relative[labelled] <= tolerance).mean()), "pixel_error": float(pixels[labelled].mean())}
    return scores | {
        f"pck/{name}": float((own <= tolerance).mean()) for name, own in errors_by_keypoint(records, names).items()
    }


def worst_first(records: Sequence[Record]) -> list[Record]:
    """Sort `records` by the largest relative error of any labelled keypoint, largest first."""
    _, relative, labelled = keypoint_errors(records)
    return [records[i] for i in np.argsort(-(relative * labelled).max(1), kind="stable")]
