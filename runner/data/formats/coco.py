"""Read and write COCO JSON. Each subset is one file, which lies beside its images or in `annotations/`."""

import json
import math
import mmap
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner import InputError
from runner.data.formats.files import Disk, File, Folder, locate_images, raise_if_passing, stem
from runner.data.formats.splits import Layout, Subset, name_subsets
from runner.data.formats.validate import LabelChecker, UnlabelledError
from runner.data.images import SUFFIXES
from runner.data.labels import Box, Labels
from runner.errors import abridge

MAX_BYTES = 4 * 10**9
MAX_JSON_FILES = 50  # that are inspected in one folder; where there are more, each describes a single image
MAX_FALLBACK_FOLDERS = 50  # that are searched if the images are in none of the usual places
OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")  # beside COCO's instances_*
FLAGS = {"0": False, "false": False, "none": False, "": False, "1": True, "true": True}
_GENERIC_WORDS = re.compile(
    r"(?<![a-z])(instances|annotations?|coco|result|labels?|(person_)?keypoints|image_info)(?![a-z])"
)

_USUAL_NAME = re.compile(r".*/(instances_.*|_annotations\.coco)|annotations/(train|val|valid|test)")


class ImageEntry(NamedTuple):
    """One image of a COCO file, with the boxes of its annotations."""

    id: int | str
    file_name: str
    size: tuple[float, float] | None  # width and height, if the file states them
    boxes: list[Box]


class CocoFile(NamedTuple):
    """The contents of one COCO file, not yet checked against the images."""

    images: list[ImageEntry]
    category_ids: dict[str, int]
    problems: list[str]


def read_coco_file(path: Path) -> CocoFile:
    """Parse the COCO JSON file at `path`, without opening any image.

    A malformed file raises `InputError`, and one without annotations `UnlabelledError`.
    """
    content = _load(path)
    entries = _entries(_records(content, "images", path), path)
    annotations = _records(content, "annotations", path) if content.get("annotations") is not None else []
    if not annotations:
        raise UnlabelledError(
            f"{path} lists {len(entries)} image(s) and no annotations, so it can be neither trained on nor scored. "
            "Give a file with labels; `runner predict` takes unlabelled images."
        )
    names = _categories(_records(content, "categories", path), path)
    uses: Counter[str] = Counter()
    orphans: defaultdict[str, int] = defaultdict(int)
    for number, annotation in enumerate(annotations, 1):
        try:
            category, image = _key(annotation["category_id"]), _key(annotation["image_id"])
            if category not in names:
                raise ValueError(f"the category_id {category}, which is not among the categories")
            box = _box(annotation, names[category])
        except (KeyError, ValueError) as error:
            problem = f"no {error}" if isinstance(error, KeyError) else error
            which = f"annotation {number} (id {annotation.get('id')})"
            raise InputError(f"{path}: {which} has {problem}. Correct it, or export the boxes as COCO again.") from None
        uses[category] += 1
        if image in entries:
            entries[image].boxes.append(box)
        else:
            orphans[image] += 1
    problems = [
        f"left out {n} annotation(s) of image id {i}, which is not among the images" for i, n in orphans.items()
    ]
    # Roboflow's unused parent category may share its name with a real one.
    ids = {names[key]: int(key) for key in sorted(names, key=uses.__getitem__)}
    if merged := sorted({names[key] for key in uses if ids[names[key]] != int(key)}):
        problems.append(f"several categories are named {abridge(merged)}; they are read as one class")
    return CocoFile(list(entries.values()), dict(sorted(ids.items(), key=lambda item: item[1])), problems)


