"""Read and write COCO JSON. Each subset is one file, which lies beside its images or in `annotations/`."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner import InputError
from runner.data.formats.coco_fields import attributes_of, with_fields
from runner.data.formats.documents import as_number, as_size, beginning, contains, read_json
from runner.data.formats.files import Disk, Folder
from runner.data.formats.foreign import foreign_format, refuse_if_foreign
from runner.data.formats.listed import GENERIC_WORDS, MAX_INSPECTED, ImageEntry, ListedSubset, listed_layout
from runner.data.formats.splits import Layout
from runner.data.formats.validate import UnlabelledError
from runner.data.labels import Box, Labels
from runner.data.outlines import turned_rectangle
from runner.errors import abridge

OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")  # beside COCO's instances_*
FLAGS = {"0": False, "false": False, "none": False, "": False, "1": True, "true": True}
AREA_SLACK = 2  # pixels; a mask's pixels may reach this far past a box of fractional corners

_USUAL_NAME = re.compile(r".*/(instances_.*|_annotations\.coco)|annotations/(train|val|valid|test)")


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
    attributes: defaultdict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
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
            if own := attributes_of(annotation):
                attributes[image][len(entries[image].boxes)] = own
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
    problems += _odd_areas(list(entries.values()))
    entries |= with_fields(entries, attributes)
    return CocoFile(list(entries.values()), dict(sorted(ids.items(), key=lambda item: item[1])), problems)


@dataclass(frozen=True)
class CocoSubset(ListedSubset):
    """The subset that one COCO JSON file describes."""

    def read(self, disk: Disk) -> Labels:
        """Parse the file and check it against its images, found through `disk`. COCO's own ids are kept."""
        document = read_coco_file(disk.watch(self.file))
        labels, kept = self.checked(disk, document.images, document.problems)
        return replace(labels, image_ids=np.array([entry.id for entry in kept]), category_ids=document.category_ids)


def find_coco(disk: Disk, top: Path, folders: list[Folder]) -> Layout | None:
    """Find the COCO subsets below `top`, or return None if there are none.

    `folders` is the result of `disk.walk(top)`. Beside `instances_*.json`, the files of COCO's other tasks are skipped.
    """
    files: list[Path] = []
    for folder in folders:
        names = folder.files_ending((".json",))
        if any(name.startswith("instances_") for name in names):
            names = [name for name in names if not name.startswith(OTHER_TASKS)]
        names.sort(key=lambda name: not GENERIC_WORDS.search(name.lower()))
        files += sorted(folder.path / name for name in names[:MAX_INSPECTED] if _looks_like_coco(folder.path / name))
    return coco_layout(top, files, folders) if files else None


def coco_layout(top: Path, files: list[Path], folders: list[Folder]) -> Layout:
    """Make a subset of each JSON file in `files`, named by its path from the data set's folder `top`.

    If a file's images are in no usual place, they are searched for in `folders`.
    """
    return replace(listed_layout("coco", CocoSubset, top, files, folders), keeps_ids=True)


def may_be_coco(path: Path) -> bool:
    """Whether the JSON file at `path` is worth reading as COCO, if only for the error. Another format's is not."""
    return _has_images(path) or not (foreign_format(path) or contains(path, rb'"shapes"\s*:\s*\['))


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
    # A damaged file of a usual name is not passed over.
    is_usual = _USUAL_NAME.fullmatch(f"{path.parent.name}/{path.stem}".lower())
    return bool(is_usual and not beginning(path).lstrip().startswith("[")) or _has_images(path)


def _has_images(path: Path) -> bool:
    return contains(path, rb'"images"\s*:\s*\[\s*\{', rb'"file_name"')


def _load(path: Path) -> dict[str, Any]:
    content = read_json(path, _without_masks)
    if not isinstance(content, dict) or "images" not in content:
        refuse_if_foreign(path)
        raise InputError(f"{path} is not COCO JSON, which has images, annotations and categories. Export it as COCO.")
    return content


