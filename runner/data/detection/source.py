"""Open the data set of a `data` section, wherever it lies and whatever its format."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from runner import InputError
from runner.data import archives
from runner.data.detection.shapes import Shapes
from runner.data.formats import cache
from runner.data.formats.registry import recognise
from runner.data.formats.splits import Layout, choose, validation_mask
from runner.data.formats.validate import UnlabelledError, report
from runner.data.images import Pixels, read_image
from runner.data.labels import Labels
from runner.data.section import DetectionData
from runner.errors import abridge, suggest

log = logging.getLogger(__name__)


class Source(Protocol):
    """A detection data set in some format."""

    format: str
    notes: tuple[str, ...]
    """What was decided for the user."""

    def labels(self, split: str) -> Labels | None:
        """Read `train`, `val` or `test`; None where there is no such split."""

    def missing_split_hint(self, split: str) -> str:
        """A sentence on how to supply a missing split."""

    def pixels(self, name: str, reduction: int = 1) -> Pixels:
        """The image that the labels call `name`. Only one with a JPEG's name is asked for with a `reduction`."""


def open_source(data: DetectionData) -> Source:
    root = data.root
    if isinstance(root, Path) and not root.exists():
        raise InputError(
            f"data/root {root} does not exist. Give -m data/root=PATH with a Pascal VOC, COCO or YOLO folder, "
            "the URL of an archive, or generated:shapes."
        )
    if root == "generated:shapes":
        if data.splits or data.sha256 or data.format != "auto":
            raise InputError("generated:shapes takes no data/splits, data/format or data/sha256. Remove that setting.")
        return Shapes()
    if isinstance(root, str) or (root.is_file() and root.name.lower().endswith(archives.SUFFIXES)):
        from runner.data.download import unpack_to_cache  # its imports are slow

        root = unpack_to_cache(root, data.sha256)
    elif data.sha256:
        log.info("data/sha256 is not checked, as %s is no archive", root)
    root = root.resolve() if ".." in root.parts else root.absolute()
    return FileSource(recognise(root, data.format), data.parts)


class FileSource:
    """Reads a part when a split first needs it, and keeps nothing but arrays."""

    def __init__(self, layout: Layout, requested: Mapping[str, Sequence[str]]) -> None:
        self.layout, self.format = layout, layout.format
        self.assignment = choose(layout, requested)
        self.notes = (*layout.notes, *self.assignment.notes)
        self.unlabelled: dict[str, str] = {}
        """Why a split that was found by its name is not used."""
        self._requested = requested
        self._joined: dict[str, Labels | None] = {}

    def labels(self, split: str) -> Labels | None:
        is_divided = self.assignment.holds_out and split in ("train", "val")
        labels = self._read("train" if is_divided else split)
        if labels is None:
            return None
        if is_divided:
            is_val = validation_mask(labels)
            labels = (
                labels.filter_images(~is_val)
                if split == "train"
                else replace(labels.filter_images(is_val), problems=())
            )
        if self.format != "coco":
            labels = replace(labels, image_ids=np.arange(1, len(labels) + 1), category_ids=self._category_ids())
        return labels if len(labels) else None

    def missing_split_hint(self, split: str) -> str:
        if split in self.unlabelled:
            return self.unlabelled[split]
        if split == "val" and self.assignment.holds_out:
            return "It has too few labelled images to hold some out. Add more."
        subsets = list(self.layout.parts)
        return f"Its parts are {abridge(subsets, 10)}; name one, as in -m data/splits={split}={subsets[0]}."

    def pixels(self, name: str, reduction: int = 1) -> Pixels:
        return read_image(self.path(name), reduction)

    def path(self, name: str) -> Path:
        return self.layout.top / name

    def _read(self, split: str) -> Labels | None:
        if split not in self._joined:
            subsets = []
            for name in self.assignment.parts.get(split, ()):
                try:
                    subsets.append(cache.read_subset(self.layout.parts[name]))
                except UnlabelledError as error:
                    # Public sets withhold the labels of their test images.
                    if split != "test" or split in self._requested or len(self.assignment.parts) == 1:
                        raise
                    self.unlabelled[split] = str(error)
            self._joined[split] = self._join(subsets) if subsets else None
        return self._joined[split]

    def _join(self, subsets: list[Labels]) -> Labels:
        if len(subsets) == 1:
            return subsets[0]
        labels = Labels.join(subsets)
        first = np.zeros(len(labels), np.bool_)
        first[np.unique(labels.names, return_index=True)[1]] = True
        problems = [f"{name}: left out a repeat from another part" for name in labels.names[~first]]
        labels, ids = labels.filter_images(first), labels.category_ids
        if self.format == "coco" and len(np.unique(labels.image_ids)) < len(labels):
            problems.append("the joined files share image ids, so the images are numbered afresh")
            labels = replace(labels, image_ids=np.arange(1, len(labels) + 1))
        if self.format == "coco" and len(set(ids.values())) < len(ids):
            problems.append("the joined files give one id to different categories, so these are numbered afresh")
            labels = replace(labels, category_ids={name: i for i, name in enumerate(sorted(ids), 1)})
        return replace(labels, problems=(*labels.problems, *problems))

    def _category_ids(self) -> dict[str, int]:
        """From 1, over the classes that the set declares, or else over those of all its splits."""
        names = [name for name in dict.fromkeys(self.layout.classes) if name]
        if not names:
            splits = (self._read(split) for split in self.assignment.parts)
            names = sorted({name for labels in splits if labels is not None for name in labels.classes})
        return {name: number for number, name in enumerate(names, 1)}


