"""Find the images on which two detectors differ most, and draw them side by side."""

from pathlib import Path
from typing import Any

import numpy as np

from runner.analysis.scored import Scored
from runner.system import atomic
from runner.vision.draw.boxes import ground_truth_and_two_models
from runner.vision.metrics.box_matching import match
from runner.vision.metrics.boxes import at_best_threshold

SHOWN = 8


def draw_differences(a: Scored, b: Scored, path: Path) -> dict[str, Any]:
    """Draw into `path` the images where the paired `a` and `b` differ most in their number of errors.

    Returns those `images` with each one's errors, and the `picture`, which is None if there are none.
    """
    thresholds, errors = [], []
    for one in (a, b):
        matches = match(one.records, one.classes)
        thresholds.append(at_best_threshold(matches)["threshold"] if one.threshold is None else one.threshold)
        errors.append(np.add(*matches.errors_per_image(thresholds[-1])))
    gaps = np.abs(errors[1] - errors[0])
    rows = [row for row in np.argsort(-gaps, kind="stable")[:SHOWN].tolist() if gaps[row]]
    images = [{"image": a.records[row]["image"], "errors": [int(some[row]) for some in errors]} for row in rows]
    if not (rows and a.pixels):
        return {"images": images, "picture": None}
    picture = ground_truth_and_two_models(
        [a.pixels(a.records[row]["image"]) for row in rows],
        [(a.records[row], b.records[row]) for row in rows],
        sorted({*a.classes, *b.classes}),
        thresholds,
        [image["errors"] for image in images],
    )
    atomic.write_image(path, picture)
    return {"images": images, "picture": path}
