"""Read Pascal VOC labels: an XML file for each image, with or without the split lists of `ImageSets/Main/`."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from runner import InputError
from runner.data.formats.files import Disk, File, Folder, read_lines, stem
from runner.data.formats.splits import Layout, Subset, name_subsets
from runner.data.formats.validate import LabelChecker
from runner.data.images import SUFFIXES
from runner.data.labels import Box, Labels
from runner.errors import abridge

XML = (".xml",)
LABEL_FOLDERS = ("annotations", "annotation", "annots", "labels", "xml", "xmls")
IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img", "pngimages")
FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


@dataclass(frozen=True)
class Annotation:
    """The contents of one XML file. Corners are kept as written, with no shift for VOC's counting from 1."""

    filename: str
    size: tuple[float, float] | None
    boxes: tuple[Box, ...]


def read_annotation(path: Path) -> Annotation:
    """Parse the VOC XML file at `path`. A malformed file, or another kind of XML, raises `InputError`."""
    try:
        root = ElementTree.parse(path).getroot()
    except DefusedXmlException as error:
        raise InputError(f"{path} declares XML entities, which are not expanded. Write their text out.") from error
    except (OSError, ParseError, ValueError, LookupError) as error:  # the last two: an unsupported encoding
        raise InputError(f"Cannot read {path} as XML: {error}. Repair it, or export it again as UTF-8.") from error
    assert root is not None
    if root.tag != "annotation":
        kind = "CVAT's own XML" if root.tag == "annotations" else "not Pascal VOC"
        raise InputError(f"{path} is {kind}: its root is <{root.tag}>, not <annotation>. Export it as Pascal VOC.")
    objects = root.findall("object")
    if _count_boxes(root) > sum(map(_count_boxes, objects)):
        raise InputError(f"{path} has a box outside any <object> of <annotation>. Export it as Pascal VOC.")
    if any(len(element.findall("bndbox")) > 1 or element.find("object") is not None for element in objects):
        raise InputError(f"{path} has an <object> with several boxes. Give each box an <object> of its own.")
    width, height = (_number(_text(root, f"size/{side}")) for side in ("width", "height"))
    return Annotation(
        filename=_text(root, "filename").replace("\\", "/").rpartition("/")[2],
        size=(width, height) if width and height else None,
        boxes=tuple(_box(element, f"{path}, object {number}") for number, element in enumerate(objects, 1)),
    )


@dataclass(frozen=True)
class VocSubset:
    """The XML files of one folder, or those of them that a split list names, with the folder of their images."""

    top: Path
    annotations: Path  # the folder of XML files
    images: Path  # the folder of images
    split_list: Path | None = None  # such as ImageSets/Main/train.txt

    def read(self, disk: Disk) -> Labels:
        """Parse each XML file and check it against its image. Folders are listed through `disk`."""
        checker = LabelChecker(self.top, self.split_list or self.annotations)
        # An image folder that also holds the labels may hold other subsets as well.
        images_by_key = _index(disk, self.images, SUFFIXES, recursive=not self.annotations.is_relative_to(self.images))
        for key, xml in self._listed(disk, checker, self.split_list) if self.split_list else self._all(disk):
            annotation = read_annotation(xml.path)
            # <filename> goes stale when a pair of files is renamed, so it counts only if it agrees or is all there is.
            agreeing = key + PurePosixPath(annotation.filename).suffix
            image = images_by_key.get(agreeing) or images_by_key.get(key) or images_by_key.get(annotation.filename)
            if image is None:
                checker.report(xml.path, f"left out, as its image is not in {checker.name(self.images)}")
            else:
                checker.add(image, annotation.boxes, xml.path, annotation.size)
        if self.split_list is None and self.images == self.annotations:
            unlabelled = sorted({file.name for file in images_by_key.values() if not checker.has_seen(file)})
            if unlabelled:
                checker.report(self.images, f"left out {abridge(unlabelled)}, for which there is no XML file")
        return checker.labels()

    def _all(self, disk: Disk) -> Iterator[tuple[str, File]]:
        """Yield each XML file of the folder, with the key under which its image is looked up."""
        folder = disk.folder(self.annotations)
        return ((stem(name), File(folder, name)) for name in folder.files_ending(XML))

    def _listed(self, disk: Disk, checker: LabelChecker, split_list: Path) -> Iterator[tuple[str, File]]:
        """Like `_all`, for the files that `split_list` names. Missing and repeated ones are reported."""
        files, seen = _index(disk, self.annotations, XML, recursive=True), set()
        for line in filter(None, read_lines(disk.watch(split_list))):
            entry = line.replace("\\", "/")
            last = entry.rpartition("/")[2]
            stems = [stem(entry), stem(last)] if entry.lower().endswith(SUFFIXES) else []
            xml = next((files[key] for key in (entry, last, *stems) if key in files), None)
            if xml is None:
                checker.report(split_list, f"left out {entry}, which has no file in {self.annotations.name}")
            elif xml in seen:
                checker.report(split_list, f"left out a repeat of {entry}")
            else:
                seen.add(xml)
                yield stem(xml.path.relative_to(self.annotations).as_posix()), xml


