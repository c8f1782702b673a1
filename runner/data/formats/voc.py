"""Read Pascal VOC labels: an XML file for each image, with or without the split lists of `ImageSets/Main/`."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from runner import InputError
from runner.data.formats.documents import Element, as_number, as_size, beginning, read_xml
from runner.data.formats.files import Disk, File, Folder, raise_if_passing, read_lines, stem
from runner.data.formats.foreign import refuse_if_foreign
from runner.data.formats.splits import Layout, Subset, name_subsets
from runner.data.formats.validate import LabelChecker
from runner.data.images import SUFFIXES
from runner.data.labels import Box, Labels
from runner.data.outlines import turned_rectangle
from runner.errors import abridge

XML = (".xml",)
LABEL_FOLDERS = ("annotations", "annotation", "annots", "labels", "xml", "xmls")
IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img", "pngimages")
FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
_CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")  # after a name in a class's list


@dataclass(frozen=True)
class Annotation:
    """The contents of one XML file. Corners are kept as written, with no shift for VOC's counting from 1."""

    filename: str
    size: tuple[float, float] | None
    boxes: tuple[Box, ...]
    problems: tuple[str, ...] = ()


def read_annotation(path: Path) -> Annotation:
    """Parse the VOC XML file at `path`. A malformed file, or another kind of XML, raises `InputError`."""
    root = read_xml(path)
    if root.tag != "annotation" or root.find("object/polygon/pt") is not None:
        refuse_if_foreign(path)
    if root.tag != "annotation":
        raise InputError(
            f"{path} is not Pascal VOC: its root is <{root.tag!s}>, not <annotation>. Export it as Pascal VOC."
        )
    objects = root.findall("object")
    if _count_boxes(root) > sum(map(_count_boxes, objects)):
        raise InputError(f"{path} has a box outside any <object> of <annotation>. Export it as Pascal VOC.")
    if any(len(element.findall("bndbox")) > 1 or element.find("object") is not None for element in objects):
        raise InputError(f"{path} has an <object> with several boxes. Give each box an <object> of its own.")
    return Annotation(
        filename=_text(root, "filename").replace("\\", "/").rpartition("/")[2],
        size=as_size(_text(root, "size/width"), _text(root, "size/height")),
        boxes=tuple(_box(element, f"{path}, object {number}") for number, element in enumerate(objects, 1)),
    )


@dataclass(frozen=True)
class VocSubset:
    """The XML files of one folder, or those of them that a split list names, with the folder of their images."""

    top: Path
    annotations: Path  # the folder of XML files
    images: Path  # the folder of images
    split_lists: tuple[Path, ...] = ()  # such as ImageSets/Main/train.txt; VoTT writes one for each class

    suffixes = XML
    kind = "XML"

    def parse(self, path: Path) -> Annotation | None:
        """Parse the label file at `path`, or return None if it is some other file."""
        return read_annotation(path)

    def read(self, disk: Disk) -> Labels:
        """Parse each label file and check it against its image. Folders are listed through `disk`."""
        checker = LabelChecker(self.top, next(iter(self.split_lists), self.annotations))
        # An image folder that also holds the labels may hold other subsets as well.
        images_by_key = _index(disk, self.images, SUFFIXES, recursive=not self.annotations.is_relative_to(self.images))
        for key, file in self._listed(disk, checker) if self.split_lists else self._all(disk):
            if (annotation := self.parse(file.path)) is None:
                checker.report(file.path, "left out, as it is no label file")
                continue
            # <filename> goes stale when a pair of files is renamed, so it counts only if it agrees or is all there is.
            agreeing = key + PurePosixPath(annotation.filename).suffix
            image = images_by_key.get(agreeing) or images_by_key.get(key) or images_by_key.get(annotation.filename)
            for problem in annotation.problems:
                checker.report(file.path, problem)
            if image is None:
                checker.report(file.path, f"left out, as its image is not in {checker.name(self.images)}")
            else:
                checker.add(image, annotation.boxes, file.path, annotation.size)
        if not self.split_lists and self.images == self.annotations:
            unlabelled = sorted({file.name for file in images_by_key.values() if not checker.has_seen(file)})
            if unlabelled:
                checker.report(self.images, f"left out {abridge(unlabelled)}, for which there is no {self.kind} file")
        return checker.labels()

    def _all(self, disk: Disk) -> Iterator[tuple[str, File]]:
        """Yield each label file of the folder, with the key under which its image is looked up."""
        folder = disk.folder(self.annotations)
        return ((stem(name), File(folder, name)) for name in folder.files_ending(self.suffixes))

    def _listed(self, disk: Disk, checker: LabelChecker) -> Iterator[tuple[str, File]]:
        """Like `_all`, for the files that `split_lists` name. Missing and repeated ones are reported."""
        files, seen = _index(disk, self.annotations, XML, recursive=True), dict[File, Path]()
        for split_list in self.split_lists:
            for line in filter(None, read_lines(disk.watch(split_list))):
                entry = line.replace("\\", "/")
                if (xml := _named(files, entry) or _named(files, _CLASS_FLAG.sub("", entry))) is None:
                    checker.report(split_list, f"left out {entry}, which has no file in {self.annotations.name}")
                elif xml not in seen:
                    seen[xml] = split_list
                    yield stem(xml.path.relative_to(self.annotations).as_posix()), xml
                elif seen[xml] == split_list:
                    checker.report(split_list, f"left out a repeat of {entry}")


