import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from runner.tasks.box_scores import coco_scores


def record(truth=(), found=()):
    """Truth is (class, corners, difficult); a detection is (class, corners, score)."""

    def columns(rows, last):
        return {key: [row[i] for row in rows] for i, key in enumerate(("labels", "boxes", last))}

    return {"width": 640, "height": 640, "truth": columns(truth, "difficult"), **columns(found, "scores")}


def pycocotools_stats(records, classes):
    def annotations(side, source, key):
        rows = [
            {"image_id": i, "category_id": classes.index(name), "bbox": [x, y, right - x, bottom - y], key: value}
            for i, part in enumerate(map(side, records))
            for (x, y, right, bottom), name, value in zip(part["boxes"], part["labels"], part[source], strict=True)
        ]
        return [row | {"id": n, "area": row["bbox"][2] * row["bbox"][3]} for n, row in enumerate(rows, 1)]

    truth = COCO()
    truth.dataset = {
        "images": [{"id": i} for i in range(len(records))],
        "categories": [{"id": i} for i in range(len(classes))],
        "annotations": annotations(lambda r: r["truth"], "difficult", "iscrowd"),
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(annotations(lambda r: r, "scores", "score")), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[:3]


def test_the_published_coco_scores_are_reproduced(real_data):
    truth, detections, expected = (
        json.loads((real_data / "oracle" / "coco100" / f"{name}.json").read_text())
        for name in ("gt", "detections", "expected")
    )
    names = {category["id"]: category["name"] for category in truth["categories"]}

    def of(image_id, rows, key):
        mine = ((row, *row["bbox"]) for row in rows if row["image_id"] == image_id)
        return [(names[row["category_id"]], [x, y, x + w, y + h], row[key]) for row, x, y, w, h in mine]

    ids = sorted(image["id"] for image in truth["images"])
    records = [record(of(i, truth["annotations"], "iscrowd"), of(i, detections, "score")) for i in ids]
    published = {"map": "AP", "map50": "AP50", "map75": "AP75"}
    wanted = {ours: expected["published"][theirs] for ours, theirs in published.items()}
    wanted |= {f"ap/{name}": ap for name, ap in expected["computed_per_class_AP"].items() if ap is not None}
    assert coco_scores(records, list(names.values())) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_pycocotools(seed):
    rng, classes, records = np.random.default_rng(seed), ["a", "b", "c", "unused"], []
    for _ in range(12):
        starts = rng.uniform(20, 200, (rng.integers(0, 8), 2))
        boxes = np.hstack([starts, starts + rng.uniform(30, 90, starts.shape)])
        truth = [(classes[rng.integers(3)], box.tolist(), rng.random() < 0.2) for box in boxes]
        found = [(name, rng.normal(box, 4).tolist(), round(rng.random(), 1)) for name, box, _ in truth * 2]
        records.append(record(truth, [*found[2:], ("unused", [0, 0, 9, 9], 0.5)]))
    scores = coco_scores(records, classes)
    assert 0.05 < scores["map"] < 0.95
    assert [scores[key] for key in ("map", "map50", "map75")] == pytest.approx(pycocotools_stats(records, classes))


def test_no_detections_score_zero():
    scores = coco_scores([record([("a", [0, 0, 9, 9], False)])], ["a", "b"])
    assert scores == {"map": 0, "map50": 0, "map75": 0, "ap/a": 0}
    assert coco_scores([record()], ["a"]) == {"map": 0, "map50": 0, "map75": 0}


def test_a_difficult_object_is_neither_a_miss_nor_a_false_positive():
    easy, hard = [0, 0, 20, 20], [50, 50, 80, 80]
    truth = [("a", easy, False), ("a", hard, True)]
    for found in ([("a", easy, 0.5)], [("a", easy, 0.5), ("a", hard, 0.9)]):
        assert coco_scores([record(truth, found)], ["a"])["map"] == pytest.approx(1)
