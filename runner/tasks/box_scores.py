"""COCO's mean average precision of a detector's records."""

from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np

IOU_50, IOU_75 = 0, 5  # places among COCO's thresholds .50, .55, ... .95


def coco_scores(records: Sequence[dict[str, Any]], classes: Sequence[str]) -> dict[str, float]:
    """`map`, `map50`, `map75` and `ap/<class>`. A class with no object to find has no AP and is in no mean."""
    ids = {name: number for number, name in enumerate(classes, 1)}
    truths: list[dict[str, Any]] = []
    detections: list[dict[str, Any]] = []
    for image_id, record in enumerate(records, 1):
        truth = record["truth"]
        for box, name, difficult in zip(truth["boxes"], truth["labels"], truth["difficult"], strict=True):
            # A crowd region is COCO's only way to make an object neither a miss nor a false positive.
            truths.append(_annotation(len(truths) + 1, image_id, ids[name], box) | {"iscrowd": int(difficult)})
        for box, name, score in zip(record["boxes"], record["labels"], record["scores"], strict=True):
            detections.append(_annotation(len(detections) + 1, image_id, ids[name], box) | {"score": score})
    common = {
        "images": [{"id": i, "width": r["width"], "height": r["height"]} for i, r in enumerate(records, 1)],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
    }
    evaluation = hotcoco.COCOeval(
        hotcoco.COCO(common | {"annotations": truths}), hotcoco.COCO(common | {"annotations": detections}), "bbox"
    )
    evaluation.evaluate()
    evaluation.accumulate()
    assert evaluation.eval is not None
    # (IoU, recall, class, area, limit), of which all areas and 100 detections; -1 marks a class with no truth.
    precision = np.asarray(evaluation.eval["precision"])[..., 0, -1]
    ap = {name: precision[..., i].mean(1) for i, name in enumerate(classes) if precision[0, 0, i] >= 0}
    mean = np.mean(list(ap.values()), axis=0) if ap else np.zeros(len(precision))
    overall = {"map": float(mean.mean()), "map50": float(mean[IOU_50]), "map75": float(mean[IOU_75])}
    return overall | {f"ap/{name}": float(values.mean()) for name, values in ap.items()}


def _annotation(number: int, image_id: int, category_id: int, corners: Sequence[float]) -> dict[str, Any]:
    left, top, right, bottom = corners
    width, height = right - left, bottom - top
    box = [left, top, width, height]
    return {"id": number, "image_id": image_id, "category_id": category_id, "bbox": box, "area": width * height}
