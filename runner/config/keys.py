"""What the name of a setting says about it."""

import re

_OUTSIDE_THE_ID = {
    "run",
    "save",
    "log",
    "tracking",
    "system",
    "callbacks",
    "slurm",
    "eval/every",
    "eval/first",
    "eval/batch_size",
}


def outside_the_id(key: str, patience: bool = False) -> bool:
    """Whether `section/key` can change while the run stays the same run."""
    if patience and key == "eval/every":
        return False
    return key in _OUTSIDE_THE_ID or re.split("[/.]", key)[0] in _OUTSIDE_THE_ID


def names_code(key: str) -> bool:
    """Whether the setting's value may be `file.py:Class`."""
    return bool(re.fullmatch(r"(task|optim(\..*)?)/name|callbacks/.*", key))