def find_classes(data: DetectionData) -> list[str]:
    source, names = _open_and_warn(data), []
    found: set[str] = set()
    for split in ("train", "val"):
        labels = source.labels(split)
        if labels is None:
            raise InputError(f"data/root {data.root} has no {split} split. {source.missing_split_hint(split)}")
        if not labels.classes:
            why = f" ({abridge(labels.problems, 2)})" if labels.problems else ""
            raise InputError(f"The {split} split of {data.root} has no objects{why}. Add labelled images to it.")
        found.update(labels.classes)
        names.append(labels.names)
    if len(shared := np.intersect1d(names[0], names[1])):
        _warn_once(f"{len(shared)} images of {data.root} are in both train and val, which makes scores too high")
    for name in data.classes:
        if name not in found:
            raise InputError(f"data/classes names {name}, which is not in {data.root}. {suggest(name, found)}")
    return list(data.classes or sorted(found))


class Splits:
    """Touches the data only when a split is asked for."""

    def __init__(self, data: DetectionData, classes: list[str]) -> None:
        self.data, self.classes = data, classes
        self._splits: dict[str, Labels | None] = {}

    @functools.cached_property
    def source(self) -> Source:
        return _open_and_warn(self.data)

    def labels(self, split: str) -> Labels | None:
        if split not in self._splits:
            labels = self.source.labels(split)
            self._splits[split] = None if labels is None else self._in_model_classes(labels, split)
        return self._splits[split]

    def _in_model_classes(self, labels: Labels, split: str) -> Labels:
        where, problems = f"The {split} split of {self.data.root}", labels.problems
        unknown = [name for name in labels.classes if name not in self.classes]
        if unknown and len(unknown) == len(labels.classes):
            raise InputError(
                f"{where} has only {abridge(unknown)}, and the model detects {abridge(self.classes)}. "
                "Use data of those classes, or finetune with --ignore 'head.*'."
            )
        if unknown and not self.data.classes:
            problems = (f"left out the boxes of {abridge(unknown)}, which the model does not detect", *problems)
        if problems:
            report(where, problems, "`runner data` lists")
        return labels.select_classes(self.data.classes or self.classes).select_classes(self.classes)


def _open_and_warn(data: DetectionData) -> Source:
    source = open_source(data)
    for note in source.notes:
        _warn_once(f"{data.root}: {note}")
    return source


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)