@dataclass(frozen=True)
class CocoSubset:
    """The subset that one COCO JSON file describes."""

    top: Path
    file: Path
    usual_folders: tuple[Path, ...]  # where its images may be, in order of preference
    fallback_folders: tuple[Path, ...]  # other folders with images, searched if those have none of them

    def read(self, disk: Disk) -> Labels:
        """Parse the file and check it against its images, found through `disk`. COCO's own ids are kept."""
        document, checker = read_coco_file(disk.watch(self.file)), LabelChecker(self.top, self.file)
        for problem in document.problems:
            checker.report(self.file, problem)
        ids = []
        for entry, file in zip(document.images, self._images(disk, document, checker), strict=True):
            if file is None:
                checker.report(self.file, f"left out {entry.file_name}, as that image was not found")
            elif checker.add(file, entry.boxes, self.file, entry.size):
                ids.append(entry.id)
        return replace(checker.labels(), image_ids=np.array(ids), category_ids=document.category_ids)

    def _images(self, disk: Disk, document: CocoFile, checker: LabelChecker) -> list[File | None]:
        written = [entry.file_name for entry in document.images]
        if any(files := locate_images(disk, written, self.usual_folders, self.file)) or not written:
            return files
        files = locate_images(disk, written, self.fallback_folders, self.file, ranked=False)
        if (found := next(filter(None, files), None)) is None:
            boxes = sum(len(entry.boxes) for entry in document.images)
            raise UnlabelledError(
                f"{self.file} has {boxes} boxes in {len(written)} images, but none of these was found, "
                f"such as {written[0]}. Put them beside it, or in images/."
            )
        checker.report(
            self.file, f"its images are in no usual place, so those in {checker.name(found.folder.path)} are used"
        )
        return files


def find_coco(disk: Disk, top: Path, folders: list[Folder]) -> Layout | None:
    """Find the COCO subsets below `top`, or return None if there are none.

    `folders` is the result of `disk.walk(top)`. Beside `instances_*.json`, the files of COCO's other tasks are skipped.
    """
    files: list[Path] = []
    for folder in folders:
        names = folder.files_ending((".json",))
        if any(name.startswith("instances_") for name in names):
            names = [name for name in names if not name.startswith(OTHER_TASKS)]
        names.sort(key=lambda name: not _GENERIC_WORDS.search(name.lower()))
        files += sorted(folder.path / name for name in names[:MAX_JSON_FILES] if _looks_like_coco(folder.path / name))
    return coco_layout(top, files, folders) if files else None


def coco_layout(top: Path, files: list[Path], folders: list[Folder]) -> Layout:
    """Make a subset of each JSON file in `files`, named by its path from the data set's folder `top`.

    If a file's images are in no usual place, they are searched for in `folders`.
    """
    image_folders = [folder.path for folder in folders if folder.files_ending(SUFFIXES)]
    subsets: list[tuple[Path, Subset]] = []
    for file in files:
        name = _GENERIC_WORDS.sub("", stem(file.name)).strip("_-. ")
        parents = [file.parent, *([file.parent.parent] if file.parent != top else [])]
        own = name or file.parent.name
        # A folder that is named after the subset comes before one that all subsets might share.
        below = [f"{own}/images", f"{own}/data", f"images/{own}", own] if name else []
        usual_folders = [parent / relative for relative in below for parent in parents]
        usual_folders += [file.parent / relative for relative in ("", "images", "data", "JPEGImages")]
        usual_folders += [
            parent / relative for parent in parents[1:] for relative in (f"images/{own}", "images", "JPEGImages", "")
        ]
        fallback_folders = tuple(path for path in image_folders if path not in usual_folders)[:MAX_FALLBACK_FOLDERS]
        subsets.append(
            (file.parent / name, CocoSubset(top, file, tuple(dict.fromkeys(usual_folders)), fallback_folders))
        )
    return Layout("coco", top, name_subsets(top, subsets))


def as_coco(labels: Labels) -> dict[str, Any]:
    """Convert `labels` to the contents of a COCO JSON file.

    COCO has no `difficult` flag, so such a box becomes a crowd region, as it does in the COCO scores.
    """
    image_ids = labels.image_ids.tolist()
    corners = labels.corners.astype(np.float64)
    columns = zip(
        np.repeat(labels.image_ids, np.diff(labels.starts)).tolist(),
        labels.class_ids.tolist(),
        np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1).tolist(),
        labels.areas.tolist(),
        (labels.crowd | labels.difficult).tolist(),
        strict=True,
    )
    return {
        "info": {},  # pycocotools copies this into results, and fails without it
        "licenses": [],
        "images": [
            {"id": image_id, "file_name": name, "width": width, "height": height}
            for image_id, name, (width, height) in zip(
                image_ids, labels.names.tolist(), labels.sizes.tolist(), strict=True
            )
        ],
        "annotations": [
            {
                "id": number,  # from 1: pycocotools takes a match to 0 for no match
                "image_id": image_id,
                "category_id": labels.category_ids[labels.classes[class_id]],
                "bbox": box,
                "area": area,
                "iscrowd": int(crowd),
            }
            for number, (image_id, class_id, box, area, crowd) in enumerate(columns, 1)
        ],
        "categories": [{"id": number, "name": name} for name, number in labels.category_ids.items()],
    }


