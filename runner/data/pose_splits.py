"""Read the splits of a keypoints data set, and find its classes and keypoints."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner import InputError
from runner.data.formats.coco import CocoSubset
from runner.data.formats.coco_keypoints import (
    KeypointObject,
    KeypointSchema,
    find_keypoint_layout,
    flip_order,
    read_poses,
)
from runner.data.formats.holding_out import HoldOut
from runner.data.formats.splits import assign_splits, split_by_name
from runner.data.formats.validate import report
from runner.data.poses import Objects, PoseData
from runner.data.section import (
    require_classes,
    subsets_by_split,
)
from runner.errors import abridge, suggest

VAL_SHARE = 0.2  # of the training images, held out where the set has no `val`


class PoseFiles:
    """Reads the splits of the COCO keypoints files that the section `data` names, each when it is first asked for."""

    def __init__(self, data: PoseData) -> None:
        self.data, self.kinds = data, dict[str, KeypointSchema]()
        self._read: dict[str, list[KeypointObject]] = {}
        self._hold_out = HoldOut.of(data)

    @functools.cached_property
    def _parts(self) -> tuple[Path, dict[str, list[CocoSubset]]]:
        layout = find_keypoint_layout(self.data.root)
        choice = assign_splits(layout, subsets_by_split(self.data.splits), is_folded=bool(self._hold_out.fold))
        report(self.data.root, (*choice.notes, *([] if choice.holds_out else self._hold_out.without_effect())))
        parts = {name: part for name, part in layout.subsets.items() if isinstance(part, CocoSubset)}
        return layout.top, {split: [parts[name] for name in names] for split, names in choice.subsets.items()}

    @property
    def top(self) -> Path:
        """The folder from which the images' paths start."""
        return self._parts[0]

    def objects(self, split: str) -> list[KeypointObject]:
        """List the objects of `split` as the files give them. A missing `val` is held out of `train`, by image."""
        parts = self._parts[1]
        if split == "test" or "val" in parts or "train" not in parts:
            return self._listed(split) if split in parts else []
        objects = self._listed("train")
        names, hold_out = [found.image for found in objects], self._hold_out
        report(self.data.root, tuple(hold_out.notes(sorted(set(names)))))
        if hold_out.fold:
            assigned_splits = ["val" if held else "train" for held in hold_out.in_fold(names, [0] * len(names))]
        else:
            assigned_splits = (hold_out.split if hold_out.group else split_by_name)(names, 0, VAL_SHARE)
        assigned_splits = hold_out.with_copies_together(self.top, names, assigned_splits)
        return [found for found, assigned in zip(objects, assigned_splits, strict=True) if assigned == split]

    def _listed(self, split: str) -> list[KeypointObject]:
        if split not in self._read:
            objects: list[KeypointObject] = []
            for part in self._parts[1][split]:
                poses = read_poses(part)
                report(self.data.root, tuple(poses.problems))
                for name, kind in poses.kinds.items():
                    if self.kinds.setdefault(name, kind).points != kind.points:
                        raise InputError(
                            f"{part.file} gives {name} the keypoints {abridge(kind.points)}, and another file gives it "
                            f"{abridge(self.kinds[name].points)}. List the same ones in both, in the same order."
                        )
                objects += poses.objects
            self._read[split] = objects
        return self._read[split]

    def packed(self, split: str, classes: Sequence[str], names: Sequence[str]) -> Objects | None:
        """Return the objects of `split` that are of `classes` as arrays, or None if there is no such split.

        Their points are put in the order of `names`. An object with none of those labelled is left out.
        """
        if not (every := self.objects(split)):
            return None
        objects = [found for found in every if found.category in classes]
        points, ids = np.zeros((len(objects), len(names), 3)), {name: i for i, name in enumerate(names)}
        for row, found in zip(points, objects, strict=True):
            for name, point in zip(self.kinds[found.category].points, found.points, strict=True):
                if name in ids:
                    row[ids[name]] = point
        if not (kept := points[:, :, 2].any(1)).any():
            raise InputError(
                f"The {split} split of {self.data.root} has no {abridge(classes)} with the model's keypoints "
                f"({abridge(names)}). Use data that has, or finetune with --ignore 'head.*'."
            )
        if not self.data.classes and (lost := len(every) - kept.sum()):
            report(self.data.root, (f"left {lost} object(s) out of {split}, of other classes or keypoints",))
        images = np.array([found.image for found in objects], np.str_)[kept]
        return Objects(
            self.top,
            images,
            np.array([found.file_bytes for found in objects], np.int64)[kept],
            np.unique(images, return_inverse=True)[1],
            np.array([found.image_size for found in objects], np.int64)[kept],
            np.array([found.box for found in objects], np.float64)[kept],
            points[kept],
        )


def describe(data: PoseData) -> dict[str, Any]:
    """Find the classes, keypoint names, flip order and skeleton in the training split of `data`.

    Categories share the keypoints that they name alike.
    """
    files = PoseFiles(data)
    if not (found := {posed.category for posed in files.objects("train")}):
        raise InputError(f"data/root {data.root} has no train split. Name one with -m data/splits=train=PART.")
    require_classes(data.classes, found, f"which has no keypoints in {data.root}")
    classes = list(data.classes or sorted(found))
    names = list(dict.fromkeys(point for name in classes for point in files.kinds[name].points))
    for name in (name for pair in data.flip_pairs for name in pair.split("=")):
        if name not in names:
            raise InputError(f"data/flip_pairs names {name}, which is no keypoint. {suggest(name, names)}")
    lines = {(names.index(a), names.index(b)) for name in classes for a, b in files.kinds[name].skeleton}
    return {
        "classes": classes,
        "keypoints": names,
        "mirrored": flip_order(names, data.flip_pairs),
        "skeleton": [list(line) for line in sorted(lines)],
    }
