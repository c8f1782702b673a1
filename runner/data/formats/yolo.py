"""YOLO labels: a text file for each image, with a row of fractions for each object."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from runner import InputError
from runner.data.formats.files import Disk, File, Folder, locate_images, read_lines, stem
from runner.data.formats.validate import Checker, UnlabelledError
from runner.data.images import SUFFIXES
from runner.data.labels import Box, Labels
from runner.errors import abridge

TXT = (".txt",)
CLASS_FILES = ("classes.txt", "labels.txt")
FRACTIONS = (-0.5, 1.5)  # outside this, a value is no fraction that a tool let slip over an edge
ROW = "Write `class x_centre y_centre width height`, as fractions of the image."


def read_rows(
    path: Path, classes: tuple[str, ...], keypoint_columns: int = 0, forms: set[int] | None = None
) -> list[Box]:
    """Boxes with their corners as fractions. With no `classes`, each is named by its number.

    `forms` gathers the lengths of the polygon rows that could also be a box and its keypoints, and 0 for other rows.
    """
    boxes = []
    for number, line in enumerate(read_lines(path), 1):
        if line and not line.startswith("#"):
            try:
                boxes.append(_box(words := line.split(), classes, keypoint_columns))
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            if forms is not None and 0 not in forms:
                forms.add(len(words) if not keypoint_columns and _could_be_keypoints(words) else 0)
    return boxes


@dataclass(frozen=True)
class YoloPart:
    top: Path
    sources: tuple[Path, ...]  # folders of images, or files that list images
    classes: tuple[str, ...]
    keypoint_columns: int = 0
    deep: bool = True  # whether a folder's own folders count

    def read(self, disk: Disk) -> Labels:
        checker = Checker(self.top, self.sources[0])
        pictures = [file for source in self.sources for file in self._images(disk, source, checker)]
        homes = {folder: label_folder(disk, folder) for folder in dict.fromkeys(file.folder for file in pictures)}
        texts: list[File] = []
        bare: list[str] = []
        forms: set[int] = set()
        for picture in pictures:
            home = homes[picture.folder]
            text = (home.find(f"{stem(picture.name)}.txt") or home.find(f"{picture.name}.txt")) if home else None
            if text is None:
                if checker.add(picture, [], self.sources[0]):
                    bare.append(picture.name)
            else:
                texts.append(text)
                boxes = read_rows(text.path, self.classes, self.keypoint_columns, forms)
                checker.add(picture, boxes, text.path, in_fractions=True)
        if pictures and not texts:
            raise UnlabelledError(
                f"No image of {self.sources[0]} has a label file. "
                "Put NAME.txt beside each image, or in a labels/ folder that mirrors images/."
            )
        if bare:
            checker.report(self.sources[0], f"kept as background, having no label file: {abridge(bare)}")
        if len(forms) == 1 and 0 not in forms:
            doubt = "every row was read as a polygon, but fits a box with keypoints too; for those, set kpt_shape"
            checker.report(self.sources[0], doubt)
        uses = Counter(texts)
        for text in (text for text, count in uses.items() if count > 1):
            checker.report(text.path, "is the label file of several images")
        if all(source.is_dir() for source in self.sources):  # a list may well name only some of a folder's images
            for home in dict.fromkeys(h for images, h in homes.items() if h and h.path in _own_places(images.path)):
                for name in home.having(TXT):
                    if File(home, name) not in uses and looks_like_rows(home.path / name):
                        checker.report(home.path / name, "left out, as its image was not found")
        return checker.labels()

    def _images(self, disk: Disk, source: Path, checker: Checker) -> list[File]:
        if source.is_dir():
            folders = disk.walk(source) if self.deep else [disk.folder(source)]
            return [File(folder, name) for folder in folders for name in folder.having(SUFFIXES)]
        disk.folder(source.parent)  # the result depends on it
        lines = [line for line in read_lines(source) if line]
        files = locate_images(disk, lines, list(dict.fromkeys([source.parent, self.top])), source)
        for line, file in zip(lines, files, strict=True):
            if file is None:
                checker.report(source, f"left out {line}, as that image was not found")
        return [file for file in files if file]


def label_folder(disk: Disk, images: Folder) -> Folder | None:
    """Where the text files of a folder of images are."""
    path, places = images.path, _own_places(images.path)
    if path.parent.name.lower() == "images":  # one labels/ for images/train and images/val
        places.append(path.parent.with_name("labels"))
    elif not disk.folder(path.parent).child("images"):  # else labels/ is for those, and these are previews or the like
        places.append(path.parent / "labels")
    stems = images.by_stem(SUFFIXES).keys() | images.having(SUFFIXES)
    return next((disk.folder(place) for place in places if stems & disk.folder(place).by_stem(TXT).keys()), None)


def _own_places(images: Path) -> list[Path]:
    """Folders whose label files would be for these images alone."""
    trees = [above for above in (images, *images.parents) if above.name.lower() in ("images", "jpegimages", "img")]
    mirrors = [
        tree.with_name(name) / images.relative_to(tree)
        for tree in trees[:1]
        for name in ("labels", "Labels", "annotations")
    ]
    return [*mirrors, images, images / "labels", images.parent / "labels" / images.name]


def looks_like_rows(path: Path) -> bool:
    """Whether a text file begins as labels do, and so is no README or list."""
    try:
        with path.open("rb") as file:
            words = file.readline(200).split()
    except OSError:
        return False
    return len(words) >= 5 and words[1].replace(b".", b"").isdigit()


def _box(words: list[str], classes: tuple[str, ...], keypoint_columns: int) -> Box:
    label, *values = map(_number, words)
    if keypoint_columns and len(values) == 4 + keypoint_columns:
        values = values[:4]
    if len(values) == 5:
        raise ValueError(f"6 columns are a prediction with its score, not a label. {ROW}")
    if len(values) < 4 or len(values) % 2:
        remedy = " For keypoints, set kpt_shape in data.yaml." if len(values) > 5 else ""
        raise ValueError(f"{len(words)} columns are neither a box nor a polygon. {ROW}{remedy}")
    if not label.is_integer() or label < 0:
        raise ValueError(f"the class {words[0]} is not a whole number from 0. {ROW}")
    if classes and (label >= len(classes) or not classes[int(label)]):
        raise ValueError(
            f"class {int(label)} has no name among {abridge(filter(None, classes))}. Classes count from 0."
        )
    if min(values) < FRACTIONS[0] or max(values) > FRACTIONS[1]:
        raise ValueError(f"{max(values, key=abs):g} is not a fraction from 0 to 1; is it in pixels? {ROW}")
    name = classes[int(label)] if classes else str(int(label))
    if len(values) > 4:
        return Box(name, (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])))
    x, y, width, height = values
    return Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))


def _could_be_keypoints(words: list[str]) -> bool:
    x, y, width, height, *points = map(float, words[1:])
    inside = (
        abs(a - x) <= width / 2 and abs(b - y) <= height / 2 for a, b in zip(points[::2], points[1::2], strict=True)
    )
    return bool(points) and all(inside)


def _number(word: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        remedy = "Use spaces between numbers, and a point for decimals." if "," in word else ROW
        raise ValueError(f"{word[:40]!r} is not a number. {remedy}")
    return value
