"""Divide images into `train`, `val` and `test` by their file names alone."""

import hashlib
import math
from collections.abc import Sequence

from runner.data.choosing import photo


def divide(names: Sequence[str], test_share: float, val_share: float) -> list[str]:
    """The split of each name. `val_share` is of what `test` leaves, and copies of one photo stay together.

    Photos are ranked by a hash and the ranking is cut, so the shares are exact, and a new photo moves at most one
    other across each cut.
    """
    ranked = sorted({photo(name) for name in names}, key=_hash)
    test = _count(len(ranked), test_share)
    val = _count(len(ranked) - test, val_share)
    splits = {name: "test" if i < test else "val" if i < test + val else "train" for i, name in enumerate(ranked)}
    return [splits[photo(name)] for name in names]


def _hash(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="surrogateescape")).digest()


def _count(total: int, share: float) -> int:
    """Unless all are asked for, one is left to train on."""
    return total if share == 1 else min(math.floor(total * share + 0.5), max(total - 1, 0))
