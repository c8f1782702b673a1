"""Turn a data set's subsets into the splits `train`, `val` and `test`, holding out images where it has none.

A subset is a group of images as it lies on disk, such as `valid` or `VOC2007/trainval`. Messages and JSON call it a
part. A split is made of one or more subsets.
"""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from runner import InputError
from runner.data.formats.files import Disk
from runner.data.labels import Labels
from runner.data.section import SPLITS, FolderData
from runner.errors import abridge, suggest

UNNAMED_SUBSET = "all"  # the name of a subset whose path gives it none
VAL_SHARE = 0.2  # of a detection data set's training images, if it has no validation subset
SPLIT_PATTERNS = {
    "trainval": "train[_-]?val(id)?",
    "train": "train(ing)?",
    "val": "val(id(ation)?)?|eval",
    "test": "test(ing)?",
}
"""Regular expressions for the usual names of each split."""
_GENERIC_FOLDER = re.compile(r"annotations?|annots|labels?|xmls?|(jpeg|png)?images?|imgs?", re.IGNORECASE)


class Subset(Protocol):
    """A group of labelled images on disk, which can read itself.

    Implement it as a frozen dataclass. Its repr is the label cache's key, so its fields must hold all that `read`
    depends on, apart from the files.
    """

    def read(self, disk: Disk) -> Labels:
        """Parse the labels. Every folder that is read from must be listed through `disk`, for the cache to watch it."""


@dataclass(frozen=True)
class Layout:
    """The structure of a data set on disk: its label format, its top folder and its subsets by name."""

    format: str
    top: Path  # the folder that the images' names start from
    subsets: Mapping[str, Subset]
    classes: tuple[str, ...] = ()  # only if the data set declares them, as data.yaml does
    notes: tuple[str, ...] = ()  # messages on what was decided for the user
    keeps_ids: bool = False  # whether its images and classes have ids of their own, as COCO's do
    aliases: Mapping[str, str] = field(default_factory=dict)  # further names of subsets, for `data/splits`
    is_footage: bool = False  # whether each subset is a sequence of frames, which are held out by time


def name_subsets(top: Path, subsets: Sequence[tuple[Path, Subset]]) -> dict[str, Subset]:
    """Name each of `subsets`, given as pairs of a path and a subset, by its path from `top`.

    Generic folder names such as `images` are left out, unless two subsets would then have the same name.
    """
    paths = [path.relative_to(top) for path, _ in subsets]
    short = ["/".join(n for n in path.parts if not _GENERIC_FOLDER.fullmatch(n)) or UNNAMED_SUBSET for path in paths]
    counts = Counter(short)
    named: dict[str, Subset] = {}
    for name, path, (_, subset) in zip(short, paths, subsets, strict=True):
        unique = name if counts[name] == 1 else path.as_posix()
        named[unique if unique not in named else f"{unique}.{len(named)}"] = subset
    return named


class SplitAssignment(NamedTuple):
    """Which subsets make each split, with notes for the user on what was decided."""

    subsets: dict[str, list[str]]  # the subsets' names, by split
    holds_out: bool  # whether `val` is taken from the images of `train`
    notes: list[str]


def assign_splits(layout: Layout, requested: Mapping[str, Sequence[str]], is_folded: bool = False) -> SplitAssignment:
    """Assign the subsets of `layout` to splits.

    `requested` is `data/splits`: the names of the subsets that the user chose for each split. The other splits are
    found by their usual names among the subsets that are left. For `train`, a `trainval` subset is the second choice,
    and subsets with no usual name the third. If the data `is_folded`, any `val` joins `train`, to be divided anew.
    """
    roles = {name: _role(name, loosely=len(layout.subsets) > 1) for name in layout.subsets}
    chosen = {
        split: list(dict.fromkeys(_resolve_name(layout, roles, name) for name in names))
        for split, names in requested.items()
    }
    taken = _with_overlapping([name for names in chosen.values() for name in names], roles)
    notes = []
    for split in SPLITS:
        if split in chosen:
            continue
        for role in (split, "trainval", None) if split == "train" else (split,):
            if names := [name for name in roles if roles[name] == role and name not in taken]:
                if role and not layout.is_footage and len({name.rpartition("/")[0] for name in names}) < len(names):
                    raise InputError(
                        f"{layout.top} has several parts for {split}: {abridge(names)}. "
                        f"Choose with -m data/splits={split}={names[0]}, or join them with +."
                    )
                if len(names) > 1:
                    notes.append(f"{split} joins {abridge(names)}; data/splits chooses otherwise")
                chosen[split] = names
                taken |= _with_overlapping(names, roles)
                break
    if not requested and (unused := [name for name in roles if name not in taken and roles[name] != "trainval"]):
        notes.append(f"no split uses {abridge(unused)}; data/splits can add that")
    if is_folded and "train" in chosen:
        chosen["train"] = list(dict.fromkeys([*chosen["train"], *chosen.pop("val", ())]))
    holds_out = "train" in chosen and "val" not in chosen
    if holds_out and not is_folded:
        notes.append(
            f"there is no validation split, so about {VAL_SHARE:.0%} of the training images are held out as val, "
            + ("from the end of each sequence" if layout.is_footage else "chosen by file name and the same every time")
        )
    return SplitAssignment(chosen, holds_out, notes)


