"""A split, and which of its samples each rank takes in each step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from runner.engine import seeding
from runner.engine.devices import to_device
from runner.engine.group import Group
from runner.engine.task import Task
from runner.engine.timeline import Timeline
from runner.errors import InputError

_CPU = torch.device("cpu")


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
    return Split(name, dataset, len(dataset), seeding.own_generators(dataset))


class Order(NamedTuple):
    """What one process loads in one go."""

    step: int | None
    epoch: int
    parts: list[tuple[list[int], float]]
    """The indices of each piece, and its weight."""


class Piece(NamedTuple):
    """What one call of `forward` or `predict` gets."""

    batch: Any
    indices: list[int]
    weight: float
    """Its samples' share of the global batch."""
    moved: Any = None
    """The batch on the device, if it was copied ahead."""

    def on(self, device: torch.device) -> Any:
        if self.moved is not None:
            return self.moved
        return self.batch if device == _CPU else to_device(self.batch, device)


def training_orders(timeline: Timeline, first_step: int, group: Group, task: Task) -> Iterator[Order]:
    train = timeline.train
    needs_pairs = any(isinstance(module, torch.nn.BatchNorm1d) for module in task.modules())
    synchronised = any(isinstance(module, torch.nn.SyncBatchNorm) for module in task.modules())
    for step, epoch, indices in timeline.batches(first_step):
        if group.size == train.accumulate == 1:
            yield Order(step, epoch, [(indices, 1.0)])
            continue
        # BatchNorm1d refuses a lone sample, so an epoch's short batch is not cut that fine.
        least = 2 if needs_pairs and len(indices) < train.batch_size else 1
        shares = [
            [part for part in _divide(share, train.accumulate, least) if part]
            for share in _divide(indices, group.size, least)
        ]
        parts = [(part, len(part) / len(indices)) for part in shares[group.rank]]
        # A rank that a short batch leaves empty must still join the gradient's reduction, and with SyncBatchNorm
        # every forward pass of the others, so it weighs stand-ins 0.
        wanted = len(shares[0]) if synchronised else 1
        yield Order(step, epoch, parts + [(indices[:least], 0.0)] * (wanted - len(parts)))


def evaluation_orders(split: Split, batch_size: int, limit: int | None, group: Group) -> list[Order]:
    """Whole batches are dealt out in turn, so no sample is repeated to make the ranks' shares even."""
    count = min(limit or split.size, split.size)
    indices = [position * split.size // count for position in range(count)]
    batches = [indices[start : start + batch_size] for start in range(0, count, batch_size)]
    return [Order(None, 0, [(batch, len(batch) / count)]) for batch in batches[group.rank :: group.size]]


def _divide(indices: list[int], parts: int, least: int) -> list[list[int]]:
    """Evenly, with the last parts left empty where there are not `least` samples for each."""
    filled = max(min(parts, len(indices) // least), 1)
    edges = [math.ceil(len(indices) * min(part, filled) / filled) for part in range(parts + 1)]
    return [indices[start:end] for start, end in pairwise(edges)]
