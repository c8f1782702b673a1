"""A data set as it lies on disk: named parts, such as `valid` or `VOC2007/trainval`, of which splits are made."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from runner.data.disk import Disk
from runner.data.labels import Labels

WHOLE = "all"  # the name of a part that has none of its own
_SAYS_NOTHING = re.compile(r"annotations?|annots|labels?|xmls?|(jpeg|png)?images?|imgs?", re.IGNORECASE)


class Part(Protocol):
    """A frozen dataclass: its repr and the folders that it asks `disk` for decide all that it reads."""

    def read(self, disk: Disk) -> Labels: ...


@dataclass(frozen=True)
class Layout:
    format: str
    top: Path  # where the images' names start
    parts: Mapping[str, Part]
    classes: tuple[str, ...] = ()  # where one file declares them for the whole set
    notes: tuple[str, ...] = ()


def named_parts(top: Path, parts: Sequence[tuple[Path, Part]]) -> dict[str, Part]:
    """Each under its path from `top`, less steps such as `images` wherever that keeps the names apart."""
    paths = [path.relative_to(top) for path, _ in parts]
    short = ["/".join(step for step in path.parts if not _SAYS_NOTHING.fullmatch(step)) or WHOLE for path in paths]
    counts = Counter(short)
    named: dict[str, Part] = {}
    for name, path, (_, part) in zip(short, paths, parts, strict=True):
        unique = name if counts[name] == 1 else path.as_posix()
        named[unique if unique not in named else f"{unique}.{len(named)}"] = part
    return named
