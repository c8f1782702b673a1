"""Read a classification data set: a folder of images for each class, optionally inside `train`, `val` and `test`."""

import functools
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from runner import InputError
from runner.data.formats.files import Disk, relative_name
from runner.data.formats.holding_out import HoldOut
from runner.data.formats.splits import split_by_name, split_called, unused_shares
from runner.data.formats.validate import report
from runner.data.images import SUFFIXES
from runner.data.labels import ImageFiles, digest, size_or_problem
from runner.data.section import FolderData, require_classes
from runner.errors import abridge

IGNORED_FILES = ("thumbs.db", "desktop.ini")  # Windows leaves these among images

ImagesByClass = dict[str, list[str]]
"""For each class, the paths of its images from the root."""


class Listing(NamedTuple):
    """The image paths of each split by class, with notes for the user on what was held out or left out."""

    splits: dict[str, ImagesByClass]  # only those with images
    notes: list[str]


def list_images(data: FolderData) -> Listing:
    """List the images of the data set that `data` names, holding out `val` and `test` if it has no `val`.

    No image is opened, so a damaged one cannot move another to a different split.
    """
    root, disk = data.root, Disk()
    if not root.is_dir():
        raise InputError(f"data/root {root} is no folder. Give the one with the class folders: -m data/root=PATH.")
    notes: list[str] = []
    split_folders = _split_folders(disk, root)
    if split_folders and (
        unused := [name for name in disk.folder(root).folders if root / name not in split_folders.values()]
    ):
        notes.append(f"no split uses {abridge(unused)}; a split is train, val or test, with class folders inside")
    splits = {
        split: _classes(disk, root, split_folder, notes)
        for split, split_folder in (split_folders or {"train": root}).items()
    }
    if not any(splits.values()):
        raise InputError(
            f"data/root {root} has no class folders with images ({' '.join(SUFFIXES)}). "
            "Put each class's images in a folder of its name, as in ROOT/cat/1.jpg."
        )
    notes += unused_shares(splits, data.test_share, data.val_share)
    hold_out, has_val = HoldOut.of(data), "val" in splits
    notes += hold_out.without_effect() if has_val else []
    if "train" in splits and (not has_val or hold_out.fold):
        test_share = 0 if "test" in splits or has_val else data.test_share
        pool = splits["train"]
        for name, images in splits.pop("val", {}).items():
            pool[name] = sorted([*pool.get(name, ()), *images])
        notes += hold_out.notes([name for names in pool.values() for name in names])
        divided = _divided(root, pool, hold_out, test_share, data.val_share)
        splits = {split: classes for split, classes in splits.items() if split != "train"} | divided
        counts = [
            f"{sum(map(len, divided[split].values()))} as {split}" for split in ("test", "val") if split in divided
        ]
        if counts and not hold_out.fold:
            notes.append(
                f"there is no validation split, so images are held out: {' and '.join(counts)}, "
                f"{'in whole groups' if hold_out.group else 'from every class alike'}, "
                "chosen by file name and the same every time"
            )
    return Listing(splits, notes)


def find_classes(data: FolderData) -> list[str]:
    """The class names for a new model: those that `data` lists, or else all that have training images, sorted.

    Raises `InputError` if there are fewer than two.
    """
    found = list_images(data).splits.get("train")
    if not found:
        raise InputError(f"data/root {data.root} has no images to train on. Add a train folder, or hold out fewer.")
    require_classes(data.classes, found, f"of which {data.root} has no training image")
    classes = list(data.classes or sorted(found))
    if len(classes) < 2:
        raise InputError(
            f"There is only the class {classes[0]} in {'data/classes' if data.classes else data.root}. "
            "Give two or more; data/root is the folder right above the class folders."
        )
    return classes


