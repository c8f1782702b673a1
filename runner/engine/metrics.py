"""Turn the tensors that a step produced into its metrics: plain numbers, averaged over the global batch."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from runner.engine.distributed.group import Group

log = logging.getLogger(__name__)

Metrics = dict[str, float]


class NameClashes:
    """A metric has one value, so this says once which of a task's terms and logged values are not recorded."""

    def __init__(self) -> None:
        self._latest: tuple[tuple[str, ...], ...] = ()
        self._reported: set[str] = set()

    def check(self, terms: tuple[str, ...], logged: tuple[str, ...]) -> None:
        """Warn of the names that clash among one forward pass's loss `terms` and `logged` values."""
        if (terms, logged) == self._latest:
            return
        self._latest = terms, logged
        clashes = {"grad_norm", "lr"}.intersection(terms) | {*terms, "loss", "grad_norm", "lr"}.intersection(logged)
        if "loss" in terms and len(terms) > 1:  # alone, it is the total
            clashes.add("loss")
        for name in sorted(clashes - self._reported):
            log.warning("The task's %r is not recorded, since train/%s is another metric. Rename it.", name, name)
        self._reported |= clashes


def reduce_metrics(outputs: list[tuple[float, dict[str, Any]]], grad_norm: Tensor, group: Group) -> Metrics:
    """Average one step's losses and logged values over its micro-batches and over the ranks of `group`.

    `outputs` holds, for each of this rank's micro-batches, its share of the global batch and its values by name.
    `grad_norm` is the same on every rank already. This is the one place where a step waits for the GPU.
    """
    if group.world_size == len(outputs) == 1 and grad_norm.is_cpu:  # nothing to average, and nothing to wait for
        return {name: _to_float(value) for name, value in (outputs[0][1] | {"grad_norm": grad_norm}).items()}
    numbers = iter(_to_floats([*(value for _, values in outputs for value in values.values()), grad_norm]))
    own = [(weight, {name: next(numbers) for name in values}) for weight, values in outputs]
    return _weighted_mean([entry for rank in group.all_gather(own) for entry in rank]) | {"grad_norm": next(numbers)}


def merge_updates(made: Mapping[str | None, Metrics], owners: dict[str, str]) -> Metrics:
    """Join the metrics of the updates that were `made` in a step, which are given by name.

    `loss` is their sum, and `loss/NAME` and `grad_norm/NAME` are each one's own. Any other metric keeps its name in the
    update that gave it first, and gets `/NAME` after it in the others. `owners` notes those first updates.
    """
    merged = {"loss": 0.0, "grad_norm": 0.0}
    for update, metrics in made.items():
        if update is None:
            return metrics
        for name, value in metrics.items():
            is_own = name not in ("loss", "grad_norm") and owners.setdefault(name, update) == update
            merged[name if is_own else f"{name}/{update}"] = value
        merged["loss"] += metrics["loss"]
        merged["grad_norm"] = math.hypot(merged["grad_norm"], metrics["grad_norm"])
    return merged


def _to_floats(values: list[Any]) -> list[float]:
    """The tensors that are on a GPU come to the host in one copy, since each copy waits for the device."""
    places = [place for place, value in enumerate(values) if isinstance(value, Tensor) and not value.is_cpu]
    if places:  # the gradient's norm is among them, so half precision is promoted
        copied = torch.stack([values[place].detach().reshape(()) for place in places]).tolist()
        numbers = dict(zip(places, copied, strict=True))
        values = [numbers.get(place, value) for place, value in enumerate(values)]
    return [_to_float(value) for value in values]


def _to_float(value: Any) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)


def _weighted_mean(entries: list[tuple[float, Metrics]]) -> Metrics:
    """Each metric's mean over the micro-batches that have it, weighted by their samples."""
    if len(entries) == 1:
        return entries[0][1]
    sums: Metrics = defaultdict(float)
    weights: Metrics = defaultdict(float)
    for weight, metrics in entries:
        for name, value in metrics.items():
            sums[name] += weight * value
            weights[name] += weight
    return {name: total / weights[name] for name, total in sums.items() if weights[name]}
