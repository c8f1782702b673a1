"""Read COCO keypoints JSON, in which each object has a box and named keypoints."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from runner import InputError
from runner.data import images
from runner.data.formats.coco import CocoSubset, coco_layout, has_size, segmentation_bounds
from runner.data.formats.files import Disk, File, locate_images, raise_if_passing, read_text, relative_name
from runner.data.formats.splits import Layout
from runner.data.labels import Corners
from runner.data.outlines import around
from runner.errors import abridge

Id = Annotated[str, BeforeValidator(lambda v: str(int(v)) if isinstance(v, float) and v.is_integer() else v)]
"""An image or category id, normalized so that 7, 7.0 and "7" are the same."""


class _Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, str_strip_whitespace=True)


class _Image(_Record):
    id: Id
    file_name: str = Field(min_length=1)
    width: float | None = None
    height: float | None = None


class _Annotation(_Record):
    image_id: Id
    category_id: Id
    bbox: list[float] | None = None
    keypoints: list[float] | None = None
    iscrowd: bool | None = None
    segmentation: Any = None


class _Category(_Record):
    id: Id
    name: str = Field(min_length=1)
    keypoints: list[str] | None = None
    skeleton: list[tuple[int, int]] | None = None


class _Document(_Record):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class KeypointSchema(NamedTuple):
    """The names of a category's keypoints, and its skeleton as pairs of those names."""

    points: list[str]
    skeleton: list[tuple[str, str]]


class KeypointObject(NamedTuple):
    """One annotated object: its image, category, box and keypoints, in pixels of the upright image."""

    image: str  # its path from the set's folder
    file_bytes: int
    image_size: tuple[int, int]
    category: str
    box: Corners
    points: NDArray[np.float64]  # (the category's points, 3): x, y and 0 (not labelled), 1 (hidden) or 2 (visible)


class KeypointLabels(NamedTuple):
    """The usable objects of one file, the keypoints of each category by name, and the problems found."""

    objects: list[KeypointObject]
    kinds: dict[str, KeypointSchema]
    problems: list[str]


def find_keypoint_layout(root: Path) -> Layout:
    """Find the subsets of the keypoints data set at `root`: one JSON file, or a folder with such files below it."""
    if not root.exists():
        raise InputError(f"data/root {root} does not exist. Give a COCO keypoints set with -m data/root=PATH.")
    top = root if root.is_dir() else root.parent.parent if root.parent.name.lower() == "annotations" else root.parent
    folders = Disk().walk(top)
    files = [root]
    if root.is_dir():
        files = [folder.path / name for folder in folders for name in folder.files_ending((".json",))]
        # COCO's own folder also has instances and captions, which are large.
        files = [file for file in files if "keypoints" in file.name.lower()] or list(filter(_has_keypoints, files))
    if not files:
        raise InputError(f"data/root {root} has no JSON file with keypoints. Export the set as COCO keypoints.")
    return coco_layout(top, files, folders)


def read_poses(subset: CocoSubset) -> KeypointLabels:
    """Parse the file of `subset`, and check it against its images.

    Crowds, objects with no labelled keypoint and objects whose image cannot be used are left out, and noted as
    problems. A malformed file, or one with no usable object, raises `InputError`.
    """
    path, document = subset.file, _document(subset.file)
    kinds = {category.name: _schema(category, path) for category in document.categories if category.keypoints}
    if not kinds:
        raise InputError(f'No category of {path} names its "keypoints". Export the set as COCO keypoints.')
    categories = {category.id: category for category in document.categories}
    problems: list[str] = []
    found, listed = _images(subset, document, problems), {image.id for image in document.images}
    objects, left_out, seen, swapped = [], Counter[str](), set(), 0
    for number, annotation in enumerate(document.annotations, 1):
        try:
            if (category := categories.get(annotation.category_id)) is None:
                raise ValueError(f"the category_id {annotation.category_id}, which is not among the categories")
            points = _points(annotation, category)
            box = _box(annotation, points)
        except ValueError as error:
            raise InputError(f"{path}: annotation {number} has {error}. Correct it, or export the set again.") from None
        if annotation.image_id not in listed:
            left_out["whose image_id is not among the images"] += 1
        elif annotation.iscrowd or not points[:, 2].any():
            left_out["with no labelled keypoint, or of a crowd"] += 1
        elif max(box[2] - box[0], box[3] - box[1]) < 1:
            left_out["whose box has no size"] += 1
        elif (key := (annotation.image_id, category.name, box, points.tobytes())) in seen:
            left_out["that repeat another"] += 1
        elif annotation.image_id in found:
            seen.add(key)
            swapped += min((annotation.bbox or [0])[-2:]) < 0
            file, size = found[annotation.image_id]
            name = relative_name(subset.top, file.path)
            objects.append(KeypointObject(name, file.folder.size(file.name), size, category.name, box, points))
    problems += (f"left out {count} object(s) {why}" for why, count in left_out.items())
    problems += [f"the corners of {swapped} box(es) are swapped, and were put in order"] if swapped else []
    if not objects:
        why = abridge(problems, 2) or "it has no annotations"
        raise InputError(f"No object of {path} can be used: {why}. Each needs its image and a labelled keypoint.")
    return KeypointLabels(objects, kinds, [f"{path.name}: {problem}" for problem in problems])


