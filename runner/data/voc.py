"""Pascal VOC: `Annotations/*.xml`, `JPEGImages/` and the lists of `ImageSets/Main/`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from runner import InputError
from runner.data import images
from runner.data.labels import Box, LabelledImage, Labels
from runner.errors import abridge

LISTS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


@dataclass(frozen=True)
class Annotation:
    """One XML file as it is written. Corners are not shifted by the one pixel of VOC's 1-based counting."""

    filename: str
    size: tuple[float, float] | None
    boxes: tuple[Box, ...]


def read_annotation(path: Path) -> Annotation:
    try:
        root = ElementTree.parse(path).getroot()
    except DefusedXmlException as error:
        raise InputError(f"{path} declares XML entities, which are not expanded. Write their text out.") from error
    except (OSError, ParseError, ValueError, LookupError) as error:  # the last two: encodings that expat lacks
        raise InputError(f"Cannot read {path} as XML: {error}. Repair it, or export it again as UTF-8.") from error
    assert root is not None
    if root.tag != "annotation":
        kind = "CVAT's own XML" if root.tag == "annotations" else "not Pascal VOC"
        raise InputError(f"{path} is {kind}: its root is <{root.tag}>, not <annotation>. Export it as Pascal VOC.")
    objects = root.findall("object")
    if not objects and any(element.tag.lower() == "bndbox" for element in root.iter()):
        raise InputError(f"{path} has a box outside any <object> of <annotation>. Export it as Pascal VOC.")
    width, height = (_number(_text(root, f"size/{side}")) for side in ("width", "height"))
    return Annotation(
        filename=_text(root, "filename"),
        size=(width, height) if width and height else None,
        boxes=tuple(_box(element, f"{path}, object {number}") for number, element in enumerate(objects, 1)),
    )


class VocFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    @staticmethod
    def recognises(root: Path) -> bool:
        return any(path.suffix.lower() == ".xml" for path in (root / "Annotations").glob("*"))

    def labels(self, split: str) -> Labels | None:
        listing = self._listing(split)
        if listing is None:
            return None
        annotations, pictures = self._files("Annotations", (".xml",)), self._files("JPEGImages", images.SUFFIXES)
        found: list[LabelledImage] = []
        problems: list[str] = []
        seen: set[Path] = set()
        for entry in self._entries(listing):
            xml = annotations.get(entry) or annotations.get(Path(entry).stem) or annotations.get(Path(entry).name)
            if xml is None:
                problems.append(f"{self._name(listing)}: left out {entry}, which has no file in Annotations")
            elif xml in seen:
                problems.append(f"{self._name(listing)}: left out a repeat of {entry}")
            else:
                seen.add(xml)
                if image := self._labelled(xml, pictures, problems):
                    found.append(image)
        if problems and not found:
            raise InputError(
                f"No image of {listing} can be used: {abridge(problems, 2)}. "
                "Each line must name a file of Annotations and an image of JPEGImages."
            )
        return Labels.pack(found, problems) if found else None

    def remedy(self, split: str) -> str:
        return f"List its images in {self.root / 'ImageSets' / 'Main' / split}.txt, one name on each line."

    def pixels(self, name: str) -> images.Pixels:
        return images.read_image(self.root / name)

    def _listing(self, split: str) -> Path | None:
        paths = (self.root / "ImageSets" / "Main" / f"{name}.txt" for name in LISTS.get(split, ()))
        return next((path for path in paths if path.is_file()), None)

    @staticmethod
    def _entries(listing: Path) -> Iterator[str]:
        try:
            lines = listing.read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read {listing}: {error}. Save it as UTF-8 text.") from error
        return (line.strip().replace("\\", "/") for line in lines if line.strip())

    def _files(self, folder: str, suffixes: tuple[str, ...]) -> dict[str, Path]:
        """The files below a folder, each under its path from there with and without the suffix."""
        top = self.root / folder
        paths = sorted(path for path in top.rglob("*") if path.suffix.lower() in suffixes)
        named = {path.relative_to(top).as_posix(): path for path in paths}
        return {name.removesuffix(path.suffix): path for name, path in reversed(named.items())} | named

    def _labelled(self, xml: Path, pictures: dict[str, Path], problems: list[str]) -> LabelledImage | None:
        annotation, where = read_annotation(xml), self._name(xml)
        # <filename> is the second choice: it goes stale when a pair of files is renamed.
        stem = xml.relative_to(self.root / "Annotations").with_suffix("").as_posix()
        picture = pictures.get(stem) or pictures.get(annotation.filename)
        if picture is None:
            problems.append(f"{where}: left out, as its image is not in JPEGImages")
            return None
        try:
            width, height = images.image_size(picture)
        except images.UNREADABLE as error:
            problems.append(f"{self._name(picture)}: left out, as it cannot be read ({error})")
            return None
        if annotation.size and annotation.size != (width, height):
            stated = "x".join(f"{side:g}" for side in annotation.size)
            problems.append(f"{where}: states {stated} for an image of {width}x{height}; its boxes were not rescaled")
        boxes = []
        for box in annotation.boxes:
            left, top, right, bottom = box.corners
            left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
            if left < right and top < bottom:
                boxes.append(box._replace(corners=(left, top, right, bottom)))
            else:
                corners = ", ".join(f"{value:g}" for value in box.corners)
                problems.append(f"{where}: left out the {box.name} box ({corners}), which has no area in the image")
        return LabelledImage(self._name(picture), picture.stat().st_size, boxes, (width, height))

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()


def _box(element: Element, where: str) -> Box:
    name = _text(element, "name")
    if not name:
        raise InputError(f"{where} has no <name>. Give it its class.")
    difficult = _text(element, "difficult")
    if difficult.lower() not in FLAGS:
        raise InputError(f"{where} has <difficult> {difficult!r}. Write 0 or 1.")
    corners = []
    for tag in ("xmin", "ymin", "xmax", "ymax"):
        text = _text(element, f"bndbox/{tag}")
        if (value := _number(text)) is None:
            fault = f"<{tag}> {text!r}" if text else f"no <{tag}> in a <bndbox>"
            raise InputError(f"{where} ({name}) has {fault}. Write a number of pixels there, such as 12 or 12.5.")
        corners.append(value)
    left, top, right, bottom = corners
    return Box(name, (left, top, right, bottom), FLAGS[difficult.lower()])


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
