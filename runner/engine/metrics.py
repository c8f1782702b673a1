"""The figures of steps, brought from the device and from every rank in one go."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.engine.distributed.group import Group

Metrics = dict[str, float]


class Unread(NamedTuple):
    """One rank's figures of one step, which the device may not have computed yet."""

    micro_batches: list[tuple[float, dict[str, Any]]]
    """Each piece's share of the batch, and its losses and logged values."""
    norm: Tensor
    rates: Metrics


def read(steps: Sequence[Unread], group: Group) -> list[Metrics]:
    """This is where the host waits for the device."""
    micro_batches, norm, rates = steps[0]
    if (
        norm.is_cpu and len(steps) == len(micro_batches) == group.world_size == 1
    ):  # there is nothing to wait for or to average
        return [
            {**{key: _number(value) for key, value in micro_batches[0][1].items()}, "grad_norm": norm.item(), **rates}
        ]
    values = [value for step in steps for _, found in step.micro_batches for value in found.values()]
    number = _fetched([*values, *(step.norm for step in steps)], norm.device)
    mine = [
        [(weight, {k: number(v) for k, v in found.items()}) for weight, found in step.micro_batches] for step in steps
    ]
    if group.world_size > 1:
        mine = [[part for rank in ranks for part in rank] for ranks in zip(*group.all_gather(mine), strict=True)]
    return [_mean(parts) | {"grad_norm": number(s.norm)} | s.rates for parts, s in zip(mine, steps, strict=True)]


def _number(value: Any) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)


def _fetched(values: list[Any], device: torch.device) -> Any:
    """Copy those on the device at once, and return a `_number` that knows them."""
    tensors = [value for value in values if isinstance(value, Tensor) and value.device == device]
    with torch.no_grad():  # the norm is among them, so half precision is promoted
        numbers = torch.stack([tensor.reshape(()) for tensor in tensors]).tolist()
    known = dict(zip(map(id, tensors), numbers, strict=True))
    return lambda value: known[id(value)] if id(value) in known else _number(value)


def _mean(parts: list[tuple[float, Metrics]]) -> Metrics:
    """Each figure over the pieces that have it, weighted by their samples."""
    if len(parts) == 1:
        return parts[0][1]
    sums: Metrics = defaultdict(float)
    weights: Metrics = defaultdict(float)
    for weight, metrics in parts:
        for key, value in metrics.items():
            sums[key] += weight * value
            weights[key] += weight
    return {key: total / weights[key] for key, total in sums.items() if weights[key]}
