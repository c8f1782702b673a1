"""The report of `runner data`: what a detection data set holds, and what is wrong with it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from runner import InputError
from runner.data import tables
from runner.data.cuboids import is_known
from runner.data.detection.anchors import fit_anchors, mean_iou
from runner.data.detection.source import FileSource, Source, open_source, why_nothing_to_find
from runner.data.formats.files import Folder
from runner.data.formats.kitti import BOX_3D
from runner.data.images import SUFFIXES
from runner.data.inspection.findings import ImageFindings
from runner.data.labels import Labels
from runner.data.section import SPLITS, DetectionData, require_classes
from runner.errors import abridge

USUAL_DETECTIONS = 100  # the default of model/max_detections


@dataclass(frozen=True)
class DatasetReport:
    """Every split of a detection data set, read in order to be counted and checked."""

    data: DetectionData
    source: Source
    classes: list[str]
    splits: Mapping[str, Labels]  # by split name; class ids are indices into `classes`

    @classmethod
    def of(cls, data: DetectionData) -> Self:
        """Read all splits of the data set that `data` names. Raises `InputError` if it has no objects."""
        source = open_source(data)
        splits = {split: labels for split in SPLITS if (labels := source.labels(split)) is not None}
        found = sorted({name for labels in splits.values() for name in labels.classes})
        if not found:
            problems = [problem for labels in splits.values() for problem in labels.problems]
            why = abridge(problems, 2) or "every label file is empty"
            raise InputError(f"{data.root} has no objects ({why}). Label its images, or give another data set.")
        require_classes(data.classes, found, f"which is not in {data.root}")
        classes = list(data.classes or found)
        return cls(data, source, classes, {split: labels.select_classes(classes) for split, labels in splits.items()})

    def as_json(self, anchor_count: int, decode: bool | None) -> dict[str, Any]:
        """The counts, problems and notes that `runner data --json` prints, with `anchor_count` fitted anchors.

        Unless `decode` is False, every image is decoded, to find damaged ones and near-duplicates.
        """
        images = self.images(decode is not False)
        problems = [problem for labels in self.splits.values() for problem in labels.problems]
        problems += self.whole_set_problems(images)
        return {
            "format": self.source.format,
            "classes": self.classes,
            "splits": {split: self._counts(split) for split in self.splits},
            "parts": list(self.source.layout.subsets) if isinstance(self.source, FileSource) else [],
            "problems": list(dict.fromkeys(problems)),
            "notes": [*self.source.notes, *self._notes(), *(images.notes() if images else ())],
            "duplicates": images.duplicates if images else [],
            "near_duplicates": [list(pair) for pair in images.near_duplicates] if images else [],
            "anchors": self._anchors(anchor_count),
        }

    def images(self, decode: bool = True) -> ImageFindings | None:
        """Look into the image files, or without `decode` only compare their bytes. Generated data has none."""
        if not isinstance(self.source, FileSource):
            return None
        names = {split: labels.names.tolist() for split, labels in self.splits.items()}
        return ImageFindings.of(self.source.layout.top, names, decode)

    def whole_set_problems(self, images: ImageFindings | None) -> list[str]:
        """The problems that no single label file shows: those of the classes, and those of the `images`."""
        return [*self._class_problems(), *self._unlisted(), *(images.problems() if images else ())]

    def _counts(self, split: str) -> dict[str, Any]:
        labels, subsets = self.splits[split], []
        if isinstance(self.source, FileSource):
            subsets = self.source.assignment.subsets.get(split) or self.source.assignment.subsets["train"]
        return {
            "images": len(labels),
            "boxes": len(labels.corners),
            "background": int((np.diff(labels.starts) == 0).sum()),
            "difficult": int(labels.difficult.sum()),
            "crowd": int(labels.crowd.sum()),
            "classes": self._per_class(labels),
            **_beyond_boxes(labels),
            "parts": subsets,
            "fingerprint": labels.digest(),
        }

    def _per_class(self, labels: Labels) -> dict[str, int]:
        return dict(zip(self.classes, np.bincount(labels.class_ids, minlength=len(self.classes)).tolist(), strict=True))

    def _class_problems(self) -> Iterator[str]:
        for split, labels in self.splits.items():
            usable = labels.class_ids[~labels.crowd if split == "train" else labels.required]
            found = {labels.classes[i] for i in np.unique(usable)}
            if why := why_nothing_to_find(labels, split):
                yield f"{split} {why}"
            elif split != "test" and (absent := [name for name in self.classes if name not in found]):
                marked = " that is not marked iscrowd or difficult" * (len(found) < len(np.unique(labels.class_ids)))
                consequence = "cannot be learnt" if split == "train" else "cannot be scored"
                yield f"{split} has no box of {abridge(absent)}{marked}, which therefore {consequence}"
        if "train" in self.splits:
            scored = {verb for split, labels in self.splits.items() if split != "test" for verb in labels.verbs()}
            if absent := sorted(scored - self.splits["train"].verbs().keys()):
                yield f"train has no interaction of the verb {abridge(absent)}, which therefore cannot be learnt"
        spellings = defaultdict(list)
        for name in self.classes:
            spellings["".join(name.casefold().replace("_", " ").split())].append(name)
        for names in spellings.values():
            if len(names) > 1:
                yield f"the classes {' and '.join(map(repr, names))} differ only in spelling, and are kept apart"

    def _unlisted(self) -> Iterator[str]:
        """Tools that write a row or a file for each box or image often write nothing for a background image."""
        if not isinstance(source := self.source, FileSource) or source.format not in ("csv", "labelme"):
            return
        if source.layout.subsets.keys() - {name for names in source.assignment.subsets.values() for name in names}:
            return
        used = {source.path(name) for labels in self.splits.values() for name in labels.names.tolist()}
        folders = [Folder(path) for path in sorted({path.parent for path in used})]
        if source.format == "labelme":  # its reader reports the images that lie beside label files
            folders = [folder for folder in folders if not folder.files_ending((".json",))]
        there = (folder.path / name for folder in folders for name in folder.files_ending(SUFFIXES))
        if unused := [path.name for path in there if path not in used]:
            entry = "a row with only its name" if source.format == "csv" else "a file with no shapes"
            yield f"no split has {abridge(unused)}; to train on a background image, give it {entry}"

    def _notes(self) -> Iterator[str]:
        if "train" not in self.splits:
            yield f"there is no train split. {self.source.missing_split_hint('train')}"
        elif "val" not in self.splits:
            yield f"there is no val split. {self.source.missing_split_hint('val')}"
        if isinstance(self.source, FileSource):
            yield from (f"{split} has no labels: {why}" for split, why in self.source.unlabelled.items())
        if head := next(filter(None, map(suitable_head, self.splits.values())), None):
            yield f"centernet learns more than the boxes with -m model/heads={head}"
        if fields := sorted({name for labels in self.splits.values() for name in _fields(labels)}):
            yield f"the objects have attributes, which a head of your own can learn: {abridge(fields, 10)}"
        if (most := max(labels.most_objects() for labels in self.splits.values())) > USUAL_DETECTIONS:
            yield f"an image has {most:,} objects, so raise model/max_detections above that; map then counts them all"

    def _anchors(self, count: int) -> dict[str, Any] | None:
        """Fit `count` anchors to the training boxes, scaled to the network's input size."""
        labels = self.splits["train"] if "train" in self.splits else next(iter(self.splits.values()))
        scales = np.array(self.data.size) / np.repeat(labels.sizes, np.diff(labels.starts), axis=0)
        if self.data.fit == "letterbox":
            scales = scales.min(axis=1, keepdims=True)
        sides = ((labels.corners[:, 2:] - labels.corners[:, :2]) * scales)[~labels.crowd]
        if not len(sides):
            return None
        anchors = fit_anchors(sides, count)
        return {"size": self.data.size, "sides": anchors.round(1).tolist(), "mean_iou": mean_iou(sides, anchors)}


def suitable_head(labels: Labels) -> str | None:
    """The built-in head that learns what `labels` have beyond boxes, if there is one."""
    return "box3d" if labels.has_3d_boxes else "interactions" if labels.verbs() else None


def _fields(labels: Labels) -> list[str]:
    return [name.removeprefix(tables.FIELD) for name in labels.tables if name.startswith(tables.FIELD)]


def _beyond_boxes(labels: Labels) -> dict[str, Any]:
    counts: dict[str, Any] = {"fields": _fields(labels)} if _fields(labels) else {}
    if tables.IGNORED in labels.tables:
        counts["ignored"] = len(labels.tables[tables.IGNORED].rows)
    if labels.has_3d_boxes:
        images = map(labels.annotations, range(len(labels)))
        boxes = (one.tables[tables.KITTI_ROWS][one.numbers, BOX_3D] for one in images)
        counts["boxes_3d"] = sum(int(is_known(own).sum()) for own in boxes)
    if verbs := labels.verbs():
        counts |= {"interactions": verbs.total(), "verbs": dict(sorted(verbs.items()))}
    return counts
