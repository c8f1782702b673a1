"""Read Label Studio's JSON and JSON-MIN: a list of tasks, each an image with its regions in percent of its sides."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from runner import InputError
from runner.data.formats.documents import as_points, beginning, contains, numbers, read_json
from runner.data.formats.files import Disk, Folder
from runner.data.formats.listed import ImageEntry, ListedSubset, listed_layout
from runner.data.formats.splits import Layout
from runner.data.images import SUFFIXES
from runner.data.labels import Box, Corners
from runner.data.outlines import around, turned_ellipse, turned_rectangle
from runner.errors import abridge

LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")  # Label Studio puts it before an uploaded file's name

Region = dict[str, Any]


@dataclass(frozen=True)
class LabelStudioSubset(ListedSubset):
    """The tasks of one export."""

    normalized = True

    def parse(self) -> tuple[list[ImageEntry], list[str]]:
        """Take the bounds of each rectangle, polygon and ellipse. Predictions and skipped tasks are no labels."""
        tasks = read_json(self.file)
        if not isinstance(tasks, list):
            raise InputError(f"{self.file} is no list of Label Studio's tasks. Export the project as JSON.")
        entries, unlabelled, disputed, no_boxes = [], [], [], 0
        for number, task in enumerate(tasks, 1):
            try:
                name, versions = _image(task), _versions(task)
                regions = [_boxes(region) for region in versions[-1]] if versions else []
            except (ValueError, TypeError, AttributeError) as error:
                problem = error if isinstance(error, ValueError) else "not the shape of a task"
                raise InputError(f"{self.file}: task {number} has {problem}. Export the project again.") from None
            if versions:
                entries.append(ImageEntry(number, name, None, [box for boxes in regions for box in boxes]))
            unlabelled += [name] * (not versions)
            disputed += [name] * (len(versions) > 1)
            no_boxes += regions.count([])
        found = {
            f"left out {abridge(unlabelled)}, which nobody has labelled": unlabelled,
            f"{abridge(disputed)} had several annotations; the ground truth or else the last is read": disputed,
            f"left out {no_boxes} region(s), which have no label or are no rectangle, polygon or ellipse": no_boxes,
        }
        return entries, [problem for problem, applies in found.items() if applies]

    def spellings(self, disk: Disk, written: list[str]) -> list[list[str]]:
        """An upload is also looked for on `disk` under its original name, unless two of `written` had the same."""
        originals = [_UPLOAD_PREFIX.sub("", name) for name in written]
        uses = Counter(_UPLOAD_PREFIX.sub("", name) for name in set(written))
        plain = [new if uses[new] == 1 else old for old, new in zip(written, originals, strict=True)]
        by_upload = defaultdict(set)
        for folder in (*self.usual_folders, *self.fallback_folders):
            for name in disk.folder(folder).files_ending(SUFFIXES):
                by_upload[_as_uploaded(name)].add(name)
        sole = {uploaded: min(names) for uploaded, names in by_upload.items() if len(names) == 1}
        paths = [name.rpartition("/") for name in plain]
        return [written, plain, [folder + slash + sole.get(name, name) for folder, slash, name in paths]]


def label_studio_layout(top: Path, files: list[Path], folders: list[Folder]) -> Layout:
    """Make a subset of each of `files` below `top`. `folders` hold images."""
    return listed_layout("labelstudio", LabelStudioSubset, top, files, folders)


def is_label_studio(path: Path) -> bool:
    """Whether the JSON file at `path` is a list that has Label Studio's regions."""
    marks = rb'"(rectangle|polygon|ellipse)labels"|"type"\s*:\s*"(rectangle|polygon|ellipse)"'
    return beginning(path).lstrip().startswith("[") and contains(path, marks, rb'"(original_width|from_name)"')


def _as_uploaded(name: str) -> str:
    """An upload's name has underscores for spaces, and has lost its brackets and other signs."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _image(task: dict[str, Any]) -> str:
    """The path of a task's image. The project chooses the name of its field."""
    data = task["data"] if isinstance(task.get("data"), dict) else task
    texts = {key: _as_path(value) for key, value in data.items() if isinstance(value, str)}
    paths = [path for path in texts.values() if path.lower().endswith(SUFFIXES)]
    if texts.get("image"):
        return texts["image"]
    if len(paths) != 1:
        raise ValueError("several images" if paths else "no image")
    return paths[0]


def _as_path(text: str) -> str:
    """Leave out a link's host and its signature."""
    if local := re.search(r"/data/local-files/\?d=([^&]*)", text):
        return unquote(local[1])
    return re.sub(r"^\w+://[^/]*/([^?#]*).*", r"\1", text)


def _versions(task: dict[str, Any]) -> list[list[Region]]:
    """The regions of each of a task's annotations, with the one that counts last."""
    if not isinstance(task.get("data"), dict):  # JSON-MIN has the regions under the names of their controls
        values = (item for value in task.values() if isinstance(value, list) for item in value)
        return [[value for value in values if isinstance(value, dict) and "original_width" in value]]
    annotations = task.get("annotations") or task.get("completions") or []
    annotations = [one for one in annotations if not (one.get("was_cancelled") or one.get("skipped"))]
    annotations.sort(key=lambda one: (bool(one.get("ground_truth")), str(one.get("updated_at") or "")))
    return [_regions(one.get("result") or []) for one in annotations]


def _regions(results: list[dict[str, Any]]) -> list[Region]:
    """Join the results of each region: its shape and its labels may come from different controls."""
    regions: dict[Any, Region] = defaultdict(dict)
    for number, result in enumerate(results):
        value = result.get("value") or {}
        if value.keys() & {"x", "points", "rle"}:  # others describe the whole image, or relate regions
            size = {key: result[key] for key in ("original_width", "original_height") if key in result}
            key = result.get("id") or number
            is_another = any(regions[key].get(name, value[name]) != value[name] for name in value.keys() & {"x", "y"})
            regions[(key, number) if is_another else key] |= value | size
    return list(regions.values())


def _boxes(region: Region) -> list[Box]:
    labels: Any = next((region[key] for key in LABEL_KEYS if region.get(key)), [])
    corners = None if "keypointlabels" in region else _bounds(region)
    names = [str(name).strip() for name in (labels if isinstance(labels, list) else [labels])]
    return [Box(name, corners) for name in names if name] if corners else []


def _bounds(region: Region) -> Corners | None:
    """In fractions of the image. A rectangle turns about its first corner, and in pixels, which are square."""
    (degrees,) = numbers(region, "rotation") if region.get("rotation") else (0.0,)
    wide, high = numbers(region, "original_width", "original_height") if degrees else (1.0, 1.0)
    if min(wide, high) <= 0:
        raise ValueError("an image size of 0")
    if "points" in region:
        corners = around((x * wide, y * high) for x, y in as_points(region["points"]))
    elif "radiusX" in region:
        x, y, across, down = numbers(region, "x", "y", "radiusX", "radiusY")
        corners = turned_ellipse((x * wide, y * high), (across * wide, down * high), degrees)
    elif "height" in region:
        x, y, width, height = numbers(region, "x", "y", "width", "height")
        upright = x * wide, y * high, (x + width) * wide, (y + height) * high
        corners = turned_rectangle(upright, degrees, pivot=upright[:2])
    else:
        return None
    return corners[0] / wide / 100, corners[1] / high / 100, corners[2] / wide / 100, corners[3] / high / 100
