"""How many samples a second a detector's training set makes from large JPEGs: whole, reduced, and from the cache.

    python benchmarks/images.py

One process on one thread, as in a loader worker, at 512 px with the default augmentation. The cache is timed once it
is full, which is every epoch but the first.
"""

import dataclasses
import functools
import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timing import interleaved, machine, report

from runner.data.augment import Augment
from runner.data.decoding import Decoder
from runner.data.section import DetectionData
from runner.tasks.centernet.task import CenterNet, CenterNetModel

# A phone's photo, and one whose sides do not divide by the reduction, which costs it one more resampling.
SIZES = (4032, 3024), (3001, 2999)
IMAGES, ROUNDS = 6, 5


def generate(root, size):
    """Write a COCO set of JPEGs of `size` to `root`. Grain makes each file about as large as a photo's."""
    rng = np.random.default_rng(0)
    grain = rng.integers(0, 24, (size[1], size[0], 1), np.uint8)
    for number in range(IMAGES):
        smooth = Image.fromarray(rng.integers(0, 230, (48, 64, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
        Image.fromarray(np.asarray(smooth) + grain).save(root / f"{number}.jpg", quality=85)
    boxes = rng.integers(100, 700, (8 * IMAGES, 4)).tolist()
    content = {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(IMAGES)],
        "annotations": [{"id": i, "image_id": i % IMAGES, "category_id": 1, "bbox": b} for i, b in enumerate(boxes)],
        "categories": [{"id": 1, "name": "thing"}],
    }
    for split in ("train", "val"):
        (root / f"{split}.json").write_text(json.dumps(content))


def training_set(root, cache_bytes):
    """Return CenterNet's training set at `root`, with an image cache of `cache_bytes`."""
    task = CenterNet(DetectionData(root=root), CenterNetModel(), Augment(), {"classes": ["thing"]})
    task.cache_bytes = cache_bytes
    return task.dataset("train")


def samples_a_second(dataset):
    """Time one pass over `dataset`."""
    random.seed(0)
    began = time.perf_counter()
    for index in range(len(dataset)):
        dataset[index]
    return len(dataset) / (time.perf_counter() - began)


def compare(root, size):
    """Generate images of `size` in `root`, and print the speed of each way to decode them."""
    generate(root, size)
    reduced, cached = training_set(root, 0), training_set(root, 2**30)
    samples_a_second(cached)
    datasets = {
        "full decoding": dataclasses.replace(reduced, decoder=Decoder()),
        f"reduced decoding (1/{reduced.decoder.reductions[0]})": reduced,
        "reduced, from the cache": cached,
    }
    contenders = {name: functools.partial(samples_a_second, dataset) for name, dataset in datasets.items()}
    title = f"Training samples from JPEGs of {size[0]}x{size[1]} ({reduced.labels.file_bytes.mean() / 1e6:.1f} MB)"
    report(title, interleaved(contenders, ROUNDS), "samples/s")


def main():
    """Compare the ways to decode at each image size, on one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder), size)
    torch.set_num_threads(threads)


if __name__ == "__main__":
    print(machine())
    main()
