"""Open the detection data set that a `data` section names, and serve its labels split by split."""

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
from runner.data.formats.splits import Layout, assign_splits, validation_mask
from runner.data.formats.validate import UnlabelledError, report
from runner.data.images import Pixels, read_image
from runner.data.labels import Labels
from runner.data.section import DetectionData
from runner.errors import abridge, suggest

log = logging.getLogger(__name__)


class Source(Protocol):
    """A detection data set, whether it is read from files (`FileSource`) or generated (`Shapes`)."""

    format: str
    notes: tuple[str, ...]
    """Messages on what was decided for the user, such as holding out a validation split."""

    def labels(self, split: str) -> Labels | None:
        """The labels of `split` (`train`, `val` or `test`), or None if the data set has no such split."""

    def missing_split_hint(self, split: str) -> str:
        """A sentence that tells the user how to supply `split`, for which `labels` returned None."""

    def pixels(self, name: str, reduction: int = 1) -> Pixels:
        """Decode the image that the labels call `name`, with its sides divided by `reduction`.

        Callers pass a `reduction` above 1 only for names with a JPEG suffix.
        """


def open_source(data: DetectionData) -> Source:
    """Open the data set that `data` names. An archive or URL is first unpacked into the user's cache."""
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
        _warn_once(f"data/sha256 is not checked, as {root} is no archive")
    root = root.resolve() if ".." in root.parts else root.absolute()
    return FileSource(recognise(root, data.format), data.parts)


class FileSource:
    """A detection data set on disk, whose subsets are described by `layout`.

    `requested` is `data/splits`: the names of the subsets that the user chose for each split. A subset is read when a
    split first needs it, and only its arrays are kept.
    """

    def __init__(self, layout: Layout, requested: Mapping[str, Sequence[str]]) -> None:
        self.layout, self.format = layout, layout.format
        self.assignment = assign_splits(layout, requested)
        self.notes = (*layout.notes, *self.assignment.notes)
        self.unlabelled: dict[str, str] = {}
        """For each split that was found but has no labels, the message that says so."""
        self._requested = requested
        self._joined: dict[str, Labels | None] = {}

    def labels(self, split: str) -> Labels | None:
        """The labels of `split`, or None if it has no images.

        Without a validation subset, `val` is held out from `train`. Formats other than COCO have no ids of their own,
        so their images and categories are numbered from 1.
        """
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
        """A sentence that says why `split` is missing, or how to choose a subset for it."""
        if split in self.unlabelled:
            return self.unlabelled[split]
        if split == "val" and self.assignment.holds_out:
            return "It has too few labelled images to hold some out. Add more."
        subsets = list(self.layout.subsets)
        return f"Its parts are {abridge(subsets, 10)}; name one, as in -m data/splits={split}={subsets[0]}."

    def pixels(self, name: str, reduction: int = 1) -> Pixels:
        """Decode the image that the labels call `name`, with its sides divided by `reduction`."""
        return read_image(self.path(name), reduction)

    def path(self, name: str) -> Path:
        """The file of the image that the labels call `name`."""
        return self.layout.top / name

    def _read(self, split: str) -> Labels | None:
        """Read and join the subsets that are assigned to `split`, once."""
        if split not in self._joined:
            subsets = []
            for name in self.assignment.subsets.get(split, ()):
                try:
                    subsets.append(cache.read_subset(self.layout.subsets[name]))
                except UnlabelledError as error:
                    # Public sets withhold the labels of their test images.
                    if split != "test" or split in self._requested or len(self.assignment.subsets) == 1:
                        raise
                    self.unlabelled[split] = str(error)
            self._joined[split] = self._join(subsets) if subsets else None
        return self._joined[split]

    def _join(self, subsets: list[Labels]) -> Labels:
        """Join subsets, dropping repeated images and renumbering COCO ids that clash."""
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
        """Number the classes from 1: those that the data set declares, or else those found in any split."""
        names = [name for name in dict.fromkeys(self.layout.classes) if name]
        if not names:
            splits = (self._read(split) for split in self.assignment.subsets)
            names = sorted({name for labels in splits if labels is not None for name in labels.classes})
        return {name: number for number, name in enumerate(names, 1)}


def find_classes(data: DetectionData) -> list[str]:
    """The class names for a new model: those that `data` lists, or else all in `train` and `val`, sorted.

    It raises `InputError` unless both splits exist and have objects, and warns if they share images.
    """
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
    """The splits of the data set that `data` names, with boxes numbered by the model's `classes`.

    Nothing is read until a split is asked for, so a trained model can be loaded without its data set.
    """

    def __init__(self, data: DetectionData, classes: list[str]) -> None:
        self.data, self.classes = data, classes
        self._splits: dict[str, Labels | None] = {}

    @functools.cached_property
    def source(self) -> Source:
        """The data set, which is opened on first use."""
        return _open_and_warn(self.data)

    def labels(self, split: str) -> Labels | None:
        """The labels of `split`, or None if there is no such split. The first call logs its problems."""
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
