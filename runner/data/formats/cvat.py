"""Read "CVAT for images": one XML file with an `<image>` for each image, and its shapes inside that."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from runner import InputError
from runner.data.formats.documents import Element, as_points, as_size, beginning, numbers, read_xml
from runner.data.formats.files import Folder
from runner.data.formats.listed import ImageEntry, ListedSubset, listed_layout
from runner.data.formats.splits import Layout
from runner.data.labels import Box, Corners
from runner.data.outlines import around, turned_ellipse, turned_rectangle

NO_OBJECTS = ("tag",)  # a label of the whole image


@dataclass(frozen=True)
class CvatSubset(ListedSubset):
    """The images of one of CVAT's files, or those of the subset `part` of a project."""

    def parse(self) -> tuple[list[ImageEntry], list[str]]:
        """Take the bounds of each box, polygon, ellipse and mask. Other shapes are counted, and left out."""
        entries, left_out = list[ImageEntry](), Counter[str]()
        for number, image in enumerate(_images(self.file), 1):
            if self.part is not None and image.get("subset", "") != self.part:
                continue
            if not (name := image.get("name")):
                raise InputError(f"{self.file}: image {number} has no name. Export the labels again.")
            entries.append(ImageEntry(number, name, as_size(image.get("width"), image.get("height")), []))
            for shape in image:
                try:
                    if corners := _bounds(shape):
                        entries[-1].boxes.append(Box(_label(shape), corners))
                    elif shape.tag not in NO_OBJECTS:
                        left_out[str(shape.tag)] += 1
                except ValueError as error:
                    raise InputError(f"{self.file}: a <{shape.tag!s}> of {name} has {error}. Correct it.") from None
        return entries, [f"left out {count} <{kind}> shape(s), which are no boxes" for kind, count in left_out.items()]


def cvat_layout(top: Path, files: list[Path], folders: list[Folder]) -> Layout:
    """Make a subset of each of `files` below `top`, or of each subset that it names. `folders` hold images."""
    return listed_layout("cvat", CvatSubset, top, files, folders, _parts)


def is_cvat(path: Path) -> bool:
    """Whether the root of the XML file at `path` is CVAT's."""
    root = re.search(r"<(?![?!])([\w:.-]+)", beginning(path))
    return root is not None and root[1] == "annotations"


def _parts(path: Path) -> list[str]:
    parts = list(dict.fromkeys(image.get("subset", "") for image in _images(path)))
    return parts if any(parts) else []


def _images(path: Path) -> list[Element]:
    root = read_xml(path)
    if root.find("track") is not None:
        raise InputError(f'{path} is in the format "CVAT for video", which is not read. Export "CVAT for images".')
    return root.findall("image")


def _label(shape: Element) -> str:
    if not (label := shape.get("label", "").strip()):
        raise ValueError("no label")
    return label


def _bounds(shape: Element) -> Corners | None:
    """A box or an ellipse is written as it was before its rotation, which is clockwise about its centre."""
    (degrees,) = numbers(shape, "rotation") if shape.get("rotation") else (0.0,)
    if shape.tag == "box":
        left, top, right, bottom = numbers(shape, "xtl", "ytl", "xbr", "ybr")
        return turned_rectangle((left, top, right, bottom), degrees)
    if shape.tag == "ellipse":
        return turned_ellipse(numbers(shape, "cx", "cy"), numbers(shape, "rx", "ry"), degrees)
    if shape.tag == "polygon":
        return around(as_points([point.split(",") for point in shape.get("points", "").split(";") if point.strip()]))
    if shape.tag == "mask":
        left, top, width, height = numbers(shape, "left", "top", "width", "height")
        return left, top, left + width, top + height
    return None
