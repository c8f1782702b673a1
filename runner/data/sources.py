"""Which reader a `data/root` needs."""

import itertools
from pathlib import Path
from typing import Literal, Protocol

from runner import InputError
from runner.data.images import Pixels
from runner.data.labels import Labels
from runner.data.shapes import Shapes
from runner.data.voc import VocFolder, read_annotation

VOC_LAYOUT = "a Pascal VOC folder, which holds Annotations/*.xml, JPEGImages/ and ImageSets/Main/{train,val}.txt"
FOREIGN = {".json": "COCO JSON", ".yaml": "YOLO", ".data": "Darknet", ".csv": "CSV"}
GLANCE = 5000  # entries looked at to explain a refusal; the folder might be someone's home


class Source(Protocol):
    """A detection data set in some format."""

    def labels(self, split: str) -> Labels | None:
        """Read `train`, `val` or `test`; None where there is no such split."""

    def remedy(self, split: str) -> str:
        """A sentence on how to supply a missing split."""

    def pixels(self, name: str) -> Pixels:
        """The image that the labels call `name`."""


def open_source(root: Literal["generated:shapes"] | Path) -> Source:
    if root == "generated:shapes":
        return Shapes()
    if not root.is_dir():
        fault = "is not a folder" if root.exists() else "does not exist"
        raise InputError(f"data/root {root} {fault}. Give -m data/root=PATH with {VOC_LAYOUT}, or generated:shapes.")
    if VocFolder.recognises(root):
        return VocFolder(root)
    raise InputError(_refusal(root))


def _refusal(root: Path) -> str:
    """What the folder seems to hold instead, and what to do about it."""
    entries = sorted(itertools.islice(itertools.chain(*(root.glob(p) for p in ("*", "*/*", "*/*/*"))), GLANCE))
    for folder in (root.parent, *(path.parent for path in entries if path.name == "Annotations")):
        if VocFolder.recognises(folder):
            return f"data/root {root} is not the top of a Pascal VOC set, but {folder} is. Give that as data/root."
    for path in entries:
        if path.suffix.lower() == ".xml":
            read_annotation(path)  # refuses other kinds of XML by name
            return f"data/root {root} has Pascal VOC files such as {path.name} in another layout. Make it {VOC_LAYOUT}."
    for path in entries:
        if kind := FOREIGN.get(path.suffix.lower()):
            return (
                f"data/root {root} seems to hold {kind} labels ({path.relative_to(root)}), which are not read. "
                f"Convert it to {VOC_LAYOUT}."
            )
    return f"data/root {root} holds no labels in a format that is read. Give {VOC_LAYOUT}."
