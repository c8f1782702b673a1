"""Turn what a detector found in an image into the record that is scored, drawn and written by `runner predict`."""

from collections.abc import Sequence
from typing import Any

import torch

from runner.data.detection.dataset import ImageMetadata
from runner.data.instances import Instances, as_lists


def reported_objects(
    found: Instances, labels: Sequence[int], threshold: float | None, class_thresholds: Sequence[float] | None
) -> Instances:
    """Select the objects that go into a record.

    Args:
        found: The detections of one image, clipped to it.
        labels: The indices of the classes that are reported.
        threshold: A score must be above this, if it is given.
        class_thresholds: A score must reach that of its class, if they are given.
    """
    boxes, scores = found.boxes, found.scores
    assert scores is not None
    # A box that lay wholly in a letterbox's padding has no area after clipping.
    kept = (boxes[:, 2:] > boxes[:, :2]).all(1) & torch.isin(found.labels, found.labels.new_tensor(labels))
    if threshold is not None:
        kept &= scores > threshold
    if class_thresholds is not None:
        kept &= scores.float() >= torch.tensor(class_thresholds, device=scores.device)[found.labels]
    return found[kept]


def as_record(metadata: ImageMetadata, found: Instances, classes: Sequence[str]) -> dict[str, Any]:
    """Make the record of the objects `found` in the image of `metadata`, with their `classes` by name.

    An image from a data set also gets its `image_id`, and its ground truth under `truth`.
    """
    assert found.scores is not None
    record = {
        "image": metadata.name,
        "width": metadata.size[0],
        "height": metadata.size[1],
        "boxes": found.boxes.tolist(),
        "scores": found.scores.tolist(),
        "labels": [classes[i] for i in found.labels.tolist()],
    }
    if found.fields:
        record["fields"] = as_lists(found.fields)
    if metadata.image_id is not None:
        truth = {key: getattr(metadata, key).tolist() for key in ("boxes", "difficult", "crowd", "areas")}
        truth["labels"] = [classes[i] for i in metadata.labels]
        if metadata.fields:
            truth["fields"] = as_lists(metadata.fields)
        record |= {"image_id": metadata.image_id, "truth": truth}
    return record
