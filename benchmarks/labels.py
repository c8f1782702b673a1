"""How long labels of COCO's size take to open, and how much memory a forked loader worker adds by reading them.

    python benchmarks/labels.py [--formats coco yolo voc] [--images 120000] [--boxes 900000]

The sets are generated in a temporary folder (about 2 GB for each) and removed afterwards.
"""

import argparse
import gc
import io
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from runner.data.detection.source import Splits, find_classes
from runner.data.formats import cache
from runner.data.section import DetectionData

WIDTH, HEIGHT = 640, 480
CLASSES = [f"class {number}" for number in range(80)]
POLYGON = json.dumps([[round(100 + 7.31 * i, 2) for i in range(48)]])  # COCO's files are mostly such masks
VAL_SHARE = 1 / 24


def generate(root, label_format, images, boxes):
    """Write a data set with a train and a val split into `root`, with these numbers of images and boxes in all."""
    rng, jpeg = np.random.default_rng(0), io.BytesIO()
    Image.new("L", (WIDTH, HEIGHT)).save(jpeg, "JPEG", optimize=True)
    for split, share in (("train", 1 - VAL_SHARE), ("val", VAL_SHARE)):
        counts = rng.multinomial(round(boxes * share), np.full(round(images * share), 1 / round(images * share)))
        boxes_by_image = {}
        (root / split).mkdir(parents=True)
        for number, count in enumerate(counts):
            name = f"{split}{number:012}"
            (root / split / f"{name}.jpg").write_bytes(jpeg.getvalue())
            boxes_by_image[name] = rng.integers(
                (0, 0, 0, 5, 5), (len(CLASSES), 400, 300, 240, 180), (count, 5)
            ).tolist()
        WRITERS[label_format](root, split, boxes_by_image)


def write_coco(root, split, boxes_by_image):
    images = [
        {"id": i, "file_name": f"{n}.jpg", "width": WIDTH, "height": HEIGHT} for i, n in enumerate(boxes_by_image)
    ]
    rows = ((image, row) for image, image_boxes in enumerate(boxes_by_image.values()) for row in image_boxes)
    annotations = ",".join(
        f'{{"segmentation": {POLYGON}, "area": {w * h / 2}, "iscrowd": 0, "image_id": {image}, '
        f'"bbox": [{x}.25, {y}.5, {w}.0, {h}.0], "category_id": {label}, "id": {number}}}'
        for number, (image, (label, x, y, w, h)) in enumerate(rows)
    )
    categories = json.dumps([{"id": i, "name": name} for i, name in enumerate(CLASSES)])
    (root / "annotations").mkdir(exist_ok=True)
    (root / "annotations" / f"instances_{split}.json").write_text(
        f'{{"images": {json.dumps(images)}, "annotations": [{annotations}], "categories": {categories}}}'
    )


def write_yolo(root, split, boxes_by_image):
    (root / "data.yaml").write_text(json.dumps({"train": "train", "val": "val", "names": CLASSES}))
    for name, image_boxes in boxes_by_image.items():
        rows = (
            f"{c} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}\n"
            for c, x, y, w, h in image_boxes
        )
        (root / split / f"{name}.txt").write_text("".join(rows))


def write_voc(root, split, boxes_by_image):
    for name, image_boxes in boxes_by_image.items():
        objects = "".join(
            f"<object><name>{CLASSES[c]}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for c, x, y, w, h in image_boxes
        )
        (root / split / f"{name}.xml").write_text(f"<annotation>{objects}</annotation>")


WRITERS = {"coco": write_coco, "yolo": write_yolo, "voc": write_voc}


def open_labels(root):
    """All that a launch does with the labels: find the classes, then read and fingerprint each split."""
    began, used = time.perf_counter(), time.process_time()
    data = DetectionData(root=root)
    splits = Splits(data, find_classes(data))
    labels = [splits.labels(split) for split in ("train", "val")]
    result = {
        "fingerprints": [split.digest() for split in labels],
        "seconds": time.perf_counter() - began,
        "cpu": time.process_time() - used,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
        "boxes": sum(len(split.corners) for split in labels),
        "arrays": sum(getattr(labels[0], name).nbytes for name in cache.ARRAYS) / 1e6,
    }
    results = multiprocessing.get_context("fork").SimpleQueue()
    worker = multiprocessing.get_context("fork").Process(target=read_an_epoch, args=(labels[0], results))
    worker.start()
    worker.join()
    return result | {"worker": results.get()}


def read_an_epoch(labels, results):
    """Megabytes that become this process's own while it reads each image's labels, as a loader worker does."""
    gc.collect()  # copies the pages of the imported modules, which every worker pays whatever the data
    before = psutil.Process().memory_full_info().uss
    for index in range(len(labels)):
        str(labels.names[index]), labels.image_ids[index].item()
        for column in (labels.corners, labels.class_ids, labels.difficult, labels.crowd, labels.areas):
            column[labels.rows(index)].copy()
    gc.collect()
    results.put((psutil.Process().memory_full_info().uss - before) / 1e6)


def in_a_new_process(function, *arguments):
    """Call `function` in a fresh process, so that its peak memory and caches are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=list(WRITERS), default=list(WRITERS))
    parser.add_argument("--images", type=int, default=120_000)
    parser.add_argument("--boxes", type=int, default=900_000)
    arguments = parser.parse_args()
    print("| format | first time | peak memory | later | peak memory | arrays | a worker adds |\n" + "|---" * 7 + "|")
    for label_format in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["RUNNER_CACHE"], root = f"{folder}/cache", Path(folder) / "set"
            in_a_new_process(generate, root, label_format, arguments.images, arguments.boxes)
            time.sleep(cache.MIN_AGE)
            first, later = (in_a_new_process(open_labels, root) for _ in range(2))
        assert first["fingerprints"] == later["fingerprints"] and abs(later["boxes"] - arguments.boxes) <= 1
        times = [f"{r['seconds']:.1f} s ({r['cpu']:.1f} s of CPU) | {r['peak']:.0f} MB" for r in (first, later)]
        print(
            f"| {label_format} | {' | '.join(times)} | {later['arrays']:.0f} MB | {later['worker']:.1f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
