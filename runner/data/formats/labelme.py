"""Read LabelMe's JSON: a file for each image, with its shapes in pixels."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner import InputError
from runner.data.formats.documents import as_points, as_size, contains, read_json
from runner.data.formats.files import Disk, Folder
from runner.data.formats.splits import Layout, Subset, name_subsets
from runner.data.formats.voc import Annotation, VocSubset, image_folder
from runner.data.labels import Box, Corners
from runner.data.outlines import around, turned_ellipse

JSON = (".json",)
OUTLINES = ("rectangle", "polygon", "mask", "oriented_rectangle", "rotation")  # whose points lie on their bounds
IGNORED, BACKGROUND = "__ignore__", "_background_"  # labels that LabelMe's converters reserve


@dataclass(frozen=True)
class LabelMeSubset(VocSubset):
    """The JSON files of one folder. They find their images as VOC's XML files do."""

    suffixes = JSON
    kind = "JSON"

    def parse(self, path: Path) -> Annotation | None:
        """Take the bounds of each shape of the file at `path`. Shapes of one label and `group_id` are one object."""
        content = read_json(path)
        if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
            return None
        objects: dict[tuple[str, Any], Corners] = {}
        left_out = Counter[str]()
        for number, shape in enumerate(content["shapes"], 1):
            try:
                label, kind, corners = _shape(shape)
            except ValueError as error:
                raise InputError(f"{path}: shape {number} has {error}. Correct it in LabelMe.") from None
            if corners is None or label in (IGNORED, BACKGROUND):
                left_out[f"{kind} shape(s), which are no boxes" if corners is None else f"{label} shape(s)"] += 1
                continue
            key = label, number if shape.get("group_id") is None else str(shape["group_id"])
            before = objects.get(key, corners)
            objects[key] = around([before[:2], before[2:], corners[:2], corners[2:]])
        return Annotation(
            filename=str(content.get("imagePath") or "").replace("\\", "/").rpartition("/")[2],
            size=as_size(content.get("imageWidth"), content.get("imageHeight")),
            boxes=tuple(Box(label, corners) for (label, _), corners in objects.items()),
            problems=tuple(f"left out {count} {what}" for what, count in left_out.items()),
        )


def find_labelme(disk: Disk, top: Path, folders: list[Folder]) -> Layout | None:
    """Make a subset of each folder of LabelMe's files below `top`, or return None. `folders` is `disk.walk(top)`."""
    subsets: list[tuple[Path, Subset]] = [
        (folder.path, LabelMeSubset(top, folder.path, image_folder(disk, top, folder, folders, JSON)))
        for folder in folders
        if any(is_labelme(folder.path / name) for name in folder.files_ending(JSON)[:5])
    ]
    return Layout("labelme", top, name_subsets(top, subsets)) if subsets else None


def is_labelme(path: Path) -> bool:
    """Whether the JSON file at `path` has the keys of LabelMe's."""
    return contains(path, rb'"shapes"\s*:\s*\[', rb'"(imagePath|imageData|shape_type)"')


def _shape(shape: Any) -> tuple[str, str, Corners | None]:
    """A shape's label, its type, and its bounds if it has an area."""
    label = shape.get("label") if isinstance(shape, dict) else None
    if not isinstance(label, str | int) or not (label := str(label).strip()):
        raise ValueError("no label")
    kind = str(shape.get("shape_type") or "polygon")  # early versions had only polygons
    if kind in OUTLINES:
        return label, kind, around(as_points(shape.get("points")))
    if kind != "circle":
        return label, kind[:40], None
    if len(points := as_points(shape.get("points"))) != 2:
        raise ValueError(f"{len(points)} points, and a circle has its centre and a point on its rim")
    return label, kind, turned_ellipse(points[0], [math.dist(*points)] * 2)