def find_voc(disk: Disk, top: Path, folders: list[Folder]) -> Layout | None:
    """Find the Pascal VOC subsets below `top`, or return None if there are none.

    `folders` is the result of `disk.walk(top)`. Each split list is a subset. Where there are no lists, each folder of
    XML files is one.
    """
    subsets: list[tuple[Path, Subset]] = []
    listed: list[Path] = []
    aliases: dict[str, str] = {}
    for folder in folders:
        if any(folder.path.is_relative_to(path) for path in listed):
            continue
        is_labels = folder.path != top and folder.path.name.lower() in LABEL_FOLDERS
        split_lists = _split_lists(disk, folder.path.parent) if is_labels else {}
        if split_lists and any(map(_holds_voc, disk.walk(folder.path))):
            listed.append(folder.path)
            images = image_folder(disk, top, folder, folders)
            base = folder.path.parent
            for name, paths in split_lists.items():
                subsets.append((base / name, VocSubset(top, folder.path, images, tuple(paths))))
                aliases |= {
                    (base / path.stem).relative_to(top).as_posix(): (base / name).relative_to(top).as_posix()
                    for path in paths
                }
        elif _holds_voc(folder):
            subsets.append((folder.path, VocSubset(top, folder.path, image_folder(disk, top, folder, folders))))
    return Layout("voc", top, name_subsets(top, subsets), aliases=aliases) if subsets else None


def _holds_voc(folder: Folder) -> bool:
    for name in folder.files_ending(XML)[:5]:
        try:
            if read_xml(folder.path / name).tag == "annotation":
                return True
        except InputError as error:  # reading it as a label file will say what is wrong
            raise_if_passing(error.__cause__ or error, folder.path / name)
            if folder.path.name.lower() in LABEL_FOLDERS or stem(name) in folder.by_stem(SUFFIXES):
                return True
    return False


def _split_lists(disk: Disk, base: Path) -> dict[str, list[Path]]:
    """The text files in `base/ImageSets/Main` that list each subset's images.

    A class's list, such as cat_train.txt, flags each image of the subset. It counts only where train.txt is missing.
    """
    sets = disk.folder(base).child("imagesets")
    if sets is None:
        return {}
    folder = disk.folder(disk.folder(sets).child("main") or sets)
    names = folder.by_stem((".txt",))
    lists = defaultdict(list)
    for name, file in names.items():
        subset = name.rpartition("_")[2]
        if (subset == name or subset not in names) and folder.size(file):
            is_flagged = _CLASS_FLAG.search(beginning(folder.path / file).strip().partition("\n")[0].strip())
            lists[subset if is_flagged and subset else name].append(folder.path / file)
    return lists


def _named(files: dict[str, File], entry: str) -> File | None:
    """The XML file that a split list's `entry` names, with or without its folders and its image's suffix."""
    last = entry.rpartition("/")[2]
    stems = [stem(entry), stem(last)] if entry.lower().endswith(SUFFIXES) else []
    return next((files[key] for key in (entry, last, *stems) if key in files), None)


def image_folder(disk: Disk, top: Path, labels: Folder, folders: list[Folder], suffixes: tuple[str, ...] = XML) -> Path:
    """Find the images of the files with `suffixes` in the folder `labels`. `folders` is `disk.walk(top)`.

    They lie beside them, in a mirrored folder, or where most stems match.
    """
    components = labels.path.relative_to(top).parts
    mirrors = [
        mirror.joinpath(*rest)
        for i, component in enumerate(components)
        if component.lower() in LABEL_FOLDERS
        for rest in (components[i + 1 :], ())
        for name in IMAGE_FOLDERS
        if (mirror := disk.folder(top.joinpath(*components[:i])).child(name))
    ]
    stems = labels.by_stem(suffixes).keys()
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
            f"The label files of {labels.path} fit the images of both {best[0]} and {best[1]}. "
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
    if element.find("robndbox") is not None and element.find("bndbox") is None:  # roLabelImg's, turned in radians
        x, y, width, height, angle = _numbers(element, "robndbox", ("cx", "cy", "w", "h", "angle"), f"{where} ({name})")
        corners, degrees = (x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle)
    else:
        left, top, right, bottom = _numbers(element, "bndbox", ("xmin", "ymin", "xmax", "ymax"), f"{where} ({name})")
        # CVAT writes a turned rectangle as it was before the turn.
        attributes = {_text(one, "name"): _text(one, "value") for one in element.iterfind("attributes/attribute")}
        corners, degrees = (left, top, right, bottom), as_number(attributes.get("rotation")) or 0
    return Box(name, turned_rectangle(corners, degrees), FLAGS[difficult.lower()])


def _numbers(element: Element, parent: str, tags: tuple[str, ...], where: str) -> list[float]:
    values = []
    for tag in tags:
        text = _text(element, f"{parent}/{tag}")
        if (value := as_number(text)) is None:
            fault = f"<{tag}> {text!r}" if text else f"no <{tag}> in a <{parent}>"
            raise InputError(f"{where} has {fault}. Write a number of pixels there, such as 12 or 12.5.")
        values.append(value)
    return values


def _count_boxes(element: Element) -> int:
    return sum(str(inner.tag).lower().endswith("bndbox") for inner in element.iter())


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