def _without_masks(record: dict[str, Any]) -> dict[str, Any]:
    """Drop an annotation's mask while the JSON is parsed, since masks would take most of the memory."""
    if record.get("segmentation") and has_size(record.get("bbox")):
        record["segmentation"] = True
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
        own = key if isinstance(raw_id, str) or not re.fullmatch(r"-?\d{1,18}", key) else int(key)
        entries[key] = ImageEntry(own, name, as_size(image.get("width"), image.get("height")), [])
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
    written, outline = annotation.get("bbox"), annotation.get("segmentation")
    if not has_size(written):
        written = segmentation_bounds(outline) or written
    four = written if isinstance(written, list) and len(written) == 4 else []
    if len(values := [n for value in four if (n := as_number(value)) is not None]) != 4:
        raise ValueError(f"the bbox {str(written)[:80]}, not [x, y, width, height]" if written else "no bbox")
    crowd = FLAGS.get(_key(annotation.get("iscrowd")).lower())
    if crowd is None:
        raise ValueError(f"iscrowd {annotation['iscrowd']!r}, not 0 or 1")
    x, y, width, height = values
    corners, area = (x, y, x + width, y + height), as_number(annotation.get("area"))
    # CVAT writes a turned rectangle as it was before the turn. The box of a mask is its bounds already.
    if not outline and isinstance(attributes := annotation.get("attributes"), dict):
        corners = turned_rectangle(corners, as_number(attributes.get("rotation")) or 0)
    is_stated = area is not None and (area != 0 or has_size(annotation.get("bbox")))
    return Box(name, corners, crowd=crowd, area=abs(area or 0) if is_stated else None)


def has_size(bbox: Any) -> bool:
    """Whether `bbox` is written at all. Some tools write zeros, or nothing, beside a mask."""
    return bool(bbox) and not (isinstance(bbox, list) and len(bbox) == 4 and not any(map(as_number, bbox[2:])))


def segmentation_bounds(segmentation: Any) -> list[float]:
    """The [x, y, width, height] around the polygons or the run-length mask `segmentation`, or else an empty list."""
    try:
        if isinstance(segmentation, dict):
            return _mask_bounds(segmentation["counts"], *segmentation["size"])
        points = np.concatenate([np.array(polygon, float).ravel() for polygon in segmentation]).reshape(-1, 2)
        return [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]
    except (KeyError, TypeError, ValueError, OverflowError):
        return []


def _mask_bounds(counts: list[int] | str, height: int, width: int) -> list[float]:
    from hotcoco import mask

    if min(height, width) < 1 or (isinstance(counts, list) and (min(counts) < 0 or sum(counts) != height * width)):
        raise ValueError("the runs do not fill the mask")
    return [float(value) for value in mask.toBbox({"counts": counts, "size": [height, width]})]


def _odd_areas(entries: list[ImageEntry]) -> list[str]:
    """An area decides only whether an object counts as small, medium or large. It is kept, as pycocotools keeps it."""
    too_large = too_small = 0
    for box in (box for entry in entries for box in entry.boxes if box.area is not None):
        assert box.area is not None
        width, height = abs(box.corners[2] - box.corners[0]), abs(box.corners[3] - box.corners[1])
        too_large += box.area > (width + AREA_SLACK) * (height + AREA_SLACK)
        too_small += box.area <= min(1, width * height / 100) and width * height > 0
    outcome = "they are kept, so the scores by object size are wrong"
    found = {"exceed their boxes, which no mask can": too_large, "are a pixel or less, unlike their boxes": too_small}
    return [f"{count} area(s) {how}; {outcome}" for how, count in found.items() if count]


def _key(raw_id: Any) -> str:
    """Normalize an id, so that 7, 7.0 and "7" are the same."""
    return str(int(raw_id) if isinstance(raw_id, float) and raw_id.is_integer() else raw_id)