def flip_order(names: Sequence[str], pairs: Sequence[str] = ()) -> list[int]:
    """For each keypoint in `names`, the index of the one that it becomes in a horizontal flip.

    `pairs` are swaps that the user wrote as `a=b`. Other keypoints are paired by the left and right in their names, or
    else map to themselves.
    """
    ids = {name.lower(): i for i, name in enumerate(names)}
    order = list(range(len(names)))
    given = [[names.index(name) for name in pair.split("=")] for pair in pairs]
    named = [[i, ids[other]] for i, name in enumerate(names) if (other := _right_of(name).lower()) in ids]
    for a, b in [*given, *(pair for pair in named if not any(set(pair) & set(taken) for taken in given))]:
        if order[a] == a and order[b] == b:
            order[a], order[b] = b, a
    return order


def _right_of(name: str) -> str:
    """The right-hand counterpart of a name such as `left_eye`, `LeftEye`, `eye_l` or `LEye`; others stay."""
    if "left" in name.lower():
        return name.lower().replace("left", "right")
    return re.sub(r"(?<![A-Za-z])[lL](?![A-Za-z])|^[lL](?=[A-Z][a-z])|(?<=[a-z])L$", "r", name)


def _has_keypoints(path: Path) -> bool:
    content = path.read_bytes()
    return b'"keypoints"' in content and b'"images"' in content


def _document(path: Path) -> _Document:
    try:
        document = _Document.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = " ".join(str(step + 1) if isinstance(step, int) else step for step in first["loc"])
        raise InputError(
            f"{path} is not COCO keypoints JSON ({where}{where and ': '}{first['msg']}). "
            "Correct it, or export it again."
        ) from None
    keyed: dict[str, Sequence[Any]] = {"images": document.images, "categories": document.categories}
    for key, records in keyed.items():
        if repeated := [i for i, count in Counter(record.id for record in records).items() if count > 1]:
            raise InputError(f"{path} gives several {key} the id {repeated[0]}. Give each its own.")
    return document


def _schema(category: _Category, path: Path) -> KeypointSchema:
    names, edges = category.keypoints or [], category.skeleton or []
    if len(set(names)) < len(names):
        raise InputError(f"{path}: the category {category.name} names a keypoint twice. Give each its own name.")
    first = 0 if any(0 in edge for edge in edges) else 1  # COCO counts from 1, and some tools from 0
    known = dict(enumerate(names, first))
    return KeypointSchema(names, [(known[a], known[b]) for a, b in edges if a in known and b in known])


def _images(subset: CocoSubset, document: _Document, problems: list[str]) -> dict[str, tuple[File, tuple[int, int]]]:
    """The file and size of each annotated image that can be used, by id. Adds to `problems` for the others."""
    used = {annotation.image_id for annotation in document.annotations}
    entries = [entry for entry in document.images if entry.id in used]
    disk, written = Disk(), [entry.file_name for entry in entries]
    if not any(files := locate_images(disk, written, subset.usual_folders, subset.file)):
        files = locate_images(disk, written, subset.fallback_folders, subset.file, ranked=False)
        if first := next(filter(None, files), None):
            problems.append(f"its images are in no usual place, so those in {first.folder.path} are used")
    found = {}
    for entry, file in zip(entries, files, strict=True):
        if file is None:
            problems.append(f"left out {entry.file_name}, as that image was not found")
            continue
        try:
            width, height = images.read_header(file.path).size
        except images.UNREADABLE as error:
            raise_if_passing(error, file.path)
            problems.append(f"left out {entry.file_name}, as it cannot be read ({error})")
            continue
        if entry.width and entry.height and (entry.width, entry.height) != (width, height):
            problems.append(
                f"left out {entry.file_name}, which is {width}x{height} when upright, "
                f"as its points were placed on {entry.width:g}x{entry.height:g}"
            )
        else:
            found[entry.id] = file, (width, height)
    return found


def _points(annotation: _Annotation, category: _Category) -> NDArray[np.float64]:
    count = len(category.keypoints or ())
    if not annotation.keypoints:
        return np.zeros((count, 3))
    if len(annotation.keypoints) != 3 * count:
        raise ValueError(
            f"{len(annotation.keypoints)} numbers as keypoints, not x, y and a visibility for each of the {count} "
            f"that {category.name} names"
        )
    points = np.array(annotation.keypoints).reshape(count, 3)
    if odd := set(points[:, 2].tolist()) - {0, 1, 2}:
        raise ValueError(f"the visibility {min(odd):g}, not 0 (not labelled), 1 (hidden) or 2 (visible)")
    points[points[:, 2] == 0] = 0
    return points


def _box(annotation: _Annotation, points: NDArray[np.float64]) -> Corners:
    bbox = (
        annotation.bbox
        if has_size(annotation.bbox)
        else segmentation_bounds(annotation.segmentation) or annotation.bbox
    )
    if not bbox and not points[:, 2].any():
        return 0, 0, 0, 0
    if not bbox or len(bbox) != 4:
        raise ValueError(f"the bbox {bbox}, not [x, y, width, height]" if bbox else "no bbox")
    x, y, width, height = bbox
    return around([(x, y), (x + width, y + height)])
