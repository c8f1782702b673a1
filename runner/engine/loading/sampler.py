"""A split, and which of its samples each rank takes in each step."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from runner.engine.distributed.group import Group
from runner.engine.loading.datasets import Split
from runner.engine.task import Task
from runner.engine.timeline import Timeline


class BatchIndices(NamedTuple):
    """What one process loads in one go."""

    step: int | None
    epoch: int
    parts: list[tuple[list[int], float]]
    """The indices of each piece, and its weight."""


def training_indices(timeline: Timeline, first_step: int, group: Group, task: Task) -> Iterator[BatchIndices]:
    train = timeline.train
    needs_pairs = any(isinstance(module, torch.nn.BatchNorm1d) for module in task.modules())
    synchronised = any(isinstance(module, torch.nn.SyncBatchNorm) for module in task.modules())
    for step, epoch, indices in timeline.batches(first_step):
        if group.world_size == train.accumulate == 1:
            yield BatchIndices(step, epoch, [(indices, 1.0)])
            continue
        # BatchNorm1d refuses a lone sample, so an epoch's short batch is not cut that fine.
        least = 2 if needs_pairs and len(indices) < train.batch_size else 1
        shares = [
            [part for part in _divide(share, train.accumulate, least) if part]
            for share in _divide(indices, group.world_size, least)
        ]
        parts = [(part, len(part) / len(indices)) for part in shares[group.rank]]
        # A rank that a short batch leaves empty must still join the gradient's reduction, and with SyncBatchNorm
        # every forward pass of the others, so it weighs stand-ins 0.
        wanted = len(shares[0]) if synchronised else 1
        yield BatchIndices(step, epoch, parts + [(indices[:least], 0.0)] * (wanted - len(parts)))


def evaluation_indices(split: Split, batch_size: int, limit: int | None, group: Group) -> list[BatchIndices]:
    """Whole batches are dealt out in turn, so no sample is repeated to make the ranks' shares even."""
    count = min(limit or split.size, split.size)
    indices = [position * split.size // count for position in range(count)]
    batches = [indices[start : start + batch_size] for start in range(0, count, batch_size)]
    return [BatchIndices(None, 0, [(batch, len(batch) / count)]) for batch in batches[group.rank :: group.world_size]]


def _divide(indices: list[int], parts: int, least: int) -> list[list[int]]:
    """Evenly, with the last parts left empty where there are not `least` samples for each."""
    filled = max(min(parts, len(indices) // least), 1)
    edges = [math.ceil(len(indices) * min(part, filled) / filled) for part in range(parts + 1)]
    return [indices[start:end] for start, end in pairwise(edges)]
