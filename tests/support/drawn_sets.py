"""Small generated sets in the layouts that `classify`, `siamese` and `keypoints` read."""

import json
import random
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

SHARED = Path(__file__).parents[3] / "shared" / "data"
COLOURS = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (50, 60, 230)}
QUICK = ["model/width=8", "data/size=32", "optim/lr=0.01", "train/batch_size=16", "eval/every=off"]


def shared(name):
    """Return the folder of the real data set `name`, or skip the test if it is missing."""
    if not (SHARED / name).is_dir():
        pytest.skip(f"the real data set {name} is not in ../shared/data")
    return SHARED / name


def disc(path, colour="red"):
    """Write an image of a disc of `colour` on grey to `path`. The file's name decides its size and position."""
    rng = random.Random(path.name)
    image = Image.new("RGB", (rng.randint(40, 56), rng.randint(40, 56)), (rng.randint(90, 160),) * 3)
    x, y = rng.randint(4, 14), rng.randint(4, 14)
    ImageDraw.Draw(image).ellipse((x, y, x + 26, y + 26), COLOURS[colour])
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def discs(root, counts=(20, 15, 15)):
    """Write class folders of red, green and blue discs under `root`, with `counts` images in each."""
    for colour, count in zip(COLOURS, counts, strict=False):
        for number in range(count):
            disc(root / colour / f"{colour}{number}.png", colour)
    return root


def faces(root, split="train", count=24):
    """Write `count` faces, two white eyes above a red nose, as `split` under `root`. Return the COCO content."""
    rng, images, annotations = random.Random(split), [], []
    (root / split).mkdir(parents=True)
    for number in range(count):
        image, left, top = Image.new("RGB", (100, 80)), rng.randint(5, 50), rng.randint(5, 30)
        points = [
            (left + x + rng.randint(-4, 4), top + y + rng.randint(-4, 4)) for x, y in ((30, 10), (10, 10), (20, 30))
        ]
        for (x, y), colour in zip(points, ("white", "white", "red"), strict=True):
            ImageDraw.Draw(image).rectangle((x - 3, y - 3, x + 2, y + 2), colour)
        image.save(root / split / f"{split}{number}.png")
        images.append({"id": number, "file_name": f"{split}{number}.png", "width": 100, "height": 80})
        flat = [value for point in points for value in (*point, 2)]
        annotations.append({"image_id": number, "category_id": 1, "bbox": [left, top, 40, 40], "keypoints": flat})
    category = {"id": 1, "name": "face", "keypoints": ["left_eye", "right_eye", "nose"], "skeleton": [[1, 3], [2, 3]]}
    content = {"images": images, "annotations": annotations, "categories": [category]}
    write_coco(root, content, split)
    return content


def write_coco(root, content, split="train"):
    """Write `content` as the COCO keypoints file of `split` under `root`."""
    (root / "annotations").mkdir(exist_ok=True)
    (root / "annotations" / f"keypoints_{split}.json").write_text(json.dumps(content))


def logged_images(run):
    """Return the names of the images that `run` logged."""
    return {path.name for path in Path(run["dir"], "artifacts/images").iterdir()}
