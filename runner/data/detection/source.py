"""Open the detection data set that a `data` section names, and serve its labels split by split."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from runner import InputError
from runner.data import archives
from runner.data.detection.shapes import Shapes
from runner.data.formats import cache
from runner.data.formats.holding_out import HoldOut
from runner.data.formats.registry import recognise
from runner.data.formats.splits import VAL_SHARE, Layout, assign_splits, stretch_mask, validation_mask
from runner.data.formats.validate import UnlabelledError, report
from runner.data.images import Pixels, read_image
from runner.data.inspection.scan import scan
from runner.data.labels import Labels
from runner.data.section import DetectionData, require_classes
from runner.errors import abridge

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

    def digests(self, names: Sequence[str]) -> NDArray[np.uint64]:
        """A digest of the content of each of the images that the labels call `names`."""

    def pixels(self, name: str, reduction: int = 1) -> Pixels:
        """Decode the image that the labels call `name`, with its sides divided by `reduction`.

        Callers pass a `reduction` above 1 only for names with a JPEG suffix.
        """


def open_source(data: DetectionData) -> Source:
    """Open the data set that `data` names. An archive or URL is first unpacked into the user's cache."""
    root = data.root
    if isinstance(root, Path) and not root.exists():
        raise InputError(
            f"data/root {root} does not exist. Give -m data/root=PATH with a folder of images and labels, "
            "the URL of an archive, or generated:shapes."
        )
    if root == "generated:shapes":
        if data.splits or data.sha256 or data.format != "auto":
            raise InputError("generated:shapes takes no data/splits, data/format or data/sha256. Remove that setting.")
        if HoldOut.of(data):
            raise InputError(
                "generated:shapes takes no data/group, data/group_copies or data/fold. Remove that setting."
            )
        return Shapes()
    if isinstance(root, str) or (root.is_file() and root.name.lower().endswith(archives.SUFFIXES)):
        from runner.data.download import unpack_to_cache  # its imports are slow

        root = unpack_to_cache(root, data.sha256)
    elif data.sha256:
        _warn_once(f"data/sha256 is not checked, as {root} is no archive")
    root = root.resolve() if ".." in root.parts else root.absolute()
    return FileSource(recognise(root, data.format), data.parts, HoldOut.of(data), data.iscrowd != "object")


