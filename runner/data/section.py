"""The `data` sections of the detectors and of the tasks that read class folders, and the value types of their keys."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from runner import Section, added
from runner.config.secrets import FoundInCache
from runner.errors import InputError, suggest

Side = Annotated[int, Field(ge=64, le=4096)]
TileSide = Annotated[int, Field(ge=32, le=16384)]
Url = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9+.-]+://")]  # as a Path it would lose a slash
Format = Literal["auto", "voc", "coco", "yolo", "csv", "labelme", "cvat", "labelstudio", "mot", "kitti", "ppdm"]

SPLITS = ("train", "val", "test")


def width_and_height(size: Any) -> list[str]:
    """Split a `size` as written in a config, such as `320`, `320 240` or `320x240`, into a width and a height."""
    parts = size if isinstance(size, list | tuple) else [size]
    sides = re.split(r"\s*[xX\u00d7,]\s*|\s+", " ".join(map(str, parts)).strip())
    if len(sides) > 2:
        raise ValueError("write one side, or a width and a height, such as 320 or 320x240")
    return sides * 2 if len(sides) == 1 else sides


def assignments(entries: Iterable[str]) -> list[str]:
    """Tidy a list's `entries` of the form `NAME=VALUE`, which spaces around the `=` may have torn apart."""
    return re.sub(r"\s*=\s*", "=", "\n".join(entries)).splitlines()


def subsets_by_split(splits: Iterable[str]) -> dict[str, list[str]]:
    """The names of the subsets that the value `splits` of `data/splits` gives each split."""
    return {split: names.split("+") for split, _, names in (entry.partition("=") for entry in splits)}


def require_classes(chosen: Iterable[str], found: Collection[str], fault: str) -> None:
    """Refuse a class that `data/classes` has `chosen` and that is not `found`. `fault` ends the error's sentence."""
    for name in chosen:
        if name not in found:
            raise InputError(f"data/classes names {name}, {fault}. {suggest(name, found)}")


def _sides_or_off(tile: Any) -> list[str] | None:
    return None if str(tile).lower() in ("none", "off", "false", "0") else width_and_height(tile)


def _distinct(classes: tuple[str, ...]) -> tuple[str, ...]:
    if repeated := sorted({name for name in classes if classes.count(name) > 1}):
        raise ValueError(f"name {', '.join(repeated)} only once")
    return classes


def _normalise_splits(splits: Any) -> list[str]:
    """Rewrite `data/splits` as one entry a split, in one spelling and order, so that equal choices give equal ids."""
    if isinstance(splits, dict):
        splits = [f"{k}={'+'.join(map(str, v)) if isinstance(v, list) else v}" for k, v in splits.items()]
    words = splits if isinstance(splits, list | tuple) else str(splits).split(",")
    text = re.sub(r"\s*([=+])\s*", r"\1", "\n".join(str(word).strip() for word in words))
    entries: dict[str, str] = {}
    for entry in text.splitlines():
        split, _, joined = entry.partition("=")
        split, names = split.lower(), [name.replace("\\", "/").strip("/") for name in joined.split("+")]
        if split not in SPLITS or not all(names):
            raise ValueError(f"write train, val or test, then = and its parts, as in train=a+b, not {entry!r}")
        if split in entries:
            raise ValueError(f"name {split} only once, and join its parts with +")
        entries[split] = "+".join(names)
    return [f"{split}={entries[split]}" for split in SPLITS if split in entries]


def _pattern(group: str | None) -> str | None:
    try:
        re.compile(group or "")
    except re.error as error:
        raise ValueError(f"write a regular expression ({error})") from None
    return group


def _normalise_fold(fold: str | None) -> str | None:
    match = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", fold or "", re.ASCII)
    if fold is not None and not (match and 1 <= int(match[1]) <= int(match[2]) > 1):
        raise ValueError("write the fold, from 1, and the number of folds, as in 2/5")
    return match and f"{int(match[1])}/{int(match[2])}"


HOLDS_OUT = object()
"""Marks `group`, `fold` and `group_copies` as ours. A user's subclass may have had keys of those names before."""
Group = Annotated[str | None, AfterValidator(_pattern), HOLDS_OUT]
Fold = Annotated[str | None, AfterValidator(_normalise_fold), HOLDS_OUT]
GroupCopies = Annotated[bool, HOLDS_OUT]
Names = Annotated[tuple[str, ...], AfterValidator(_distinct)]
SplitSubsets = Annotated[tuple[str, ...], BeforeValidator(_normalise_splits)]
ViewSide = Annotated[int, Field(ge=32, le=4096)]
Sides = Annotated[tuple[ViewSide, ViewSide], BeforeValidator(width_and_height)]
Framing = Literal["crop", "stretch", "letterbox"]