def validation_mask(labels: Labels, groups: Sequence[str] | None = None) -> NDArray[np.bool_]:
    """Choose about `VAL_SHARE` of the images of `labels` for validation, as a mask of shape (images,).

    An image's split depends on a hash of its file name, so adding images moves none, except in a very small data set.
    With `groups`, the name of each image's group takes the place of its own.

    This is the hold-out rule of detection; the other tasks use `split_by_name`.
    """
    keys = groups or map(original_name, labels.names.tolist())
    digests = b"".join(hashlib.sha256(key.encode(errors="replace")).digest()[:4] for key in keys)
    hashes = np.frombuffer(digests, ">u4") / 2**32
    labelled = hashes[np.diff(labels.starts) > 0]
    if len(set(labelled.tolist())) < 2:
        return np.zeros(len(labels), np.bool_)
    # In a very small data set the threshold moves, so that both splits have objects.
    threshold = min(max(VAL_SHARE, labelled.min()), np.nextafter(labelled.max(), 0))
    return np.asarray(hashes <= threshold)


def stretch_mask(names: Sequence[str], start: float, end: float) -> NDArray[np.bool_]:
    """Which of the frames `names`, in order, lie between the shares `start` and `end` of their sequence."""
    folders = [name.rpartition("/")[0] for name in names]
    lengths, seen, shares = Counter(folders), Counter[str](), []
    for folder in folders:
        shares.append((seen[folder] + 0.5) / lengths[folder])
        seen[folder] += 1
    return np.array([start <= share < end for share in shares], np.bool_)


def unused_shares(splits: Collection[str], test_share: float, val_share: float) -> list[str]:
    """A note on each of `test_share` and `val_share` that was changed in vain, for data that comes with `splits`."""
    holds_out = "train" in splits and "val" not in splits
    shares = {"test_share": (test_share, holds_out and "test" not in splits), "val_share": (val_share, holds_out)}
    return [
        f"data/{key} has no effect, as the data has its own {abridge(splits)}"
        for key, (share, is_used) in shares.items()
        if not is_used and share != FolderData.model_fields[key].default
    ]


def split_by_name(names: Sequence[str], test_share: float, val_share: float) -> list[str]:
    """Assign each of the image `names` to `train`, `val` or `test`, and return the splits in the same order.

    `test_share` is a fraction of all images, and `val_share` of those that `test` leaves. Images are ranked by a hash
    of their file name and the ranking is cut, so the shares are exact, and a new image moves at most one other across
    each cut. Roboflow's augmented copies of one image stay together.
    """
    ranked = sorted({original_name(name) for name in names}, key=name_hash)
    test = _count(len(ranked), test_share)
    val = _count(len(ranked) - test, val_share)
    splits = {name: "test" if i < test else "val" if i < test + val else "train" for i, name in enumerate(ranked)}
    return [splits[original_name(name)] for name in names]


def split_called(name: str) -> str | None:
    """The split for which `name`, such as `Valid`, is a usual one, or None."""
    return next((split for split in SPLITS if re.fullmatch(SPLIT_PATTERNS[split], name, re.IGNORECASE)), None)


def original_name(name: str) -> str:
    """The file name in the path `name`. Roboflow's augmented copies (`a_jpg.rf.HASH.jpg`) all give `a_jpg`."""
    return name.rpartition("/")[2].partition(".rf.")[0]


def name_hash(name: str) -> bytes:
    """The hash of `name` by which images and groups are ranked. Splits depend on it, so it must never change."""
    return hashlib.sha256(name.encode(errors="surrogateescape")).digest()


def _role(name: str, loosely: bool) -> str | None:
    """The key of `SPLIT_PATTERNS` that a subset's name suggests, or None.

    With `loosely`, one word of the name is enough. Among several subsets `cats_train` is for training, but a lone
    `cats_test_v2` is just a project's name.
    """
    for component in reversed(name.lower().split("/")):
        for role, pattern in SPLIT_PATTERNS.items():
            if re.fullmatch(rf"(obj_)?({pattern})[_-]?(set|data|images|\d+)?", component):
                return role
    last = name.lower().rpartition("/")[2]
    if loosely:
        return next(
            (role for role, pattern in SPLIT_PATTERNS.items() if re.search(rf"(?<![a-z])({pattern})(?![a-z])", last)),
            None,
        )
    return None


def _resolve_name(layout: Layout, roles: Mapping[str, str | None], name: str) -> str:
    """The subset that `name` in `data/splits` refers to.

    The end of its path is enough, so that one config suits both a folder and an archive with that folder inside.
    """
    known = {alias: subset for alias, subset in layout.aliases.items() if subset in roles} | {one: one for one in roles}
    if name in known:
        return known[name]
    above = layout.top.as_posix().lower()
    found = sorted({subset for one, subset in known.items() if f"{above}/{one.lower()}".endswith(f"/{name.lower()}")})
    if not found and "/" not in name and name.isalpha() and (role := _role(name, loosely=False)):
        found = [subset for subset in roles if roles[subset] == role]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"data/splits names {name}, which may be {' or '.join(found[:5])}. Write it out.")
    raise InputError(f"data/splits names {name}, which is no part of {layout.top}. {suggest(name, roles)}")


def _with_overlapping(names: Sequence[str], roles: Mapping[str, str | None]) -> set[str]:
    """The subsets in `names`, and their siblings with the same images: `trainval` overlaps `train` and `val`."""
    overlapping = {"trainval": ("train", "val"), "train": ("trainval",), "val": ("trainval",)}
    return set(names) | {
        other
        for name in names
        for other, role in roles.items()
        if role in overlapping.get(roles[name] or "", ()) and other.rpartition("/")[0] == name.rpartition("/")[0]
    }


def _count(total: int, share: float) -> int:
    """How many of `total` images a `share` is. Unless the share is 1, at least one is left to train on."""
    return total if share == 1 else min(math.floor(total * share + 0.5), max(total - 1, 0))
