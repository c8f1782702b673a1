"""Open a task's data sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

from runner.engine import seeding
from runner.engine.task import Task
from runner.errors import InputError


@dataclass(frozen=True)
class Split:
    name: str
    dataset: Dataset[Any]
    size: int
    generators: Sequence[seeding.Generator]


def open_split(task: Task, name: str, seed: int, method: str = "dataset") -> Split | None:
    seeding.seed_host(seed, "dataset")  # the same for each split, so that a random division of one set is a division
    dataset: Any = getattr(task, method)(name)
    if dataset is None:
        return None
    if isinstance(dataset, torch.utils.data.IterableDataset) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise InputError(
            f"{type(task).__name__}.{method}({name!r}) returned a {type(dataset).__name__}. "
            "Return a map-style data set, with __len__ and __getitem__."
        )
    if not len(dataset):
        raise InputError(f"The {name} split has no samples. Check the data, or return None for a split that is absent.")
    return Split(name, dataset, len(dataset), seeding.find_generators(dataset))
