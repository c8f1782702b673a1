"""Train a detection recipe from scratch, time the whole command, and score best.pt on the test split.

The score is confirmed by pycocotools against the Pascal VOC files, which this script reads by itself.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import runner


def command(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "runner", *arguments, "--json"]))


def by_pycocotools(run, data):
    task = runner.load(run["dir"])
    test, classes = task.dataset("test"), task.classes
    with torch.no_grad():
        records = [task.predict(task.collate([test[index]], None))[0] for index in range(len(test))]
    names = (data / "ImageSets/Main/test.txt").read_text().split()
    truths, found = [], []
    for image, name in enumerate(names):
        for element in ElementTree.parse(data / f"Annotations/{name}.xml").findall("object"):
            x, y, right, bottom = (float(element.findtext(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax"))
            box = {"bbox": [x, y, right - x, bottom - y], "area": (right - x) * (bottom - y), "iscrowd": 0}
            label = classes.index(element.findtext("name"))
            truths.append({"id": len(truths) + 1, "image_id": image, "category_id": label, **box})
    for record in records:
        image = names.index(Path(record["image"]).stem)
        for (x, y, right, bottom), score, label in zip(
            record["boxes"], record["scores"], record["labels"], strict=True
        ):
            box = [x, y, right - x, bottom - y]
            found.append({"image_id": image, "category_id": classes.index(label), "bbox": box, "score": score})
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        ids = {"images": range(len(names)), "categories": range(len(classes))}
        truth.dataset = {"info": {}, "annotations": truths} | {key: [{"id": i} for i in ids[key]] for key in ids}
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"map": evaluation.stats[0], "map50": evaluation.stats[1]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("data", type=Path, help="a Pascal VOC folder with a test split")
    parser.add_argument("-m", "--modify", nargs="*", default=[], metavar="SECTION/KEY=VALUE")
    parser.add_argument("--root", help="keep the run here; a run that is finished there is scored but not timed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        began = time.time()
        settings = [f"data/root={arguments.data}", *arguments.modify]
        run = command("train", "-c", arguments.config, "-m", *settings, "--root", arguments.root or scratch)
        seconds = time.time() - began
        ours, theirs = command("eval", run["dir"], "--split", "test")["metrics"], by_pycocotools(run, arguments.data)
    print(f"whole command: {seconds:.0f} s" if run["created"] > began else "trained earlier, so not timed")
    for name in ("map50", "map"):
        print(
            f"{name}: val {run['best']['scores'][name]:.4f}, test {ours[name]:.4f}, by pycocotools {theirs[name]:.4f}"
        )
    sys.exit(any(abs(ours[name] - theirs[name]) > 1e-4 for name in theirs))