class DetectionData(Section):
    """Where the images and labels are, and how the network sees them."""

    root: Annotated[Literal["generated:shapes"] | Url | Path, Field(union_mode="left_to_right"), FoundInCache]
    """A folder of images and labels; its data.yaml, obj.data, JSON, CSV or CVAT file; a zip or tar archive of it, or
    that archive's URL; or `generated:shapes` for a built-in set that needs no download."""
    size: Annotated[tuple[Side, Side], BeforeValidator(width_and_height)] = (512, 512)
    """The network's input in pixels, width first: `320`, `320 240` or `320x240`."""
    classes: Names = ()
    """The classes to detect, in this order; other objects are background. By default all of them, sorted by name."""
    fit: Literal["stretch", "letterbox"] = added("stretch")
    """How an image is brought to `size`: stretched, or scaled with its aspect ratio kept and padded."""
    format: Format = added("auto")
    """The format of the labels. It needs naming only where a folder holds several."""
    splits: SplitSubsets = added(())
    """Which subsets make each split, as in `train=VOC2007/trainval+VOC2012/trainval, val=VOC2007/test`. `runner data`
    lists the subsets, as parts. A split that is not named here is found by its usual names.
    """
    sha256: str | None = added(None)
    """The SHA-256 that the archive of `root` must have."""
    tile: Annotated[tuple[TileSide, TileSide] | None, BeforeValidator(_sides_or_off)] = added(None)
    """Cut each image into tiles of this size in its own pixels, such as `640` or `640x480`, and bring each tile to
    `size`. It keeps small objects in large images visible. By default, or with `off`, images stay whole.
    """
    tile_overlap: Annotated[float, Field(ge=0, le=0.75)] = added(0.2)
    """The least share of a tile's side that it has in common with its neighbour."""
    iscrowd: Literal["ignore", "object"] = added("ignore")
    """What an annotation with COCO's `iscrowd` is: a region in which detections are ignored, or an ordinary object.
    CVAT marks so whatever was drawn with the brush.
    """
    group: Group = added(None)
    """A regular expression for the part of a file name that related images share, such as `^video\\d+`. They stay on
    one side of a split that is held out.
    """
    fold: Fold = added(None)
    """As in `2/5`: pool `train` and `val`, divide them into 5 folds, and make the second one `val`."""
    group_copies: GroupCopies = added(False)
    """Keep files that have the same bytes on one side of a fold, or of a split that is held out."""

    @property
    def parts(self) -> dict[str, list[str]]:
        """The names of the subsets that `splits` gives each split."""
        return subsets_by_split(self.splits)

    @field_validator("sha256")
    @classmethod
    def _hex_digest(cls, digest: str | None) -> str | None:
        if digest is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", digest):
            raise ValueError("write the 64 hex digits that `sha256sum FILE` prints")
        return digest and digest.lower()


def _no_url(root: object) -> object:
    if re.match(r"https?://", str(root), re.IGNORECASE):
        raise ValueError("only the detectors download their data. Unpack the archive, and give its folder")
    return root


LocalPath = Annotated[Path, BeforeValidator(_no_url)]
"""The `root` of a task that does not download its data."""


class FolderData(Section):
    """Where the images are, which of them are held out, and how the network sees them."""

    root: LocalPath
    """A folder that holds a folder of images for each class, or `train`, `val` and `test` folders that each do."""
    size: Sides = (224, 224)
    """The network's input in pixels, width first: `224`, `144 192` or `144x192`."""
    classes: Names = ()
    """The class folders to use, in this order. By default all of them, sorted by name."""
    fit: Framing = "crop"
    """How an image is brought to `size`: its middle is cut out, it is stretched, or it is padded."""
    test_share: Annotated[float, Field(ge=0, le=1)] = 0.2
    """In a set with no splits, the share of the images that is held out as `test`."""
    val_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """In a set with no `val`, the share of the images left for training that is held out as `val`."""
    group: Group = added(None)
    """A regular expression for the part of a file name that related images share, such as `^video\\d+`. They stay on
    one side of a split that is held out.
    """
    fold: Fold = added(None)
    """As in `2/5`: pool `train` and `val`, divide them into 5 folds, and make the second one `val`."""
    group_copies: GroupCopies = added(False)
    """Keep files that have the same bytes on one side of a fold, or of a split that is held out."""
