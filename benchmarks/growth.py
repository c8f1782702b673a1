"""Run commands at a usual size and at ten times that: their time and memory may grow no faster than the job.

The data is generated and the models are tiny, so that the runner's own work counts. Seconds are the processor's, user
and system, with child processes. Memory is the peak of the largest process. Each command also runs on a nearly empty
job, which gives its start-up, and the ratios are of what it needs beyond that. It exits with 1 if a case fails.
"""

import argparse
import functools
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from timing import RUNNER, machine, run

from runner.data import video
from runner.data.formats.cache import MIN_AGE

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import label_files
from made_up_detections import detected, images
from paired_shapes import write_pairs
from street_scenes import write_scenes

MOST_GROWTH = 15  # for ten times the job. Sorting gives about 13, and work on all pairs 100.
NOISE = 0.1  # the share of the start-up's cost by which two measurements may differ
SIZE, SIDE = (128, 64), 16  # of a generated image, and of a square in it
COLOURS = ["red", "lime", "blue"]
TINY = "model/backbone=small model/width=12 model/depth=1 model/neck_width=24 model/stride=8 data/size=128x64"
DETECTOR = f"task/name=centernet {TINY} train/batch_size=4 optim/lr=0.01 augment/colour=0 eval/every=off eval/limit=32"
MEASURE = """
import contextlib, ctypes, os, resource, subprocess, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: a process counts only if it is waited for
code = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
with contextlib.suppress(ChildProcessError):
    while True:
        os.wait()
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)
sys.exit(code)
"""
BROWSE = """
import pathlib, shutil, sys
from playwright.sync_api import sync_playwright
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page()
    page.goto(pathlib.Path(sys.argv[1]).absolute().as_uri())
    for threshold in "0.9", "0.7", "0.5":
        page.locator("#threshold").fill(threshold)
    page.locator("#errors").get_by_role("button", name="all", exact=True).click()
    assert page.locator("figure").count() and page.locator("#counts").inner_text().startswith("0.500")
    browser.close()
"""


# Each of these makes its files once, in the working directory, and returns their name.


@functools.cache
def photos(count):
    """Squares on textures: `count` images in train and in val. One in 100 of val mirrors one of train."""
    root, generator = Path(f"photos{count}"), np.random.default_rng(count)
    for split in "train", "val":
        (root / split).mkdir(parents=True)
        boxes = {}
        for number in range(count):
            image, name = texture(generator), f"{split}{number}"
            corners = generator.integers(0, np.subtract(SIZE, SIDE), (len(COLOURS), 2)).tolist()
            boxes[name] = [(one, (x, y, x + SIDE, y + SIDE)) for one, (x, y) in zip(COLOURS, corners, strict=True)]
            for colour, box in boxes[name]:
                ImageDraw.Draw(image).rectangle(box, colour)
            if split == "val" and number % 100 == 99:
                image = ImageOps.mirror(Image.open(root / f"train/train{number}.jpg"))
            image.save(root / split / f"{name}.jpg")
        label_files.coco(root / split / "_annotations.coco.json", boxes, COLOURS)
    return root


def texture(generator):
    return Image.fromarray(generator.integers(0, 120, (8, 16, 3), np.uint8)).resize(SIZE)


@functools.cache
def results(count):
    """Labels of `count` images in 80 classes, with the results a.json and b.json of 100 detections an image."""
    root, generator, classes = Path(f"results{count}"), np.random.default_rng(count), [f"c{i}" for i in range(80)]
    (root / "set/val").mkdir(parents=True)
    truth = images(count, classes, generator, objects=7)
    boxes = {str(i): list(zip(r["truth"]["labels"], r["truth"]["boxes"], strict=True)) for i, r in enumerate(truth)}
    label_files.coco(root / "set/val/_annotations.coco.json", boxes, classes)
    label_files.write_image(root / "plain.jpg", (600, 600))
    for name in boxes:
        shutil.copy(root / "plain.jpg", root / f"set/val/{name}.jpg")
    for name, noise in ("a", 0.08), ("b", 0.07):
        entries = [
            {"image_id": i, "category_id": 3 * int(label[1:]), "bbox": [x, y, right - x, bottom - y], "score": score}
            for i, one in enumerate(detected(truth, classes, generator, noise, false=93))
            for (x, y, right, bottom), label, score in zip(one["boxes"], one["labels"], one["scores"], strict=True)
        ]
        (root / f"{name}.json").write_text(json.dumps(entries))
    return root


@functools.cache
def scenes(count):
    """KITTI's folders with `count` frames in val, and in `results` their cars, each found four times a little off."""
    root, lot = write_scenes(Path(f"scenes{count}"), 32, count), random.Random(count)
    for file in sorted((root / "training/label_2").iterdir()):
        rows = [line.split() for line in file.read_text().splitlines()] * 4
        moved = ([*row[:3], *(float(word) + lot.gauss(0, 0.1) for word in row[3:]), lot.random()] for row in rows)
        label_files.write(root / "results" / file.name, "".join(" ".join(map(str, row)) + "\n" for row in moved))
    return root


