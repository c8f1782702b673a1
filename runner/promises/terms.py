"""Find out whether each loss term is a mean over the samples, and if not, what it is."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from runner.engine.devices import Placement
from runner.engine.job import TaskAndData
from runner.engine.losses import all_terms
from runner.engine.optim.freezing import train_mode
from runner.engine.randomness.tasks import preserved_state, seed_task
from runner.engine.tensors import to_device

Kind = Literal["mean", "sum", "stateful", "random", "per object", "other"]

ROUNDING = 1e-3
_DRAWS = 4  # of a random term, which are averaged
_DROPS = "Dropout", "DropPath", "StochasticDepth"


class Terms:
    """Computes the losses of the task that is `built`, on `device`, for any choice of its first batch's samples.

    BatchNorm and dropout are switched off, since they are known to depend on the split.
    """

    def __init__(self, built: TaskAndData, device: torch.device) -> None:
        self._built, self._device, task = built, device, built.task.to(device)
        train_mode(task, built.config.train.freeze)
        training = [module for module in task.modules() if module.training]
        self.has_batchnorm = any(isinstance(module, _BatchNorm) for module in training)
        self.has_dropout = any(map(_drops, training))
        for module in training:
            module.training = not (isinstance(module, _BatchNorm) or _drops(module))
        train = built.config.train.model_copy(update={"accumulate": 1})
        timeline, plain = dataclasses.replace(built.timeline, train=train), Placement("cpu", 1, 0, "fp32")
        with built.source(timeline, plain, collate=lambda samples, step: samples).first_batches(1) as batches:
            batch = next(batches)[0].batch
        self._samples: dict[str | None, list[Any]] = batch if built.train.label else {None: batch}
        self._size = min(map(len, self._samples.values()))
        self._restore = preserved_state(task)

    def kinds(self) -> dict[str, Kind]:
        """What each term is, by its name."""
        first, second = (list(range(start, self._size // 2 * 2, 2)) for start in (0, 1))
        whole, again = self._values(first + second), self._values(first + second, seed=1)
        repeated = self._values(first + second)
        halves = [self._values(half) for half in (first, second)]
        once, twice = (self._average(first * times) for times in (1, 2))
        kinds: dict[str, Kind] = {}
        for name, value in whole.items():
            if value != repeated.get(name):  # under the same seeds
                kinds[name] = "stateful"
            elif once.get(name) and twice.get(name, 0) / once[name] > 1.6:
                kinds[name] = "sum"
            elif value != again.get(name):
                kinds[name] = "random"
            elif _is_close(value, sum(half.get(name, 0) for half in halves) / 2):
                kinds[name] = "mean"
            else:
                kinds[name] = "per object" if self._is_ratio_of_sums(name) else "other"
        return kinds

    def random(self) -> list[str]:
        """The names of the terms that change with the seed, and only with it."""
        first, repeated, reseeded = (self._values(range(self._size), seed) for seed in (0, 0, 1))
        return [name for name, value in first.items() if value == repeated.get(name) != reseeded.get(name)]

    def _is_ratio_of_sums(self, name: str) -> bool:
        """Two samples together show how their numbers of objects compare. That predicts the term if one comes twice."""
        verdicts = []
        for one, other in itertools.islice(itertools.pairwise(range(self._size)), 6):
            choices = [one, one], [other, other], [one, one, other, other], [one, one, other]
            a, b, both, more = (self._values(choice).get(name, 0) for choice in choices)
            if not _is_close(a, b):
                share = (both - b) / (a - b)  # the first sample's, of the objects
                is_between = -ROUNDING <= share <= 1 + ROUNDING
                verdicts.append(is_between and _is_close(more, b + (a - b) * 2 * share / (1 + share)))
        return 2 * sum(verdicts) >= len(verdicts) > 0

    def _average(self, places: Sequence[int]) -> dict[str, float]:
        draws = [self._values(places, seed) for seed in range(_DRAWS)]
        return {name: sum(draw.get(name, 0) for draw in draws) / _DRAWS for name in draws[0]}

    def _values(self, places: Sequence[int], seed: int = 0) -> dict[str, float]:
        task = self._built.task
        seed_task(task, seed, "check", device=self._device)
        chosen = {label: [copy.deepcopy(some[place]) for place in places] for label, some in self._samples.items()}
        batches = {label: task.collate(samples, 0) for label, samples in chosen.items()}
        found = all_terms(task, to_device(batches.get(None, batches), self._device))
        values = {name: term.item() for terms in reversed(found) for name, term in terms.items()}
        self._restore()
        return values


def _drops(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout > 0
    rate = getattr(module, "p", getattr(module, "drop_prob", 1))
    return any(word in type(module).__name__ for word in _DROPS) and bool(rate)


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=ROUNDING, abs_tol=1e-6)
