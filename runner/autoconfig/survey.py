"""Find out what kind of labels a data set has, and measure its images and objects. The test split is never read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from runner import Section
from runner.config.paths import expand, locate
from runner.config.settings import Settings
from runner.config.validation import effective, typed_section, written_text
from runner.data import pose_splits, poses
from runner.data.detection import source
from runner.data.detection.report import suitable_head
from runner.data.formats import class_folders
from runner.data.images import Sizes
from runner.data.inspection.kind import label_kind
from runner.data.section import DetectionData, FolderData
from runner.errors import InputError

AnySection = TypeVar("AnySection", bound=Section)

BOXES, CLASSES, KEYPOINTS = "centernet", "classify", "keypoints"
_TASKS = {"boxes": BOXES, "classes": CLASSES, "keypoints": KEYPOINTS}
SMALL_QUANTILE = 0.25  # the objects up to this quantile of size are the smaller ones
LEARNABLE_BOXES = 20


@dataclass(frozen=True, eq=False)
class Survey:
    """What the training and validation splits of a data set hold."""

    task: str
    """The built-in task that learns its labels."""
    summary: str
    """Those labels, in words."""
    train: Sizes
    """The width and height in pixels of each training sample: an image, or for keypoints an object's box."""
    val: Sizes
    small: float | None = None
    """For a detector, the side of its smaller objects as a fraction of their image's, both taken as squares."""
    most_objects: int = 1
    """The most objects in one training sample."""
    head: str | None = None
    """For a detector, the further head that learns what else the labels have."""

    @property
    def aspect(self) -> float:
        """The typical sample's width over its height. A mix of portraits and landscapes gives nearly 1."""
        return float(np.exp(np.log(self.train[:, 0] / self.train[:, 1]).mean()))

    @property
    def side(self) -> float:
        """The side in pixels of the square that has the median sample's area."""
        return float(np.median(np.sqrt(self.train.prod(1))))


def survey(settings: Settings) -> Survey:
    """Read the data set that the `data` keys of `settings` name, for the task that they name or that suits it."""
    readers = {BOXES: _boxes, CLASSES: _classes, KEYPOINTS: _keypoints}
    root = expand(written_text(settings, "data/root") or "", "--data", strict=False)
    if (task := written_text(settings, "task/name") or _TASKS[label_kind(root)]) not in readers:
        raise InputError(f"`runner init --data` chooses settings for {', '.join(readers)}, not for {task}.")
    return readers[task](settings)


def _section(kind: type[AnySection], settings: Settings) -> AnySection:
    section: Any = typed_section("data", kind, effective(settings))
    if isinstance(section.root, Path):  # spelt as a task gets it, so that each of its warnings is given once
        section = section.model_copy(update={"root": locate(section.root, Path.cwd(), "--data")})
    return cast(AnySection, section)


def _boxes(settings: Settings) -> Survey:
    data = _section(DetectionData, settings)
    classes = source.find_classes(data)
    splits = source.Splits(data, classes)
    train, val = splits.labels("train"), splits.labels("val")
    assert train is not None
    assert val is not None
    if train.crowd.all():
        raise InputError(f"The train split of {data.root} has no objects to learn from. Check data/classes.")
    areas = (train.corners[:, 2:] - train.corners[:, :2]).prod(1)
    sides = np.sqrt(areas / np.repeat(train.sizes.prod(1), np.diff(train.starts)))[~train.crowd]
    # mAP weighs all classes alike, so a rare class of small objects counts. One of a few boxes cannot be learnt anyway.
    class_ids = train.class_ids[~train.crowd]
    weights = 1 / np.bincount(class_ids).clip(min=LEARNABLE_BOXES)[class_ids]
    order = np.argsort(sides)
    small = float(sides[order][np.searchsorted(weights[order].cumsum(), SMALL_QUANTILE * weights.sum())])
    summary = (
        f"{len(sides):,} boxes of {_counted(classes, 'class', 'classes')} in {len(train):,} training images, "
        f"and {len(val):,} images for validation"
    )
    most = int(np.diff(train.starts).max())
    head = None if "model/heads" in settings else suitable_head(train)
    return Survey(BOXES, summary, train.sizes, val.sizes, max(small, 1e-4), most, head)


def _classes(settings: Settings) -> Survey:
    data = _section(FolderData, settings)
    classes = class_folders.find_classes(data)
    folders = class_folders.ClassFolders(data, classes)
    train, val = folders.photos("train"), folders.photos("val")
    assert train is not None
    if val is None:
        raise InputError(f"{data.root} has too few images to hold some out for validation. Add more.")
    summary = f"{len(classes)} class folders, with {len(train):,} images for training and {len(val):,} for validation"
    return Survey(CLASSES, summary, train.sizes, val.sizes)


def _keypoints(settings: Settings) -> Survey:
    data = _section(poses.PoseData, settings)
    info, files = pose_splits.describe(data), pose_splits.PoseFiles(data)
    train, val = (files.packed(split, info["classes"], info["keypoints"]) for split in ("train", "val"))
    assert train is not None
    if val is None:
        raise InputError(f"{data.root} has too few images to hold some out for validation. Add more.")
    sizes = [
        (data.padding * (found.boxes[:, 2:] - found.boxes[:, :2])).clip(min=1).astype(np.int64)
        for found in (train, val)
    ]
    summary = (
        f"{_counted(info['keypoints'], 'keypoint', 'keypoints')} on {len(sizes[0]):,} objects for training, "
        f"and {len(sizes[1]):,} objects for validation"
    )
    return Survey(KEYPOINTS, summary, sizes[0], sizes[1])


def _counted(items: list[str], one: str, several: str) -> str:
    return f"{len(items)} {one if len(items) == 1 else several}"