class FileSource:
    """A detection data set on disk, whose subsets are described by `layout`.

    `requested` is `data/splits`: the names of the subsets that the user chose for each split. A subset is read when a
    split first needs it, and only its arrays are kept. `hold_out` has the groups and the fold, if any. Without
    `keeps_crowds`, crowd regions are ordinary objects.
    """

    def __init__(
        self,
        layout: Layout,
        requested: Mapping[str, Sequence[str]],
        hold_out: HoldOut | None = None,
        keeps_crowds: bool = True,
    ) -> None:
        self.layout, self.format = layout, layout.format
        self.hold_out, self._keeps_crowds = hold_out or HoldOut(), keeps_crowds
        self.assignment = assign_splits(layout, requested, is_folded=bool(self.hold_out.fold))
        unused = [] if self.assignment.holds_out else self.hold_out.without_effect()
        self.notes = (*layout.notes, *self.assignment.notes, *unused)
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
            names, held = labels.names.tolist(), self._validation_mask(labels).tolist()
            is_val = np.array(self.hold_out.with_copies_together(self.layout.top, names, held), np.bool_)
            problems = (*labels.problems, *self.hold_out.notes(names)) if split == "train" else ()
            labels = replace(labels.filter_images(is_val if split == "val" else ~is_val), problems=problems)
        return self._finished(labels) if len(labels) else None

    def whole(self) -> Labels:
        """All images of a data set that has no validation subset, with none held out. Or else its test images."""
        if (labels := self._read("train") or self._read("test")) is None:
            raise InputError(f"{self.layout.top} has no labelled images. {self.missing_split_hint('val')}")
        return self._finished(labels)

    def missing_split_hint(self, split: str) -> str:
        """A sentence that says why `split` is missing, or how to choose a subset for it."""
        if split in self.unlabelled:
            return self.unlabelled[split]
        if split == "val" and self.assignment.holds_out:
            return (
                f"It has too few labelled {'groups' if self.hold_out.group else 'images'} to hold some out. Add more."
            )
        subsets = list(self.layout.subsets)
        return f"Its parts are {abridge(subsets, 10)}; name one, as in -m data/splits={split}={subsets[0]}."

    def pixels(self, name: str, reduction: int = 1) -> Pixels:
        """Decode the image that the labels call `name`, with its sides divided by `reduction`."""
        return read_image(self.path(name), reduction)

    def digests(self, names: Sequence[str]) -> NDArray[np.uint64]:
        """A digest of the bytes of each of the images that the labels call `names`."""
        return scan(self.layout.top, names, decode=False).digests

    def path(self, name: str) -> Path:
        """The file of the image that the labels call `name`."""
        return self.layout.top / name

    def _finished(self, labels: Labels) -> Labels:
        if not self._keeps_crowds:
            labels = replace(labels, crowd=np.zeros_like(labels.crowd))
        if not self.layout.keeps_ids:
            labels = replace(labels, image_ids=np.arange(1, len(labels) + 1), category_ids=self._category_ids())
        return labels

    def _validation_mask(self, labels: Labels) -> NDArray[np.bool_]:
        names = labels.names.tolist()
        if self.layout.is_footage and not self.hold_out.group:
            fold, folds = map(int, self.hold_out.fold.split("/")) if self.hold_out.fold else [1 / VAL_SHARE] * 2
            return stretch_mask(names, (fold - 1) / folds, fold / folds)
        if self.hold_out.fold:  # not by class, so that mending a label moves no image
            return np.array(self.hold_out.in_fold(names, [0] * len(names)))
        return validation_mask(labels, self.hold_out.groups(names) if self.hold_out.group else None)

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
        if self.layout.keeps_ids and len(np.unique(labels.image_ids)) < len(labels):
            problems.append("the joined files share image ids, so the images are numbered afresh")
            labels = replace(labels, image_ids=np.arange(1, len(labels) + 1))
        if self.layout.keeps_ids and len(set(ids.values())) < len(ids):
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

    It raises `InputError` unless both splits exist and have objects.
    """
    source = _open_and_warn(data)
    found: set[str] = set()
    for split in ("train", "val"):
        labels = source.labels(split)
        if labels is None:
            raise InputError(f"data/root {data.root} has no {split} split. {source.missing_split_hint(split)}")
        refuse_if_nothing_to_find(labels, split, data)
        found.update(labels.classes)
    require_classes(data.classes, found, f"which is not in {data.root}")
    return list(data.classes or sorted(found))


def why_nothing_to_find(labels: Labels, split: str) -> str | None:
    """The end of a sentence on `split`, if nothing can be learnt from its `labels`, or nothing scored."""
    if not len(labels.corners):
        why = f" ({abridge(labels.problems, 2)})" if labels.problems else ""
        return f"has no objects{why}. Add labelled images to it"
    if labels.crowd.all():
        return (
            "has no objects but those marked iscrowd, which are ignored. -m data/iscrowd=object reads them as objects"
        )
    if split != "train" and not labels.required.any():
        return "has no objects but those marked difficult or iscrowd, which are not scored. Remove the marks"
    return None


def refuse_if_nothing_to_find(labels: Labels, split: str, data: DetectionData) -> None:
    """Raise `InputError` if nothing can be learnt from the `labels` of `split` of `data`, or nothing scored."""
    if why := why_nothing_to_find(labels, split):
        narrowed = f" Only {abridge(data.classes)} count, as data/classes says." if data.classes else ""
        raise InputError(f"The {split} split of {data.root} {why}.{narrowed}")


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
