"""Classify settings by their key: whether they enter the run id, name code, or belong to one data set."""

import re
from collections.abc import Mapping
from typing import Any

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

OF_ONE_DATA_SET = tuple(
    f"data/{key}" for key in ("classes", "splits", "format", "sha256", "iscrowd", "group", "group_copies", "fold")
)
"""The built-in tasks' settings that choose among the images and labels of one `data/root`."""


class NamesCode:
    """Marks a key of a task's section, in `Annotated`, whose value is the import path of code that training uses.

    The task gets what was imported in place of the path. A trained model is rebuilt without importing it.
    """


class NamesParts:
    """Marks a key of a task's section, in `Annotated`, whose value lists parts of the network by name or import path.

    The task gets each class that was imported in place of its path, also when a trained model is rebuilt.
    """


def outside_the_id(key: str, patience: bool = False) -> bool:
    """Whether the setting `key`, written `section/key`, can change without changing the run id.

    `patience` says that `evaluations_steer` the run, which puts `eval/every` into the id.
    """
    if patience and key == "eval/every":
        return False
    return key in _OUTSIDE_THE_ID or re.split("[/.]", key)[0] in _OUTSIDE_THE_ID


def evaluations_steer(values: Mapping[str, Mapping[str, Any]]) -> bool:
    """Whether scores can change the course of a run with these config `values`: by early stopping, or its schedule."""
    names = [str(keys.get("name")) for section, keys in values.items() if section.partition(".")[0] == "schedule"]
    is_patient = values.get("eval", {}).get("patience") is not None
    return is_patient or any(name == "plateau" or ":" in name for name in names)


def names_code(key: str) -> bool:
    """Whether the value of the setting `key` may be or list an import path such as `file.py:Class`."""
    return bool(re.fullmatch(r"(task|(optim|schedule)(\..*)?)/name|callbacks/.*|augment/transform|model/heads", key))
