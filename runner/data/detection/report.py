"""The report of `runner data`: what a detection data set holds, and what is wrong with it."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from runner import InputError
from runner.data.detection.anchors import fit_anchors, mean_iou
from runner.data.detection.source import FileSource, Source, open_source
from runner.data.formats.splits import original_name
from runner.data.labels import Labels
from runner.data.section import SPLITS, DetectionData
from runner.errors import abridge, suggest

MAX_DECODED_BY_DEFAULT = 2000  # images; a larger data set is decoded only with --decode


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
        for name in data.classes:
            if name not in found:
                raise InputError(f"data/classes names {name}, which is not in {data.root}. {suggest(name, found)}")
        classes = list(data.classes or found)
        return cls(data, source, classes, {split: labels.select_classes(classes) for split, labels in splits.items()})

    def as_json(self, anchor_count: int, decode: bool | None) -> dict[str, Any]:
        """The counts, problems and notes that `runner data --json` prints, with `anchor_count` fitted anchors.

        `decode` says whether to decode every image to find damaged ones. With None, that is done for small data sets.
        """
        if decode is None:
            decode = sum(map(len, self.splits.values())) <= MAX_DECODED_BY_DEFAULT
        duplicates = list(self._duplicates())
        problems = [problem for labels in self.splits.values() for problem in labels.problems]
        problems += self._undecodable() if decode else []
        problems += self._class_problems()
        for group in duplicates:
            problems.append("the same image stands in " + " and ".join(f"{c['split']} ({c['image']})" for c in group))
        return {
            "format": self.source.format,
            "classes": self.classes,
            "splits": {split: self._counts(split) for split in self.splits},
            "parts": list(self.source.layout.subsets) if isinstance(self.source, FileSource) else [],
            "problems": list(dict.fromkeys(problems)),
            "notes": [*self.source.notes, *self._notes(decode)],
            "duplicates": duplicates,
            "anchors": self._anchors(anchor_count),
        }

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
            "parts": subsets,
            "fingerprint": labels.digest(),
        }

    def _per_class(self, labels: Labels) -> dict[str, int]:
        return dict(zip(self.classes, np.bincount(labels.class_ids, minlength=len(self.classes)).tolist(), strict=True))

    def _class_problems(self) -> Iterator[str]:
        for split, consequence in (("train", "cannot be learnt"), ("val", "cannot be scored")):
            counts = self._per_class(self.splits[split]) if split in self.splits else {}
            if absent := [name for name, count in counts.items() if not count]:
                yield f"{split} has no box of {abridge(absent)}, which therefore {consequence}"
        spellings = defaultdict(list)
        for name in self.classes:
            spellings["".join(name.casefold().replace("_", " ").split())].append(name)
        for names in spellings.values():
            if len(names) > 1:
                yield f"the classes {' and '.join(map(repr, names))} differ only in spelling, and are kept apart"

    def _notes(self, decoded: bool) -> Iterator[str]:
        if "train" not in self.splits:
            yield f"there is no train split. {self.source.missing_split_hint('train')}"
        elif "val" not in self.splits:
            yield f"there is no val split. {self.source.missing_split_hint('val')}"
        if isinstance(self.source, FileSource):
            yield from (f"{split} has no labels: {why}" for split, why in self.source.unlabelled.items())
        originals = {
            split: {original_name(n) for n in labels.names if ".rf." in n} for split, labels in self.splits.items()
        }
        for one, other in itertools.combinations(originals, 2):
            if shared := sorted(originals[one] & originals[other]):
                yield f"by their Roboflow names, {one} and {other} have versions of the same {abridge(shared, 3)}"
        if not decoded:
            yield "only the images' headers were read; --decode also finds files that are cut short"

    def _undecodable(self) -> list[str]:
        def problem_of(name: str) -> str | None:
            try:
                self.source.pixels(name)
            except InputError as error:
                return f"{name}: cannot be decoded ({error.__cause__}), which would stop a run"
            return None

        names = dict.fromkeys(name for labels in self.splits.values() for name in labels.names.tolist())
        with ThreadPoolExecutor(4) as pool:
            return [found for found in pool.map(problem_of, names) if found]

    def _duplicates(self) -> Iterator[list[dict[str, str]]]:
        """Groups of identical image files that occur in several splits. Only files of equal size are read."""
        if not isinstance(self.source, FileSource):
            return
        by_size, by_content = defaultdict(list), defaultdict(list)
        for split, labels in self.splits.items():
            for name, size in zip(labels.names.tolist(), labels.file_bytes.tolist(), strict=True):
                by_size[size].append({"split": split, "image": name})
        for group in filter(_spans_splits, by_size.values()):
            for copy in group:
                with self.source.path(copy["image"]).open("rb") as file:
                    by_content[hashlib.file_digest(file, "sha256").digest()].append(copy)
        yield from filter(_spans_splits, by_content.values())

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


def _spans_splits(group: list[dict[str, str]]) -> bool:
    return len({copy["split"] for copy in group}) > 1