def find_voc(disk: Disk, top: Path, folders: list[Folder]) -> Layout | None:
    """Find the Pascal VOC subsets below `top`, or return None if there are none.

    `folders` is the result of `disk.walk(top)`. Each split list is a subset. Where there are no lists, each folder of
    XML files is one.
    """
    subsets: list[tuple[Path, Subset]] = []
    listed: list[Path] = []
    for folder in folders:
        if any(folder.path.is_relative_to(path) for path in listed):
            continue
        is_labels = folder.path != top and folder.path.name.lower() in LABEL_FOLDERS
        split_lists = _split_lists(disk, folder.path.parent) if is_labels else []
        if split_lists and any(map(_holds_voc, disk.walk(folder.path))):
            listed.append(folder.path)
            images = _image_folder(disk, top, folder, folders)
            base = folder.path.parent
            subsets += [(base / path.stem, VocSubset(top, folder.path, images, path)) for path in split_lists]
        elif _holds_voc(folder):
            subsets.append((folder.path, VocSubset(top, folder.path, _image_folder(disk, top, folder, folders))))
    return Layout("voc", top, name_subsets(top, subsets)) if subsets else None


def _holds_voc(folder: Folder) -> bool:
    for name in folder.files_ending(XML)[:5]:
        try:
            if ElementTree.fromstring((folder.path / name).read_bytes()).tag == "annotation":
                return True
        except (OSError, ParseError, ValueError, LookupError):  # reading it as a label file will say what is wrong
            if folder.path.name.lower() in LABEL_FOLDERS or stem(name) in folder.by_stem(SUFFIXES):
                return True
    return False


def _split_lists(disk: Disk, base: Path) -> list[Path]:
    """The text files in `base/ImageSets/Main` that list a subset's images."""
    sets = disk.folder(base).child("imagesets")
    if sets is None:
        return []
    folder = disk.folder(disk.folder(sets).child("main") or sets)
    names = folder.by_stem((".txt",))
    lists = []
    for name, file in names.items():
        of_one_class = "_" in name and name.rpartition("_")[2] in names  # cat_train.txt beside train.txt
        if not of_one_class and folder.size(file):
            lists.append(folder.path / file)
    return lists


def _image_folder(disk: Disk, top: Path, labels: Folder, folders: list[Folder]) -> Path:
    """Find the images of a folder of XML files: beside them, in a mirrored folder, or where most stems match."""
    components = labels.path.relative_to(top).parts
    mirrors = [
        image_folder.joinpath(*rest)
        for i, component in enumerate(components)
        if component.lower() in LABEL_FOLDERS
        for rest in (components[i + 1 :], ())
        for name in IMAGE_FOLDERS
        if (image_folder := disk.folder(top.joinpath(*components[:i])).child(name))
    ]
    stems = labels.by_stem(XML).keys()
    if stems & labels.by_stem(SUFFIXES).keys():
        return labels.path
    if existing := [path for path in mirrors if path.is_dir()]:
        return existing[0]
    scores = {folder.path: len(stems & folder.by_stem(SUFFIXES).keys()) for folder in folders}
    near = [path for path, score in scores.items() if score and labels.path.parent in (path, path.parent)]
    most = max(scores[path] for path in near or scores)
    best = [path for path in near or scores if most and scores[path] == most]
    if len(best) > 1:
        raise InputError(
            f"The XML files of {labels.path} fit the images of both {best[0]} and {best[1]}. "
            "Put them beside their images, or in Annotations/ with the images in JPEGImages/."
        )
    return best[0] if best else labels.path


def _index(disk: Disk, base: Path, suffixes: tuple[str, ...], recursive: bool) -> dict[str, File]:
    """Index files by their path from `base` and, where that is unique, by name; each with and without its suffix."""
    folders = disk.walk(base) if recursive else [disk.folder(base)]
    by_path: dict[str, File] = {}
    for folder in folders:
        prefix = "".join(f"{component}/" for component in folder.path.relative_to(base).parts)
        by_path |= {prefix + key: File(folder, name) for key, name in folder.by_stem(suffixes).items()}
        by_path |= {prefix + name: File(folder, name) for name in folder.files_ending(suffixes)}
    names = {key: key.rpartition("/")[2] for key in by_path}
    counts = Counter(names.values())
    return {name: by_path[key] for key, name in names.items() if counts[name] == 1} | by_path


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


def _count_boxes(element: Element) -> int:
    return sum(inner.tag.lower().endswith("bndbox") for inner in element.iter())


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
