"""Find the images that a label file names, although its paths were written for another folder or machine."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from runner import InputError
from runner.data.disk import Disk, File

SAMPLED = 200  # names that decide where the images are
DEEPEST = 4  # folders at the end of a written path that may still be right


def locate_images(
    disk: Disk, written: Sequence[str], near: Sequence[Path], far: Sequence[Path], origin: Path
) -> list[File | None]:
    """The file for each path, if there is one.

    One rule, a base folder and how much of a path's end to keep, serves all of them. So a missing image is never
    made up for by its namesake in another split. `near` is in order of preference; in `far` a tie is an error.
    """
    paths = [_steps(text) for text in written]
    sample = paths[:: max(1, len(paths) // SAMPLED)]
    depth = min(DEEPEST, max((len(steps) - 1 for steps in sample), default=0))
    for bases in (near, far):
        rules = [(base, kept) for kept in (None, *range(depth, -1, -1)) for base in bases]
        hits = {}
        for rule in rules:
            hits[rule] = len({file for steps in sample if (file := _find(disk, steps, *rule))})
            if bases is near and hits[rule] == len(sample):
                break
        if not any(hits.values()):
            continue
        best = max(hits, key=hits.__getitem__)
        rivals = [base for base, kept in hits if hits[base, kept] == hits[best] and kept == best[1] and base != best[0]]
        if bases is far and rivals:
            raise InputError(f"{origin} fits the images of both {best[0]} and {rivals[0]}. Put it beside its own.")
        return [_find(disk, steps, *best) for steps in paths]
    return [None] * len(paths)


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
