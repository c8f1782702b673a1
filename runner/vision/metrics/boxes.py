"""The scores of a detector's records: COCO's, Pascal VOC's, and those of the best threshold."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import hotcoco
import numpy as np

from runner.vision.metrics.box_matching import (
    Floats,
    GroundTruth,
    Integers,
    Matches,
    Predictions,
    Record,
    as_arrays,
    match_arrays,
)

IOU_50, IOU_75 = 0, 5  # indices into COCO's thresholds .50, .55, ... .95
AREAS = ("small", "medium", "large")
MAX_DETECTIONS = (1, 10, 100)  # detections of a class in an image


def detection_limit(most_objects: int) -> int:
    """How many detections of a class count in an image, where one has `most_objects` of a class.

    It is COCO's 100 if that is enough, and otherwise the first of 300, 1,000, 3,000 and so on that is.
    """
    limits: Iterator[int] = (first * 10**power for power in count(2) for first in (1, 3))
    return next(limit for limit in limits if limit >= most_objects)


def ranks_by_id(records: Sequence[Record]) -> Integers:
    """The place of each of `records` in the order of their image ids, by which pycocotools breaks ties of scores."""
    keys = [(isinstance(record["image_id"], str), record["image_id"]) for record in records]
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))


def detection_scores(records: Sequence[Record], classes: Sequence[str]) -> dict[str, float]:
    """Compute all of a detector's scores from its `records`, with the headline scores first.

    Any of `classes` that has no object to find gets no AP and is left out of every mean.
    """
    ground_truth, predictions = as_arrays(records, classes)
    coco = _coco_scores(records, classes, ground_truth, predictions)
    matches = match_arrays(ground_truth, predictions, (len(records), len(classes)))
    return (
        {key: coco[key] for key in ("map", "map50", "map75")} | voc_scores(matches) | at_best_threshold(matches) | coco
    )


def coco_scores(records: Sequence[Record], classes: Sequence[str]) -> dict[str, float]:
    """Compute COCO's twelve numbers from `records`, and the AP of each of `classes`.

    The numbers for an object size that does not occur are left out, and detections of other classes are ignored.
    """
    others = {name for record in records for name in record["labels"]}.difference(classes)  # these go unscored
    return _coco_scores(records, classes, *as_arrays(records, [*classes, *others]))


def _coco_scores(
    records: Sequence[Record], classes: Sequence[str], ground_truth: GroundTruth, predictions: Predictions
) -> dict[str, float]:
    ids = ranks_by_id(records)
    dataset = hotcoco.COCO.from_arrays(
        [{"id": i, "width": r["width"], "height": r["height"]} for i, r in zip(ids.tolist(), records, strict=True)],
        [{"id": number, "name": name} for number, name in enumerate(classes)],
        ids[ground_truth.images],
        ground_truth.labels,
        _corner_and_size(ground_truth.boxes),
        area=ground_truth.areas,
        iscrowd=~ground_truth.required,  # COCO's only way to make an object neither a miss nor a false positive
    )
    scores = np.fmax(predictions.scores, -np.inf)  # hotcoco refuses a NaN score, which pycocotools ranks last
    boxes = _corner_and_size(predictions.boxes)
    results = np.column_stack([ids[predictions.images], boxes, scores, predictions.labels])
    evaluation = hotcoco.COCOeval(dataset, dataset.load_res(results[predictions.labels < len(classes)]), "bbox")
    groups = (ground_truth.images * len(classes) + ground_truth.labels)[ground_truth.required]
    limit = detection_limit(int(np.unique(groups, return_counts=True)[1].max(initial=0)))
    evaluation.params.max_dets = sorted({*MAX_DETECTIONS, limit})
    evaluation.evaluate()
    evaluation.accumulate()
    assert evaluation.eval is not None
    precision = np.asarray(evaluation.eval["precision"])[..., -1]  # (IoU, recall, class, area)
    recall = np.asarray(evaluation.eval["recall"])  # (IoU, class, area, limit)
    slices = {
        "map": precision[..., 0],
        "map50": precision[IOU_50, ..., 0],
        "map75": precision[IOU_75, ..., 0],
        **{f"map_{size}": precision[..., i] for i, size in enumerate(AREAS, 1)},
        **{f"mar{most}": recall[:, :, 0, i] for i, most in enumerate(MAX_DETECTIONS)},
        **{f"mar_{size}": recall[:, :, i, -1] for i, size in enumerate(AREAS, 1)},
        **{f"ap/{name}": precision[:, :, i, 0] for i, name in enumerate(classes)},
        **{f"ap50/{name}": precision[IOU_50, :, i, 0] for i, name in enumerate(classes)},
    }
    # COCO writes -1 where there is no ground truth.
    defined = {key: float(values[values >= 0].mean()) for key, values in slices.items() if (values >= 0).any()}
    return {"map": 0.0, "map50": 0.0, "map75": 0.0} | defined


def voc_scores(matches: Matches) -> dict[str, float]:
    """Compute Pascal VOC's mAP from `matches`: 2007's 11-point AP, and later years' area under the curve."""
    eleven, area = [], []
    for label, total in enumerate(matches.object_counts.sum(0)):
        if total:
            found, precision = matches.curve(label)
            best_ahead = precision_envelope(precision)
            # Recall is compared in whole numbers, since 6 * 0.1 is more than 0.6.
            firsts = np.searchsorted(10 * found, np.arange(11) * total)
            eleven.append(np.append(best_ahead, 0)[firsts].mean())
            area.append(best_ahead @ np.diff(found, prepend=0) / total)
    return {"map_voc07": float(np.mean(eleven or 0)), "map_voc12": float(np.mean(area or 0))}


def at_best_threshold(matches: Matches) -> dict[str, float]:
    """Find the score threshold with the best F1 over all `matches`. Return it with its precision, recall and F1."""
    total = int(matches.object_counts.sum())
    if not matches.true_positive.any():
        return {"precision": 0.0, "recall": 0.0, "f1": 0.0, "threshold": float(matches.scores.max(initial=0))}
    found, kept = np.cumsum(matches.true_positive), np.arange(1, len(matches.true_positive) + 1)
    f1 = 2 * found / (kept + total)
    cut = int((f1 * matches.can_cut).argmax())
    metrics = {"precision": found[cut] / kept[cut], "recall": found[cut] / total, "f1": f1[cut]}
    return {key: float(value) for key, value in (metrics | {"threshold": matches.scores[cut]}).items()}


def precision_envelope(precision: Floats) -> Floats:
    """Interpolate `precision`, ordered by recall: each value becomes the best at that recall or a higher one."""
    return np.maximum.accumulate(precision[::-1])[::-1]


def coco_results(records: Sequence[Record], category_ids: Mapping[str, int]) -> list[dict[str, Any]]:
    """Convert `records` to the format that pycocotools' `loadRes` reads.

    `category_ids` gives the data set's id of each class name. A class that it lacks is left out.
    """
    return [
        {"image_id": r["image_id"], "category_id": category_ids[name], "bbox": [x, y, x2 - x, y2 - y], "score": score}
        for r in records
        for (x, y, x2, y2), name, score in zip(r["boxes"], r["labels"], r["scores"], strict=True)
        if name in category_ids
    ]


def _corner_and_size(corners: Floats) -> Floats:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
