"""`runner track`: detect or read detections, link them, and write the tracks."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.data.formats.mot.rows import Row, by_frame, read_rows
from runner.data.formats.mot.sequences import write_names
from runner.errors import InputError, suggest
from runner.sequences.footage import Footage
from runner.sequences.tracking import Counts, Frames, Tracking, track
from runner.system import atomic
from runner.system.heartbeat import counted

if TYPE_CHECKING:
    from runner.engine.trained import Trained

log = logging.getLogger(__name__)

WEAKEST = 0.4  # of a model's threshold; a weaker detection is not used at all


def write_tracks(path: Path, frames: Frames, settings: Tracking, classes: Sequence[str] = ()) -> Counts:
    """Write to `path` the tracks through `frames`, as `settings` say, and beside it any `classes` that they number."""
    counts = Counts()
    with atomic.replacing(path) as file:
        for row in track(counted(frames, "Tracking", "frames"), settings, counts):
            file.write(row.line().encode())
    write_names(path, classes)
    return counts


def of_file(file: Path, settings: Tracking, threshold: float | None) -> tuple[Frames, Tracking]:
    """The detections in `file`, and the `settings` that suit their scores, unless the user gave a `threshold`."""
    if threshold is None and not all(0 <= row.score <= 1 for row in read_rows(file)):
        log.warning(
            "The scores in %s are no probabilities, so all detections count as sure. --threshold sets one.", file
        )
        threshold = -float("inf")
    step, first = 0, None
    for row in read_rows(file):
        step = math.gcd(step, row.frame - (first := first or row.frame))
    if first is None:
        log.warning("%s has no detections.", file)
    if 1 < step <= settings.rate:
        log.info("%s has detections only in one frame of %d, so those frames are linked.", file, step)
        settings = replace(settings, step=step)
    return by_frame(file), settings if threshold is None else replace(settings, threshold=threshold)


def of_model(
    trained: "Trained", footage: Footage, names: Sequence[str], settings: Tracking, threshold: float | None
) -> tuple[Frames, Tracking, list[str]]:
    """The detections of the `trained` model in `footage`, the `settings` that suit them, and the model's classes.

    `names` are the classes to track, or none for all. The default `threshold` is the one that was chosen on `val`.
    """
    from runner.deploy import thresholds
    from runner.deploy.inference import Inference
    from runner.deploy.overrides import refuse_unused
    from runner.sequences.detecting import as_detector, detect
    from runner.tasks.detector.graph import UNTUNED_THRESHOLD
    from runner.vision.metrics.operating_points import by_class

    classes = as_detector(trained.task, "A tracker's model").classes
    refuse_unused(trained, "predict", ("predict",))
    if unknown := [name for name in names if name not in classes]:
        raise InputError(f"The model does not detect {unknown[0]}. {suggest(unknown[0], classes)}")
    chosen = {"threshold": threshold} if threshold is not None else thresholds.chosen_on_val(trained)
    least, wanted = by_class(chosen or {"threshold": UNTUNED_THRESHOLD}, classes), set(names or classes)

    def rows(found: list[Row]) -> Iterator[Row]:
        for row in found:
            index = (row.label or 1) - 1
            if classes[index] in wanted and row.score >= WEAKEST * least[index]:
                yield row._replace(label=row.label if len(wanted) > 1 else None)

    frames = ((number, list(rows(found))) for number, found in detect(Inference.of(trained), footage))
    return frames, replace(settings, threshold=min(least[classes.index(name)] for name in wanted)), classes
