"""Find the images that a label file names, although its paths were written for another folder or machine."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from runner import InputError
from runner.data.disk import Disk, File

SAMPLED = 200  # names that decide where the images are
DEEPEST = 4  # folders at the end of a written path that may still be right


def locate_images(
    disk: Disk, written: Sequence[str], bases: Sequence[Path], origin: Path, ranked: bool = True
) -> list[File | None]:
    """The file for each path that `origin` holds, if there is one.

    One rule, a base folder and how much of a path's end to keep, serves all of them. So a missing image is never
    made up for by its namesake in another split. Of bases that fit equally, the first wins if they are `ranked`.
    """
    paths = [_steps(text) for text in written]
    sample = paths[:: max(1, len(paths) // SAMPLED)]
    depth = min(DEEPEST, max((len(steps) - 1 for steps in sample), default=0))
    hits = {}
    for kept, base in itertools.product((None, *range(depth, -1, -1)), bases):
        hits[base, kept] = len({file for steps in sample if (file := _find(disk, steps, base, kept))})
        if ranked and hits[base, kept] == len(sample):
            break
    if not any(hits.values()):
        return [None] * len(paths)
    base, kept = max(hits, key=hits.__getitem__)
    if not ranked and (rivals := [other for other in bases if other != base and hits[other, kept] == hits[base, kept]]):
        raise InputError(f"{origin} fits the images of both {base} and {rivals[0]}. Put it beside its own.")
    return [_find(disk, steps, base, kept) for steps in paths]


def _steps(text: str) -> list[str]:
    text = re.sub(r"^/data/local-files/\?d=", "", text.replace("\\", "/"))  # Label Studio's local storage
    steps = [step for step in text.split("/") if step not in ("", ".")]
    return ["/", *steps] if text.startswith("/") else steps or [""]


def _find(disk: Disk, steps: list[str], base: Path, kept: int | None) -> File | None:
    """`kept` counts folders; None is the path as written."""
    *folders, name = steps if kept is None else steps[-kept - 1 :]
    while folders[:1] == [".."]:  # so that the image's name stays a path below the data set's folder
        base, folders = base.parent, folders[1:]
    folder = disk.folder(base.joinpath(*folders) if folders else base)
    return folder.find(name) or folder.find(unquote(name))
