import json
from xml.etree import ElementTree

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from runner.vision.metrics.box_matching import confusion, match
from runner.vision.metrics.boxes import coco_results, coco_scores, detection_scores, voc_scores

SIZES = ["_small", "_medium", "_large"]
TWELVE = [f"map{end}" for end in ["", 50, 75, *SIZES]] + [f"mar{end}" for end in [1, 10, 100, *SIZES]]
EASY, FAR, HUGE = [0, 0, 20, 20], [50, 50, 80, 80], [100, 100, 400, 400]


def record(ground_truth=(), found=(), image_id=1, areas=None):
    """An object is (class, corners, "", "difficult" or "crowd"); a detection is (class, corners, score)."""
    true = {"labels": [row[0] for row in ground_truth], "boxes": [row[1] for row in ground_truth]}
    true |= {kind: [row[2] == kind for row in ground_truth] for kind in ("difficult", "crowd")}
    true["areas"] = areas or [(right - x) * (bottom - y) for x, y, right, bottom in true["boxes"]]
    columns = {key: [row[i] for row in found] for i, key in enumerate(("labels", "boxes", "scores"))}
    return {"image_id": image_id, "width": 640, "height": 640, "truth": true, **columns}


def corners(x, y, width, height):
    return [float(x), float(y), float(x) + float(width), float(y) + float(height)]


def test_the_published_coco_scores_are_reproduced(real_data):
    ground_truth, detections, expected = (
        json.loads((real_data / "oracle" / "coco100" / f"{name}.json").read_text())
        for name in ("gt", "detections", "expected")
    )
    names = {category["id"]: category["name"] for category in ground_truth["categories"]}
    records = []
    for image in ground_truth["images"]:
        true, found = (
            [row for row in rows if row["image_id"] == image["id"]]
            for rows in (ground_truth["annotations"], detections)
        )
        records.append(
            record(
                [(names[row["category_id"]], corners(*row["bbox"]), "crowd" * row["iscrowd"]) for row in true],
                [(names[row["category_id"]], corners(*row["bbox"]), row["score"]) for row in found],
                image["id"],
                [row["area"] for row in true],
            )
        )
    scores = detection_scores(records, list(names.values()))
    assert [scores[key] for key in TWELVE] == pytest.approx(list(expected["published"].values()), abs=1e-6)
    by_class = {key.removeprefix("ap/"): value for key, value in scores.items() if key.startswith("ap/")}
    assert by_class == pytest.approx(
        {k: v for k, v in expected["computed_per_class_AP"].items() if v is not None}, abs=1e-6
    )

    for each in records:
        true = each["truth"]
        each.update(boxes=true["boxes"], labels=true["labels"], scores=[1.0] * len(true["boxes"]))
    perfect = detection_scores(records, list(names.values()))
    assert [perfect[key] for key in ("map", "map_voc07", "map_voc12", "mar100", "f1")] == pytest.approx([1] * 5)


@pytest.mark.parametrize("name", ["voc_7img", "voc_cats"])
def test_the_published_voc_scores_are_reproduced(real_data, name):
    folder, records = real_data / "oracle" / name, []
    for path in sorted((folder / "groundtruths").iterdir()):
        if path.suffix == ".xml":
            tags = ("xmin", "ymin", "xmax", "ymax")
            objects = ElementTree.parse(path).findall("object")
            ground_truth = [
                (o.findtext("name"), [float(o.findtext(f"bndbox/{tag}")) for tag in tags], "") for o in objects
            ]
        else:
            ground_truth = [(row[0], corners(*row[1:]), "") for row in map(str.split, path.read_text().splitlines())]
        listed = folder / "detections" / f"{path.stem}.txt"
        rows = map(str.split, listed.read_text().splitlines()) if listed.exists() else ()
        records.append(record(ground_truth, [(row[0], corners(*row[2:]), float(row[1])) for row in rows]))
    expected = json.loads((folder / "expected.json").read_text())
    if name == "voc_7img":  # the published 11-point figure lost its recall-0.6 term to rounding
        expected["published_by_iou"]["0.1"] = expected["computed_here_width_plus_1"]["0.1"]
    for iou, (area, eleven) in expected["published_by_iou"].items():
        scores = voc_scores(match(records, ["cat", "person"], float(iou)))
        assert scores == pytest.approx(
            {"map_voc12": area, "map_voc07": eleven}, abs=5e-5 if name == "voc_cats" else 1e-6
        )


