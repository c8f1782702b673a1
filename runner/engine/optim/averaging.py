"""Averages of the weights, which are scored and kept in their place: `train/ema` and `train/swa`."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from runner.engine import seeding
from runner.engine.buffers import Slot
from runner.engine.loading.loader import Fetcher, load_batches
from runner.engine.loading.sampler import training_indices
from runner.engine.step import TrainStep


class WeightAverage:
    """Until its first update, and with neither method switched on, it leaves the task as it is."""

    def __init__(self, train_step: TrainStep, fetcher: Fetcher) -> None:
        self.train_step, self.fetcher, self.task = train_step, fetcher, train_step.task
        self.train, timeline = train_step.config.train, train_step.timeline
        self._weights: dict[str, Tensor] = {}
        self.count = 0
        self._statistics_are_stale = False
        self._first_step = (
            self.train.swa.in_steps(timeline.steps_per_epoch, timeline.total_steps) if self.train.swa else 0
        )

    @property
    def has_begun(self) -> bool:
        """False while a moving average awaits its first update."""
        return self.train.ema is None or bool(self._weights)

    def after_update(self, halted: Tensor | None = None) -> None:
        """For the moving average. With `halted` set on the device, the averaged weights stay as they are."""
        if self.train.ema is not None:
            self._update(1 - self.train.ema, halted)

    def after_step(self, step: int) -> None:
        if self.train.swa and self.next_due(step - 1) == step:
            self._update(1 / (self.count + 1), None)
            self._statistics_are_stale = True

    def next_due(self, step: int) -> float:
        """The first step after this one that joins the plain average."""
        if not self.train.swa:
            return math.inf
        timeline = self.train_step.timeline
        every = timeline.steps(self.train.swa_every)
        return min(self._first_step + (max(step - self._first_step, 0) // every + 1) * every, timeline.total_steps)

    def buffer_slots(self) -> list[Slot]:
        """The moving averages that `halted` does not protect, since a buffer may itself have become NaN."""
        weights = dict(self.task.named_parameters(remove_duplicate=False))
        return [(self._weights, name) for name in self._weights if name not in weights] if self.train.ema else []

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block the task has the averaged weights."""
        if not self._weights:
            yield
            return
        live = self._live()
        own = {name: tensor.clone() for name, tensor in live.items()}
        _copy(live, self._weights)
        try:
            if self._statistics_are_stale:
                self._measure_statistics()
            yield
        finally:
            _copy(self._live(), own)

    def complete(self) -> None:
        """Make the average fit to be saved as a run's last word."""
        with self.applied():
            pass

    def state_dict(self) -> dict[str, Any]:
        if not self._weights:
            return {}
        return {"averaged": self._weights, "averaged_count": self.count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        live = self._live()  # for the device and the layout
        self._weights = {name: torch.empty_like(live[name]).copy_(t) for name, t in state.get("averaged", {}).items()}
        self.count = state.get("averaged_count", 0)
        self._statistics_are_stale = bool(self._weights and self.train.swa)

    def _live(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.task.state_dict().items() if isinstance(value, Tensor)}

    @torch.no_grad()
    def _update(self, share: float, halted: Tensor | None) -> None:
        live = self._live()
        if not self._weights:
            self._weights = {name: tensor.clone() for name, tensor in live.items()}
        else:
            averages, news = [self._weights[name] for name in self._moving], [live[name] for name in self._moving]
            if self.train_step.optimizers.can_be_halted:  # a fused lerp takes its share only from the host
                changes = torch._foreach_sub(news, averages)
                torch._foreach_mul_(changes, share)
                if halted is not None:
                    torch._foreach_mul_(changes, 1 - halted)
                torch._foreach_add_(averages, changes)
            else:
                torch._foreach_lerp_(averages, news, share)
            _copy({name: self._weights[name] for name in live.keys() - set(self._moving)}, live)
        self.count += 1

    @functools.cached_property
    def _moving(self) -> list[str]:
        """Counters cannot be averaged, and a mask of -inf would turn into NaN."""
        norms, weights = dict(self._norms()), dict(self.task.named_parameters(remove_duplicate=False))
        floats = [name for name, tensor in self._live().items() if tensor.is_floating_point()]
        return [name for name in floats if name in weights or name.rpartition(".")[0] in norms]

    def _norms(self) -> Iterator[tuple[str, _BatchNorm]]:
        modules = self.task.named_modules(remove_duplicate=False)
        return (
            (name, module) for name, module in modules if isinstance(module, _BatchNorm) and module.track_running_stats
        )

    @torch.no_grad()
    def _measure_statistics(self) -> None:
        """Averaged weights give activations that training never saw, so BatchNorm's statistics are taken anew."""
        train_step, placement = self.train_step, self.train_step.placement
        train_step.train_mode()
        norms = {name: norm for name, norm in self._norms() if norm.training}  # a frozen layer keeps its own
        momenta = {norm: norm.momentum for norm in norms.values()}
        batches = min(self.train.swa_batches, train_step.timeline.steps_per_epoch) if norms else 0
        indices = list(itertools.islice(training_indices(train_step.timeline, 0, train_step.group, self.task), batches))
        try:
            for norm in momenta:
                norm.reset_running_stats()
                norm.momentum = None  # a plain mean over the batches
            with load_batches(
                self.fetcher, indices, min(placement.workers, batches), placement.kind == "cuda"
            ) as stream:
                for number, micro_batches in enumerate(stream):
                    seeding.seed_all(self.train.seed, "swa", number, train_step.group.rank, device=train_step.device)
                    with placement.autocast():
                        for micro_batch in micro_batches:
                            self.task(micro_batch.on(train_step.device))
        finally:
            for norm, momentum in momenta.items():
                norm.momentum = momentum
        _copy({name: kept for name, kept in self._weights.items() if name.rpartition(".")[0] in norms}, self._live())
        self._statistics_are_stale = False


def _copy(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])