def _looks_like_coco(path: Path) -> bool:
    if _USUAL_NAME.fullmatch(f"{path.parent.name}/{path.stem}".lower()):  # so that a damaged one is not passed over
        return True
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return bool(re.search(rb'"images"\s*:\s*\[\s*\{', content)) and content.find(b'"file_name"') >= 0
    except (OSError, ValueError) as error:  # ValueError: an empty file
        raise_if_passing(error, path)
        return False


def _load(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**9} GB. Split it, and join the parts.")
        content = json.loads(path.read_bytes(), object_hook=_without_masks)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}. Repair it, or export it again as UTF-8.") from None
    if not isinstance(content, dict) or "images" not in content:
        raise InputError(f"{path} is not COCO JSON, which has images, annotations and categories. Export it as COCO.")
    return content


def _without_masks(record: dict[str, Any]) -> dict[str, Any]:
    """Drop an annotation's mask while the JSON is parsed, since masks would take most of the memory."""
    if record.get("bbox"):
        record.pop("segmentation", None)
    return record


def _records(content: dict[str, Any], key: str, path: Path) -> list[dict[str, Any]]:
    records = content.get(key)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise InputError(f'{path} has no list of objects under "{key}". Export it as COCO for object detection.')
    return records


def _entries(images: list[dict[str, Any]], path: Path) -> dict[str, ImageEntry]:
    entries: dict[str, ImageEntry] = {}
    for number, image in enumerate(images, 1):
        raw_id, name = image.get("id"), image.get("file_name")
        if not isinstance(raw_id, int | float | str) or not isinstance(name, str) or not name:
            raise InputError(f"{path}: image {number} lacks its id or its file_name. Give it both.")
        key = _key(raw_id)
        if key in entries:
            raise InputError(f"{path} gives the id {key} to both {entries[key].file_name} and {name}. Change one.")
        width, height = _number(image.get("width")), _number(image.get("height"))
        own = key if isinstance(raw_id, str) or not re.fullmatch(r"-?\d{1,18}", key) else int(key)
        entries[key] = ImageEntry(own, name, (width, height) if width and height else None, [])
    return entries


def _categories(categories: list[dict[str, Any]], path: Path) -> dict[str, str]:
    """The category names by id."""
    names: dict[str, str] = {}
    for number, category in enumerate(categories, 1):
        key, name = _key(category.get("id")), category.get("name")
        if not re.fullmatch(r"0|-?[1-9]\d{0,17}", key) or not isinstance(name, str | int) or not str(name).strip():
            raise InputError(f"{path}: category {number} lacks a whole-number id or a name. Give it both.")
        if names.setdefault(key, str(name).strip()) != str(name).strip():
            raise InputError(f"{path} gives the category id {key} to both {names[key]} and {name}. Change one.")
    return names


def _box(annotation: dict[str, Any], name: str) -> Box:
    written = annotation.get("bbox") or _polygon_bounds(annotation.get("segmentation"))
    values = [n for value in written if (n := _number(value)) is not None] if isinstance(written, list) else []
    if len(values) != 4 or len(written) != 4:
        raise ValueError(f"the bbox {str(written)[:80]}, not [x, y, width, height]" if written else "no bbox")
    crowd = FLAGS.get(_key(annotation.get("iscrowd")).lower())
    if crowd is None:
        raise ValueError(f"iscrowd {annotation['iscrowd']!r}, not 0 or 1")
    x, y, width, height = values
    return Box(name, (x, y, x + width, y + height), crowd=crowd, area=_number(annotation.get("area")))


def _polygon_bounds(polygons: Any) -> list[float]:
    """The [x, y, width, height] around a segmentation's polygons, or an empty list if it has none."""
    try:
        points = np.concatenate([np.array(polygon, float).reshape(-1, 2) for polygon in polygons])
        return [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]
    except (TypeError, ValueError):  # none, or a run-length mask
        return []


def _key(raw_id: Any) -> str:
    """Normalize an id, so that 7, 7.0 and "7" are the same."""
    return str(int(raw_id) if isinstance(raw_id, float) and raw_id.is_integer() else raw_id)


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