@pytest.mark.parametrize("seed", range(3))
def test_pycocotools_scores_our_results_the_same(seed):
    rng, ids, records, annotations = np.random.default_rng(seed), {"a": 7, "b": 0, "c": 3, "unused": 9}, [], []
    for image_id in rng.permutation(12).tolist():
        starts = rng.uniform(20, 200, (rng.integers(0, 8), 2))
        boxes = np.hstack([starts, starts + rng.uniform(15, 140, starts.shape)]).tolist()
        ground_truth = [
            ("abc"[rng.integers(3)], box, rng.choice(["difficult", "crowd", "", "", "", ""])) for box in boxes
        ]
        found = [(name, rng.normal(box, 2).tolist(), round(rng.random(), 1)) for name, box, _ in ground_truth * 2]
        records.append(record(ground_truth, [*found[2:], ("unused", [0, 0, 9, 9], 0.5)], image_id))
        for (name, (x, y, right, bottom), kind), area in zip(ground_truth, records[-1]["truth"]["areas"], strict=True):
            row = {"image_id": image_id, "category_id": ids[name], "bbox": [x, y, right - x, bottom - y], "area": area}
            annotations.append(row | {"id": len(annotations) + 1, "iscrowd": int(bool(kind))})
    ground_truth = COCO()
    ground_truth.dataset = {"images": [{"id": i} for i in range(12)], "categories": [{"id": i} for i in ids.values()]}
    ground_truth.dataset["annotations"] = annotations
    ground_truth.createIndex()
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(coco_results(records, ids)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    scores = detection_scores(records, list(ids))
    assert 0.05 < scores["map"] < 0.95
    assert [scores.get(key, -1) for key in TWELVE] == pytest.approx(evaluation.stats, abs=1e-9)


@pytest.mark.parametrize("records", [[record([("a", EASY, "")])], [record()], [record(found=[("b", EASY, 0.5)])]])
def test_no_detections_or_no_objects_score_zero(records):
    scores = detection_scores(records, ["a", "b"])
    assert {"map", "map50", "map_voc07", "map_voc12", "precision", "recall", "f1"} <= scores.keys()
    assert {value for key, value in scores.items() if key != "threshold"} == {0}


@pytest.mark.parametrize(("kind", "box"), [("difficult", HUGE), ("crowd", [120, 120, 150, 150])])
def test_a_difficult_object_or_a_crowd_is_neither_a_miss_nor_a_false_positive(kind, box):
    ground_truth = [("a", EASY, ""), ("a", HUGE, kind)]
    for found in ([("a", EASY, 0.5)], [("a", EASY, 0.5), ("a", box, 0.9), ("a", box, 0.8)]):
        scores = detection_scores([record(ground_truth, found)], ["a"])
        assert [scores[key] for key in ("map", "map_voc07", "map_voc12", "f1")] == pytest.approx([1] * 4)
        assert confusion([record(ground_truth, found)], ["a"], 0.5).tolist() == [[1, 0], [0, 0]]


def test_the_best_threshold_and_the_errors_at_it():
    found = [("a", EASY, 0.9), ("a", EASY, 0.8), ("b", FAR, 0.7), ("a", HUGE, 0.7), ("b", HUGE, 0.1), ("b", EASY, 0.1)]
    records = [record([("a", EASY, ""), ("b", FAR, ""), ("b", HUGE, "")], found), record([("a", FAR, "")], image_id=2)]
    scores = detection_scores(records, ["a", "b"])
    assert [scores[key] for key in ("threshold", "precision", "recall", "f1")] == [0.1, 3 / 6, 3 / 4, 0.6]
    assert [counts.tolist() for counts in match(records, ["a", "b"]).errors_per_image(0.7)] == [[1, 1], [2, 0]]
    assert confusion(records, ["a", "b"], 0.7).tolist() == [[1, 0, 1], [1, 1, 0], [1, 0, 0]]


def tied_records(rng):
    """Few corners and few scores, so that overlaps and scores are often equal. Some images have no boxes."""

    def rows(values):
        starts = rng.integers(0, 3, (rng.choice([0, 3, 15]), 2)) * 10
        boxes = np.hstack([starts, starts + rng.choice([19, 29, 39], starts.shape)]).tolist()
        return [("ab"[rng.integers(2)], box, rng.choice(values).item()) for box in boxes]

    return [record(rows(["difficult", "crowd", "", "", ""]), rows([0.2, 0.5, 0.8]), i) for i in range(30)]


def outcomes_box_by_box(each):
    """The score, label and hit of each detection that counts, with boxes as sets of pixels."""

    def pixels(left, top, right, bottom):
        return {(x, y) for x in range(left, right + 1) for y in range(top, bottom + 1)}

    ground_truth, taken = each["truth"], set()
    detections = zip(each["scores"], each["labels"], each["boxes"], strict=True)
    for score, name, box in sorted(detections, key=lambda row: -row[0]):
        own = pixels(*box)
        same = {i: pixels(*true) for i, true in enumerate(ground_truth["boxes"]) if ground_truth["labels"][i] == name}
        ious = {i: len(own & true) / len(own | true) for i, true in same.items() if not ground_truth["crowd"][i]}
        nearest = max((i for i in ious if ious[i] >= 0.5), key=ious.get, default=None)
        if nearest is not None and ground_truth["difficult"][nearest]:
            continue
        if nearest is not None and nearest not in taken:
            taken.add(nearest)
            yield score, "ab".index(name), True
        elif not any(ground_truth["crowd"][i] and len(own & true) / len(own) >= 0.5 for i, true in same.items()):
            yield score, "ab".index(name), False


@pytest.mark.parametrize("seed", range(3))
def test_matching_a_whole_split_equals_matching_box_by_box(seed):
    records = tied_records(np.random.default_rng(seed))
    expected = [(*row, image) for image, each in enumerate(records) for row in outcomes_box_by_box(each)]
    matches = match(records, ["a", "b"])
    rows = zip(matches.scores, matches.labels, matches.true_positive, matches.images, strict=True)
    assert list(rows) == sorted(expected, key=lambda row: -row[0])
    by_image = sum(confusion([each], ["a", "b"], 0.5) for each in records)
    assert confusion(records, ["a", "b"], 0.5).tolist() == by_image.tolist()


def test_a_nan_score_ranks_last():
    found = [("a", FAR, float("nan")), ("a", EASY, 0.1)]
    scores = detection_scores([record([("a", EASY, "")], found)], ["a"])
    assert [scores[key] for key in ("map", "mar1", "map_voc12")] == pytest.approx([1] * 3)


def test_coco_scores_leave_out_detections_of_other_classes():
    ground_truth, found = [("a", EASY, "")], [("a", EASY, 0.5)]
    with_other = coco_scores([record(ground_truth, [("other", FAR, 0.9), *found])], ["a"])
    assert with_other == coco_scores([record(ground_truth, found)], ["a"])


def test_a_record_with_lists_of_unequal_length_is_refused():
    whole = record(found=[("a", EASY, 0.5)])
    with pytest.raises(ValueError, match="Record 1 has 1 boxes but 0 in 'scores'"):
        detection_scores([whole, whole | {"scores": []}, whole | {"scores": [0.5, 0.4]}], ["a"])