@functools.cache
def pairs(count):
    return write_pairs(Path(f"pairs{count}"), 32, count)


def walkers(frames, lanes, length):
    """For each frame its number, and the identity, left and top of a square in each lane. Each stays for `length`."""
    for frame in range(frames):
        steps = [divmod(frame + 7 * lane, length) for lane in range(lanes)]
        yield frame + 1, [(turn * lanes + lane + 1, 2 * x, 30 * lane + 4) for lane, (turn, x) in enumerate(steps)]


def write_rows(root, frames):
    """gt.txt, det.txt, and tracks.txt, in which each identity is split in two."""
    rows = [(frame, *one) for frame, some in frames for one in some]
    ids = {"gt": lambda i, x: i, "det": lambda i, x: -1, "tracks": lambda i, x: 2 * i + (x > 60)}
    for name, identity in ids.items():
        lines = (f"{frame},{identity(i, x)},{x},{y},{SIDE},{SIDE},1,-1,-1,-1\n" for frame, i, x, y in rows)
        label_files.write(root / f"{name}.txt", "".join(lines))
    return root


@functools.cache
def crowd(count):
    """The rows of `count` frames with 20 objects each, which come and go."""
    return write_rows(Path(f"crowd{count}"), walkers(count, 20, 50))


@functools.cache
def clip(count):
    """The rows of `count` frames with two red squares, and their clip.mp4."""
    root, generator = write_rows(Path(f"clip{count}"), walkers(count, 2, 50)), np.random.default_rng(0)
    with video.writing(root / "clip.mp4") as writer:
        for frame, squares in walkers(count, 2, 50):
            image = texture(generator)
            for _, x, y in squares:
                ImageDraw.Draw(image).rectangle((x, y, x + SIDE, y + SIDE), "red")
            writer.add(video.Frame(frame - 1, (frame - 1) / 30, Fraction(30), image), image)
    return root


@functools.cache
def trained(settings, command="train"):
    """The directory of a run. `settings` are the words after -m."""
    return json.loads(run(*RUNNER, *command.split(), "--json", "-m", *settings.split(), "tracking/mlflow=off"))["dir"]


def detector():
    return trained(f"{DETECTOR} data/root={photos(32)} train/steps=100")


def detector_of(count):
    """A run whose own data has `count` images in each split, so that what it scores is recorded."""
    return trained(f"data/root={photos(count)} train/steps=1 optim/lr=1e-5", f"finetune --from {detector()}")


def with_head(head, data, count):
    """The words that name a run with this `head`, twice, on `count` images of `data`."""
    found = trained(f"{DETECTOR} model/heads={head} data/root={data(32)} train/steps=100")
    return f"{found} {found} -m data/root={data(count)}"


