"""Every built-in task, narrow, over one small set of JPEGs that each of them can read."""

import itertools
import json

import numpy as np
import torch
from PIL import ExifTags, Image

from runner.data.augment import Augment
from runner.data.pairs import PairData
from runner.data.poses import PoseData
from runner.data.section import DetectionData, FolderData
from runner.data.views import ViewAugment
from runner.tasks.centernet.task import CenterNet, CenterNetModel
from runner.tasks.classify import Classify, ClassifyModel
from runner.tasks.keypoints import Keypoints, KeypointsModel
from runner.tasks.siamese import Siamese, SiameseModel
from runner.tasks.torchvision_detector.task import TorchvisionDetector, TorchvisionModel
from runner.tasks.yolo2.task import Multiscale, Yolo2, Yolo2Model

SIZE = 601, 523  # upright; neither side divides by 2
BOX = 80, 60, 560, 480  # white on black
IMAGES = 8  # in each split: one for each EXIF orientation
TURNS = Image.Transpose
STORED = {2: TURNS.FLIP_LEFT_RIGHT, 3: TURNS.ROTATE_180, 4: TURNS.FLIP_TOP_BOTTOM, 5: TURNS.TRANSPOSE}
STORED |= {6: TURNS.ROTATE_90, 7: TURNS.TRANSVERSE, 8: TURNS.ROTATE_270}


def white_box(path, orientation=1, red=0, kind="JPEG"):
    """Write a white `BOX` on a background of `red` to `path`, in the format `kind`, stored in an EXIF `orientation`."""
    pixels = np.zeros((SIZE[1], SIZE[0], 3), np.uint8)
    pixels[..., 0] = red
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255
    image, tags = Image.fromarray(pixels), Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    (image.transpose(STORED[orientation]) if orientation > 1 else image).save(path, kind, exif=tags, quality=95)
    return path


def write_set(root):
    """Write class folders under `root/photos`, a pairs file, and COCO files in which each image has two objects."""
    (root / "annotations").mkdir()
    left, top, right, bottom = BOX
    shapes = [  # equal ones would count as one
        {"bbox": [left, top, right - left + more, bottom - top], "keypoints": [left, top, 2, right, bottom, 2]}
        for more in (0, 0.001)
    ]
    lines = []
    for split in ("train", "val"):
        names = [f"photos/{split}/{'ab'[i % 2]}/{split}{i}.jpg" for i in range(IMAGES)]
        for i, name in enumerate(names):
            white_box(root / name, i + 1, 20 * i + 10 * (split == "val"))
        content = {
            "images": [{"id": i, "file_name": name} for i, name in enumerate(names)],
            "annotations": [{"id": i, "image_id": i // 2, "category_id": 1} | shapes[i % 2] for i in range(2 * IMAGES)],
            "categories": [{"id": 1, "name": "box", "keypoints": ["start", "end"]}],
        }
        (root / "annotations" / f"{split}.json").write_text(json.dumps(content))
        lines += [
            f"{names[i]},{names[j]},{i % 2 == j % 2},{split}" for i, j in itertools.combinations(range(IMAGES), 2)
        ]
    (root / "pairs.csv").write_text("\n".join(lines))
    return root


def build(name, root, size=64, fit="letterbox", scale=(0.8, 1.25), multiscale=(1, 1), **model):
    """Build a narrow built-in task by hand. Further keywords are keys of its `model` section.

    Args:
        name: A task or a torchvision family; `pairs` is `siamese` on the pairs file.
        root: A folder that `write_set` filled.
        size: `data/size`.
        fit: `data/fit`.
        scale: `augment/scale`.
        multiscale: `multiscale/scale`, for `yolo2`.
    """
    views = ViewAugment(scale=scale, rotation=20)
    if name == "classify":
        data = FolderData(root=root / "photos", size=size, fit=fit)
        return Classify(data, ClassifyModel(width=4, label_smoothing=0.1, **model), views, Classify.describe(data))
    if name in ("siamese", "pairs"):
        data = PairData(root=root / ("photos" if name == "siamese" else "pairs.csv"), size=size, fit=fit, partners=1)
        return Siamese(data, SiameseModel(width=4, dimensions=4, **model), views)
    if name == "keypoints":
        data = PoseData(root=root, size=size)
        return Keypoints(data, KeypointsModel(width=4, neck_width=8, **model), views, Keypoints.describe(data))
    data, info = DetectionData(root=root, size=size, fit=fit), {"classes": ["box", "other"]}
    augment = Augment(scale=scale, mosaic=0.3)
    if name == "centernet":
        return CenterNet(data, CenterNetModel(width=4, depth=1, neck_width=8, **model), augment, info)
    if name == "yolo2":
        settings = Yolo2Model(**{"backbone": "tiny", "width": 0.03, "anchors": "20x20 50x40"} | model)
        return Yolo2(data, settings, augment, Multiscale(scale=multiscale), info)
    return TorchvisionDetector(data, TorchvisionModel(name=name, **model), augment, info)


def batch_of(task, split, indices, step=None):
    """Collate some samples as a loader would.

    Args:
        task: The task that makes and collates them.
        split: Their split.
        indices: Their indices in it.
        step: The optimizer step, or None outside training.
    """
    dataset = task.dataset(split)
    return task.collate([dataset[i] for i in indices], step)


def overfit(task, images, lr, steps):
    """Train `task` on its first `images` of val, with AdamW at `lr` for `steps` steps, and return its scores there."""
    batch, optimizer = batch_of(task, "val", range(images)), torch.optim.AdamW(task.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        sum(task.loss_weights.get(name, 1) * term for name, term in task(batch).items()).backward()
        optimizer.step()
    return task.score(task.eval().predict(batch))


def images_of(batch):
    """Return the images of any built-in task's `batch`."""
    return batch["image"] if "image" in batch else batch["images"]
