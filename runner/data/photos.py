"""Lists of image files with a class each, and what the readers of such lists share."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from runner.data import images

UNLABELLED = -1


@dataclass(frozen=True, eq=False)
class Photos:
    """Flat arrays, which forked loader workers can read without copying them."""

    top: Path
    names: NDArray[np.str_]  # paths from `top`
    class_ids: NDArray[np.int64]
    sizes: images.Sizes

    @classmethod
    def of(
        cls, top: Path, names: Sequence[str], sizes: Sequence[tuple[int, int]], class_ids: Sequence[int] | None = None
    ) -> Self:
        ids = [UNLABELLED] * len(names) if class_ids is None else class_ids
        return cls(top, np.array(names, np.str_), np.array(ids, np.int64), np.array(sizes, np.int64).reshape(-1, 2))

    def __len__(self) -> int:
        return len(self.names)

    def path(self, index: int) -> Path:
        return self.top / str(self.names[index])

    def identity(self, index: int) -> tuple[str, int]:
        """What a fingerprint knows of a file: its name and size, and none of its folders."""
        path = self.path(index)
        return path.name, path.stat().st_size


def size_or_fault(path: Path) -> tuple[int, int] | str:
    """An image's width and height, or why it cannot be read, judged by its header."""
    try:
        return images.read_header(path).size
    except images.UNREADABLE as error:
        return f"left out, as it cannot be read ({error})"


def digest(rows: Iterable[object]) -> str:
    """The fingerprint of a split, from a row of plain values for each sample."""
    hashed = hashlib.sha256()
    for row in rows:
        hashed.update(ascii(row).encode())
    return hashed.hexdigest()
