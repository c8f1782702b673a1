"""COCO evaluation from a detector's records to its scores, beside pycocotools and faster-coco-eval.

The records are generated in the proportions of COCO val2017. The peers compute COCO's twelve numbers; runner also
computes each class's AP, the VOC scores and the best threshold. At full size pycocotools takes minutes a round.
"""

import argparse
import contextlib
import gc
import io
import time
from functools import partial

import faster_coco_eval
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from timing import interleaved, machine, report

from runner.vision.metrics.boxes import detection_scores

CLASSES = [f"class {number}" for number in range(80)]
# The commonest class has 30% of the objects, as people do in COCO.
SHARES = np.append(0.3, 0.7 * (tail := 1 / np.arange(8, 87)) / tail.sum())
WIDTH, HEIGHT, DETECTIONS = 640, 480, 100
SIZES = ["_small", "_medium", "_large"]
TWELVE = [f"map{end}" for end in ["", 50, 75, *SIZES]] + [f"mar{end}" for end in [1, 10, 100, *SIZES]]


def random_boxes(rng, count):
    """Draw `count` boxes from `rng`, with log-normal sides, anywhere in the image."""
    sides = rng.lognormal(4.0, 1.0, (count, 1)) * rng.lognormal(0, 0.3, (count, 2))
    sides = sides.clip(3, (WIDTH, HEIGHT))
    starts = rng.random((count, 2)) * ((WIDTH, HEIGHT) - sides)
    return np.hstack([starts, starts + sides])


def jittered(rng, boxes, spread):
    """Move each edge of `boxes` by about `spread` of the box's side, drawing from `rng`."""
    moved = boxes + rng.normal(size=boxes.shape) * spread[:, None] * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    return np.sort(moved.reshape(-1, 2, 2).clip(0, (WIDTH, HEIGHT)), axis=1).reshape(-1, 4)


def make_record(rng, image_id):
    """Draw from `rng` the ground truth and the 100 detections of the image `image_id`."""
    count = 0 if rng.random() < 0.01 else min(rng.geometric(1 / 7.4), 63)
    boxes = random_boxes(rng, count)
    labels = rng.choice(rng.choice(len(CLASSES), 1 + count // 2, p=SHARES), count)  # a scene repeats its classes
    ground_truth = {
        "boxes": boxes.tolist(),
        "labels": [CLASSES[label] for label in labels],
        "areas": (0.6 * (boxes[:, 2:] - boxes[:, :2]).prod(1)).tolist(),  # COCO's are those of the masks
        "difficult": [False] * count,
        "crowd": (rng.random(count) < 0.012).tolist(),
    }
    # Most objects are found once and fairly well, with looser and less confident boxes around; the rest is background.
    seen = np.flatnonzero(rng.random(count) < 0.85)
    near = rng.permutation(np.repeat(np.arange(count), 4))[: DETECTIONS - len(seen)]
    stray = DETECTIONS - len(seen) - len(near)
    spread = np.append(rng.lognormal(-2.9, 0.6, len(seen)), rng.uniform(0.15, 0.4, len(near)))
    found = np.vstack([jittered(rng, boxes[np.append(seen, near)], spread), random_boxes(rng, stray)])
    scores = np.concatenate([rng.beta(2.5, 2, len(seen)), rng.beta(1, 6, len(near)), rng.beta(1, 12, stray)])
    names = np.concatenate([labels[seen], labels[near], rng.choice(len(CLASSES), stray, p=SHARES)])
    names = np.where(rng.random(DETECTIONS) < 0.08, rng.choice(len(CLASSES), DETECTIONS, p=SHARES), names)
    order = np.argsort(-scores)
    return {
        "image_id": image_id,
        "width": WIDTH,
        "height": HEIGHT,
        "boxes": found[order].astype(np.float32).tolist(),
        "scores": scores[order].astype(np.float32).tolist(),
        "labels": [CLASSES[label] for label in names[order]],
        "truth": ground_truth,
    }


def make_records(images):
    """Generate the records of this many `images`, the same each time."""
    rng = np.random.default_rng(0)
    return [make_record(rng, image_id) for image_id in rng.choice(600_000, images, replace=False).tolist()]


def peer_scores(dataset_type, evaluation_type, records):
    """Compute COCO's twelve numbers from `records` with a library's `dataset_type` and `evaluation_type`."""
    ids, annotations, results = {name: number for number, name in enumerate(CLASSES, 1)}, [], []
    for record in records:
        image, ground_truth = record["image_id"], record["truth"]
        columns = (ground_truth[key] for key in ("boxes", "labels", "areas", "crowd"))
        for (x, y, right, bottom), name, area, crowd in zip(*columns, strict=True):
            row = {"image_id": image, "category_id": ids[name], "bbox": [x, y, right - x, bottom - y], "area": area}
            annotations.append(row | {"id": len(annotations) + 1, "iscrowd": int(crowd)})
        results += [
            {"image_id": image, "category_id": ids[name], "bbox": [x, y, right - x, bottom - y], "score": score}
            for (x, y, right, bottom), name, score in zip(
                record["boxes"], record["labels"], record["scores"], strict=True
            )
        ]
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = dataset_type()
        dataset.dataset = {
            "images": [{"id": record["image_id"], "width": WIDTH, "height": HEIGHT} for record in records],
            "categories": [{"id": number, "name": name} for name, number in ids.items()],
            "annotations": annotations,
        }
        dataset.createIndex()
        evaluation = evaluation_type(dataset, dataset.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return list(evaluation.stats[:12])


def our_scores(records):
    """Compute all of runner's scores from `records`, and return COCO's twelve, with -1 for a missing one."""
    scores = detection_scores(records, CLASSES)
    return [scores.get(key, -1) for key in TWELVE]


SCORERS = {
    "pycocotools": partial(peer_scores, COCO, COCOeval),
    "faster-coco-eval": partial(peer_scores, faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster),
    "runner": our_scores,
}


def timed(scorer, records):
    """Run `scorer` on `records`, and return its scores with its wall and CPU time in seconds."""
    gc.collect()  # so that nobody pays for the garbage of the one before
    wall, cpu = time.perf_counter(), time.process_time()
    scores = scorer(records)
    return {"wall": time.perf_counter() - wall, "CPU": time.process_time() - cpu, "scores": scores}


def main():
    """Time each scorer, check that all agree, and print the medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    records = make_records(options.images)
    found = interleaved({name: partial(timed, scorer, records) for name, scorer in SCORERS.items()}, options.rounds)
    expected = found["pycocotools"][0]["scores"]
    for name, rounds in found.items():
        for each in rounds:
            np.testing.assert_allclose(each["scores"], expected, rtol=0, atol=1e-9, err_msg=name)
    objects = sum(len(record["truth"]["boxes"]) for record in records)
    print(f"{len(records):,} images, {objects:,} objects, {DETECTIONS * len(records):,} detections")
    print(f"All agree on the twelve numbers: mAP {expected[0]:.3f}, mAP50 {expected[1]:.3f}, mAR {expected[8]:.3f}")
    for clock in ("wall", "CPU"):
        times = {name: [each[clock] for each in rounds] for name, rounds in found.items()}
        medians = report(f"From records to scores, {clock} time", times, "s")
        print(f"  runner is {medians['pycocotools'] / medians['runner']:.1f} times as fast as pycocotools")


if __name__ == "__main__":
    main()
