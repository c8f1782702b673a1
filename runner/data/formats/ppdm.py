"""Read PPDM's JSON of human-object interactions, in which HICO-DET, V-COCO and HOI-A are published.

A file is a list of images. Each has its boxes in `annotations`, and pairs of them with a verb in `hoi_annotation`.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from runner import InputError
from runner.data import tables
from runner.data.formats.documents import as_number, contains, read_json
from runner.data.formats.files import Disk, Folder
from runner.data.formats.listed import ImageEntry, ListedSubset, listed_layout
from runner.data.formats.splits import Layout
from runner.data.labels import Box, Labels

NAMES = "names.json"
NO_OBJECT = -1


@dataclass(frozen=True)
class PpdmSubset(ListedSubset):
    """The images of one of PPDM's files."""

    def read(self, disk: Disk) -> Labels:
        """Parse the file, and check it against its images on `disk`."""
        disk.folder(self.file.parent)  # names.json may come or go
        labels = super().read(disk)
        if lost := len(labels.tables[tables.PAIRS].rows) - labels.verbs().total():
            problem = f"{self.file.name}: left out {lost} interaction(s), each with a box that is left out"
            return replace(labels, problems=(*labels.problems, problem))
        return labels

    def parse(self) -> tuple[list[ImageEntry], list[str]]:
        """Read the boxes and the pairs. Ids are named by a names.json beside the file, or else by their digits."""
        images, names, left_out = read_json(self.file), _names(self.file.with_name(NAMES)), Counter[str]()
        if not isinstance(images, list):
            raise InputError(f"{self.file} is no list of images, as PPDM's JSON is. Remove what lies around the list.")
        entries = []
        for number, image in enumerate(images, 1):
            try:
                entries.append(_entry(number, image, names, left_out))
            except (KeyError, TypeError, AttributeError, ValueError) as error:
                problem = {KeyError: f"no {error}", ValueError: error}.get(type(error), "another shape than PPDM's")
                name = f" ({image['file_name']})" if isinstance(image, dict) and "file_name" in image else ""
                raise InputError(f"{self.file}: image {number}{name} has {problem}. Correct it.") from None
        return entries, [f"left out {count} {what}" for what, count in left_out.items()]


def ppdm_layout(top: Path, files: list[Path], folders: list[Folder]) -> Layout:
    """Make a subset of each of `files` below `top`. Among `folders`, `train2015` is usual for `trainval_hico.json`."""
    disk = Disk()
    below = [folder for one in folders if one.path.name.lower() == "images" for folder in disk.walk(one.path)]
    layout = listed_layout("ppdm", PpdmSubset, top, files, [*folders, *below])
    subsets = {}
    for name, subset in cast(Mapping[str, PpdmSubset], layout.subsets).items():
        alike = [path for path in subset.fallback_folders if path.name.lower()[:3] == subset.file.name.lower()[:3]]
        subsets[name] = replace(subset, usual_folders=(*alike, *subset.usual_folders))
    return replace(layout, subsets=subsets)


def is_ppdm(path: Path) -> bool:
    """Whether the JSON file at `path` has PPDM's interactions."""
    with path.open("rb") as file:  # a file of COCO's can be gigabytes, and is no list
        is_list = file.read(4096).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"[")
    return is_list and contains(path, rb'"hoi_annotation"')


def _entry(number: int, image: Any, names: Mapping[str, Mapping[int, str]], left_out: Counter[str]) -> ImageEntry:
    if not isinstance(file_name := image["file_name"], str):
        raise ValueError("a file_name that is no text")
    distinct: dict[Box, int] = {}  # HICO-DET writes a box again for each of its pairs
    numbers = [distinct.setdefault(_box(one, names), len(distinct)) for one in image["annotations"]]
    pairs = []
    for pair in image.get("hoi_annotation") or ():
        ends = _whole(pair, "subject_id"), _whole(pair, "object_id")
        if ends[1] == NO_OBJECT:
            left_out["action(s) with no object"] += 1
        elif not all(0 <= end < len(numbers) for end in ends):
            raise ValueError(f"a pair of boxes {ends[0]} and {ends[1]}, counted from 0, among {len(numbers)} box(es)")
        elif (found := (numbers[ends[0]], numbers[ends[1]], _name(pair, names, "verbs"))) in pairs:
            left_out["repeated interaction(s)"] += 1
        else:
            pairs.append(found)
    own = {
        tables.PAIRS: np.array([pair[:2] for pair in pairs], np.int64).reshape(-1, 2),
        tables.VERBS: np.array([pair[2] for pair in pairs], np.str_),
    }
    return ImageEntry(number, file_name, None, [box._replace(number=i) for box, i in distinct.items()], own)


def _box(annotation: Any, names: Mapping[str, Mapping[int, str]]) -> Box:
    written = annotation["bbox"]
    corners = tuple(map(as_number, written)) if isinstance(written, list) else ()
    if len(corners) != 4 or None in corners:
        raise ValueError(f"the bbox {written!r:.80}, not [left, top, right, bottom]")
    return Box(_name(annotation, names, "objects"), cast(Any, corners))


def _whole(entry: Any, key: str) -> int:
    """HOI-A writes its ids as text, some with a line break."""
    if (number := as_number(entry[key])) is None or not number.is_integer():
        raise ValueError(f"the {key} {entry[key]!r:.40}, which is no whole number")
    return int(number)


def _name(entry: Any, names: Mapping[str, Mapping[int, str]], kind: str) -> str:
    number = _whole(entry, "category_id")
    if kind in names and number not in names[kind]:
        raise ValueError(f"the category_id {number}, which is not among the {kind} of {NAMES}")
    return names[kind][number] if kind in names else str(number)


def _names(path: Path) -> dict[str, dict[int, str]]:
    if not path.is_file():
        return {}
    content = read_json(path)
    try:
        kinds = content.keys() & {"verbs", "objects"} or {"verbs"}
        return {kind: {int(key): name.strip() for key, name in content[kind].items()} for kind in kinds}
    except (KeyError, AttributeError, ValueError):
        raise InputError(f'{path} should be like {{"verbs": {{"1": "hold"}}, "objects": {{"1": "person"}}}}.') from None