@functools.cache
def folds(count):
    """A root with `count` runs: the records of a cross-validation in two folds, with other rates and scores."""
    root, lot = Path(f"folds{count}"), random.Random(count)
    real = [Path(trained(f"{DETECTOR} data/root={photos(32)} data/fold={i}/2 train/steps=1")) for i in (1, 2)]
    for number in range(count):
        record = json.loads((real[number % 2] / "run.json").read_text()) | {"id": f"{lot.getrandbits(48):012x}"}
        record["config"]["optim"]["lr"] = record["identity"]["optim"]["lr"] = 1 / (number // 2 + 1)
        record["best"]["value"] = record["best"]["scores"]["map"] = lot.random()
        label_files.write(root / record["id"] / "run.json", json.dumps(record))
    return root


@functools.cache
def page(count):
    run(*RUNNER, "review", results(count) / "a.json", "--truth", results(count) / "set", "-o", f"page{count}")
    return f"page{count}/index.html"


class Case(NamedTuple):
    """For a size, `command` gives the words after `runner`, or a list of words for another program. It may use out/."""

    unit: str
    usual: int
    command: Callable[[int], str | list[str]]
    empty: int = 32


CASES = {
    "init": Case("images", 500, lambda n: f"init --data {photos(n)} -o out/config.ini -m {TINY}"),
    "data": Case("images", 500, lambda n: f"data {photos(n)}"),
    "data-fold": Case("images", 500, lambda n: rf"data {photos(n)} -m data/fold=2/5 data/group=^\D+\d*(?=\d)"),
    "best-folds": Case("runs", 500, lambda n: f"best --across-folds --root {folds(n)}", empty=2),
    "predict-labels": Case("images", 500, lambda n: f"predict {detector()} {photos(n)}/val --format coco -o out/set"),
    "predict-video": Case("frames", 200, lambda n: f"predict {detector()} {clip(n)}/clip.mp4 -o out"),
    "eval-interval": Case("images", 200, lambda n: f"eval {detector_of(n)} --interval --predictions out/found.json"),
    "eval-runs": Case("runs", 3, lambda n: f"eval {f'{detector()} ' * n}", empty=1),
    "threshold": Case("images", 200, lambda n: f"threshold {detector_of(n)} --per-class"),
    "export": Case("images", 200, lambda n: f"export {detector_of(n)} -o out/model"),
    "score": Case("images", 500, lambda n: f"score --truth {results(n)}/set --results {results(n)}/a.json"),
    "score-kitti": Case("frames", 200, lambda n: f"score --truth {scenes(n)} --results {scenes(n)}/results"),
    "compare": Case(
        "images", 500, lambda n: f"compare {results(n)}/a.json {results(n)}/b.json --truth {results(n)}/set"
    ),
    "compare-kitti": Case("frames", 200, lambda n: f"compare {with_head('box3d', scenes, n)} --metric ap3d_loose"),
    "compare-interactions": Case("images", 200, lambda n: f"compare {with_head('interactions', pairs, n)}"),
    "review": Case("images", 500, lambda n: f"review {results(n)}/a.json --truth {results(n)}/set -o out/review"),
    "review-page": Case("images", 500, lambda n: [sys.executable, "-c", BROWSE, page(n)]),
    "track-file": Case("frames", 500, lambda n: f"track --detections {crowd(n)}/det.txt -o out/tracks.txt"),
    "track-video": Case(
        "frames", 200, lambda n: f"track {detector()} {clip(n)}/clip.mp4 -o out/tracks.txt --video out/tracks.mp4"
    ),
    "score-tracks": Case("frames", 1000, lambda n: f"score --truth {crowd(n)}/gt.txt --results {crowd(n)}/tracks.txt"),
    "adapt": Case(
        "frames",
        200,
        lambda n: (
            f"adapt --from {detector()} {clip(n)}/clip.mp4 --teacher {clip(n)}/det.txt --truth {clip(n)}/gt.txt "
            "--root out -m adapt/class_name=red tracking/mlflow=off"
        ),
    ),
    "check": Case("images", 200, lambda n: f"check --root out -m {DETECTOR} data/root={photos(n)} train/epochs=1"),
    "search": Case(
        "trials",
        2,
        lambda n: (
            f"sweep --search optim/lr=log:1e-4:1 --trials {n} --root out -m tracking/mlflow=off log/images=off "
            f"task/name={Path(__file__).with_name('mlp_task.py')}:Mlp task/val=64 train/steps=9 eval/metric=loss"
        ),
        empty=1,
    ),
}


def measure(case, size):
    """The processor seconds and the peak megabytes of `case` at this `size`, with nothing cached."""
    words = case.command(size)
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    time.sleep(MIN_AGE)  # newer files are treated as still changing
    command = [*RUNNER, *words.split()] if isinstance(words, str) else words
    environment = os.environ | {"RUNNER_CACHE": str(Path("out/cache").absolute())}
    return tuple(map(float, run(sys.executable, "-c", MEASURE, *command, env=environment).split()))


def growth(sizes, costs):
    """How many times the usual job's cost the large one has, without start-up. The usual counts as at least noise."""
    (empty, usual, large), (start, small, great) = sizes, costs
    each = max(small - start, NOISE * start) / (usual - empty)
    return max(great - start, 0) / (large - empty) / each * large / usual


def report(name):
    """Print the row of the case `name`, and return whether it passed."""
    case = CASES[name]
    sizes = case.empty, case.usual, 10 * case.usual
    seconds, megabytes = zip(*(measure(case, size) for size in sizes), strict=True)
    ratios = growth(sizes, seconds), growth(sizes, megabytes)
    cells = [
        name,
        f"{' / '.join(f'{size:,}' for size in sizes)} {case.unit}",
        " / ".join(f"{value:.1f}" for value in seconds),
        f"{ratios[0]:.1f}",
        " / ".join(f"{value:,.0f}" for value in megabytes),
        f"{ratios[1]:.1f}",
        "ok" if max(ratios) <= MOST_GROWTH else "FAIL",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return max(ratios) <= MOST_GROWTH


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    names = parser.parse_args().cases or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}")
    if "review-page" in names and not shutil.which("chromium"):
        parser.error("review-page needs Chromium; install it, or name the other cases")
    print(f"{machine()}\n\n| case | sizes | processor seconds | ratio | peak MB | ratio | |\n{'|---' * 7}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        # One thread, since waiting ones spin and would be counted.
        os.environ.update(OMP_NUM_THREADS="1", RUNNER_ROOT=f"{scratch}/runs", RUNNER_CACHE=f"{scratch}/cache")
        passed = [report(name) for name in names]
    sys.exit(0 if all(passed) else 1)
