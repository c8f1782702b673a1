"""The images that a detector logs: its work on one batch, and charts of a whole split.

Each function gathers what its images show, and returns the calls that draw them.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from runner.data.detection.dataset import Batch
from runner.data.detection.source import Source
from runner.tasks.detector.inference import inputs_of
from runner.vision.draw.boxes import confidence_overlays, ground_truth_and_predictions
from runner.vision.metrics.box_matching import Record, confusion, match
from runner.vision.metrics.boxes import at_best_threshold

PICTURED = 4  # images shown in an image grid


def batch_threshold(records: Sequence[Record], classes: Sequence[str]) -> float:
    """The score from which to draw a batch's `records` of these `classes`.

    Detectors differ widely in how confident they are, so it is the one with the best F1 on this batch.
    """
    return at_best_threshold(match(records, classes))["threshold"]


def draw_first_images(source: Source, records: Sequence[Record], classes: Sequence[str]) -> partial[Image]:
    """Draw the ground truth beside the detections of these `classes`, for the first `records` of `source`'s images."""
    return _draw_records(source, records[:PICTURED], classes, batch_threshold(records, classes))


def draw_confidence(batch: Batch, confidence_maps: Callable[[Tensor], dict[str, Tensor]]) -> dict[str, partial[Image]]:
    """Lay the detector's `confidence_maps`, if it has any, over the first inputs of `batch`."""
    pairs = zip(batch["images"][:PICTURED], batch["originals"], strict=False)
    inputs = torch.cat([next(inputs_of(metadata, image[None])) for image, metadata in pairs])
    maps = {name: found.float().cpu().numpy() for name, found in confidence_maps(inputs).items()}
    pixels = list(inputs.permute(0, 2, 3, 1).cpu().numpy())
    return {"confidence": partial(confidence_overlays, pixels, maps)} if maps else {}


def draw_split(source: Source, records: Sequence[Record], classes: Sequence[str]) -> dict[str, partial[Image]]:
    """Chart the `records` of a split of `source` by their `classes`, and draw the images with the most errors."""
    from runner.vision.draw import charts  # matplotlib is slow to import

    matches = match(records, classes)
    best = at_best_threshold(matches)
    threshold = best["threshold"]
    missed, false = matches.errors_per_image(threshold)
    worst = np.argsort(-(missed + false), kind="stable")[:PICTURED]
    notes = [f"{missed[image]} missed, {false[image]} false" for image in worst]
    counts = confusion(records, classes, threshold)
    return {
        "precision_recall": partial(charts.precision_recall_curves, matches, classes, best),
        "confusion": partial(charts.detection_confusion_matrix, counts, classes, threshold),
        "worst": _draw_records(source, [records[image] for image in worst], classes, threshold, notes),
    }


def _draw_records(
    source: Source, records: Sequence[Record], classes: Sequence[str], threshold: float, notes: Sequence[str] = ()
) -> partial[Image]:
    images = [source.pixels(record["image"]) for record in records]
    return partial(ground_truth_and_predictions, images, records, classes, threshold, notes)