class ClassFolders:
    """The splits of the class folders that `data` names, with class ids that index the model's `classes`.

    With None for `classes`, each split uses `data/classes`, or else the classes that it holds. Nothing is read until a
    split is asked for.
    """

    def __init__(self, data: FolderData, classes: Sequence[str] | None) -> None:
        self.data, self._classes = data, classes
        self._photos: dict[str, ImageFiles | None] = {}

    @functools.cached_property
    def _splits(self) -> dict[str, ImagesByClass]:
        listing = list_images(self.data)
        report(self.data.root, tuple(listing.notes))
        return listing.splits

    def classes(self, split: str) -> Sequence[str]:
        """The class names that the class ids of `split` refer to."""
        return self._classes or self.data.classes or sorted(self._splits.get(split, ()))

    def photos(self, split: str) -> ImageFiles | None:
        """The readable images of `split`, sorted by class name, or None if there is no such split."""
        if split not in self._photos:
            self._photos[split] = self._read(split) if split in self._splits else None
        return self._photos[split]

    def fingerprint(self, split: str) -> str | None:
        """A hash of the class, file name and file size of each image in `split`; None if it is missing."""
        if (photos := self.photos(split)) is None:
            return None
        classes = self.classes(split)
        return digest((classes[label], *photos.identity(i)) for i, label in enumerate(photos.class_ids))

    def _read(self, split: str) -> ImageFiles:
        root, found = self.data.root, self._splits[split]
        ids = {name: i for i, name in enumerate(self.classes(split))}
        unknown = [name for name in found if name not in ids]
        if len(unknown) == len(found):
            raise InputError(
                f"The {split} split of {root} has only {abridge(unknown)}, and the model knows {abridge(ids)}. "
                "Use data of those classes, or finetune with --ignore 'head.*'."
            )
        problems, names, sizes, labels = [], [], [], []
        if unknown and not self.data.classes:
            problems.append(f"left {abridge(unknown)} out of {split}, as the model has no such class")
        for class_name in sorted(found.keys() & ids.keys()):
            for name in found[class_name]:
                if isinstance(outcome := size_or_problem(root / name), str):
                    problems.append(f"{name}: {outcome}")
                else:
                    names.append(name)
                    sizes.append(outcome)
                    labels.append(ids[class_name])
        if not names:
            raise InputError(f"No {split} image of {root} can be used: {abridge(problems, 2)}. Replace them.")
        report(root, tuple(problems))
        return ImageFiles.of(root, names, sizes, labels)


def _split_folders(disk: Disk, root: Path) -> dict[str, Path]:
    """Find each split's folder. It must have class folders inside, since `train` may be a class, beside `bus`."""
    split_folders: dict[str, Path] = {}
    for name in disk.folder(root).folders:
        split = split_called(name)
        if split and any(folder.files_ending(SUFFIXES) for folder in disk.walk(root / name)[1:]):
            if split in split_folders:
                raise InputError(
                    f"{root} has both {split_folders[split].name} and {name} for {split}. Merge them, or move one."
                )
            split_folders[split] = root / name
    return split_folders


def _classes(disk: Disk, root: Path, split_folder: Path, notes: list[str]) -> ImagesByClass:
    classes: ImagesByClass = {}
    if loose := disk.folder(split_folder).files_ending(SUFFIXES):
        paths = (relative_name(root, split_folder / name) for name in loose)
        notes.append(f"left out {abridge(paths)}, which no class folder holds")
    not_images: list[str] = []
    for class_name in disk.folder(split_folder).folders:
        names: list[str] = []
        for folder in disk.walk(split_folder / class_name):
            images, prefix = folder.files_ending(SUFFIXES), relative_name(root, folder.path)
            names += (f"{prefix}/{name}" for name in images)
            others = {path.name for path in folder.path.glob("[!.]*")} - {*images, *folder.folders, "__MACOSX"}
            not_images += (f"{prefix}/{name}" for name in sorted(others) if name.lower() not in IGNORED_FILES)
        if names:
            classes[class_name] = sorted(names)
        else:
            notes.append(f"{relative_name(root, split_folder / class_name)} holds no images, so it is no class")
    if not_images:
        notes.append(f"left out {abridge(not_images)}, as images end in one of {' '.join(SUFFIXES)}")
    return classes


def _divided(
    root: Path, classes: ImagesByClass, hold_out: HoldOut, test_share: float, val_share: float
) -> dict[str, ImagesByClass]:
    """Hold out the same shares of every class, or of the groups, and return the images of each split."""
    class_of = {name: class_name for class_name, names in classes.items() for name in names}
    val_share = 0 if hold_out.fold else val_share
    if hold_out.group:
        assigned = hold_out.split(list(class_of), test_share, val_share)
    else:
        assigned = [split for names in classes.values() for split in split_by_name(names, test_share, val_share)]
    split_of = dict(zip(class_of, hold_out.with_copies_together(root, list(class_of), assigned), strict=True))
    if hold_out.fold:
        pool = [name for name, split in split_of.items() if split == "train"]
        held = hold_out.in_fold(pool, [class_of[name] for name in pool])
        split_of |= dict.fromkeys(compress(pool, hold_out.with_copies_together(root, pool, held)), "val")
    splits: dict[str, ImagesByClass] = {}
    for name, split in split_of.items():
        splits.setdefault(split, {}).setdefault(class_of[name], []).append(name)
    return splits
