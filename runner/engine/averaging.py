"""Averages of the weights, which are scored and kept in their place: `train/ema` and `train/swa`."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from runner.engine import seeding
from runner.engine.batches import Fetcher, loading, training_orders
from runner.engine.devices import to_device
from runner.engine.step import Stepper


class Average:
    """Until its first update, and with neither method switched on, it leaves the task as it is."""

    def __init__(self, stepper: Stepper, fetcher: Fetcher) -> None:
        self.stepper, self.fetcher, self.task = stepper, fetcher, stepper.task
        self.train, timeline = stepper.config.train, stepper.timeline
        self._weights: dict[str, Tensor] = {}
        self._count = 0
        self._statistics_are_stale = False
        self._first_step = (
            self.train.swa.in_steps(timeline.steps_per_epoch, timeline.total_steps) if self.train.swa else 0
        )

    def after_step(self, step: int) -> None:
        timeline = self.stepper.timeline
        if self.train.ema is not None:
            self._update(1 - self.train.ema)
        elif self.train.swa:
            since, every = step - self._first_step, timeline.steps(self.train.swa_every)
            if (since > 0 and since % every == 0) or step == timeline.total_steps:
                self._update(1 / (self._count + 1))
                self._statistics_are_stale = True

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
        return {
            "averaged": {name: tensor.cpu() for name, tensor in self._weights.items()},
            "averaged_count": self._count,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights = {name: tensor.to(self.stepper.device) for name, tensor in state.get("averaged", {}).items()}
        self._count = state.get("averaged_count", 0)
        self._statistics_are_stale = bool(self._weights and self.train.swa)

    def _live(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.task.state_dict().items() if isinstance(value, Tensor)}

    @torch.no_grad()
    def _update(self, share: float) -> None:
        live = self._live()
        if not self._weights:
            self._weights = {name: tensor.clone() for name, tensor in live.items()}
        else:
            # Counters cannot be averaged, and a mask of -inf would turn into NaN.
            norms = {name for name, _ in self._norms()}
            weights = dict(self.task.named_parameters(remove_duplicate=False))
            moving = [
                n for n, t in live.items() if t.is_floating_point() and (n in weights or n.rpartition(".")[0] in norms)
            ]
            torch._foreach_lerp_([self._weights[name] for name in moving], [live[name] for name in moving], share)
            _copy({name: self._weights[name] for name in live.keys() - set(moving)}, live)
        self._count += 1

    def _norms(self) -> Iterator[tuple[str, _BatchNorm]]:
        modules = self.task.named_modules(remove_duplicate=False)
        return (
            (name, module) for name, module in modules if isinstance(module, _BatchNorm) and module.track_running_stats
        )

    @torch.no_grad()
    def _measure_statistics(self) -> None:
        """Averaged weights give activations that training never saw, so BatchNorm's statistics are taken anew."""
        stepper, placement = self.stepper, self.stepper.placement
        stepper.train_mode()
        norms = {name: norm for name, norm in self._norms() if norm.training}  # a frozen layer keeps its own
        momenta = {norm: norm.momentum for norm in norms.values()}
        batches = min(self.train.swa_batches, stepper.timeline.steps_per_epoch) if norms else 0
        orders = list(itertools.islice(training_orders(stepper.timeline, 0, stepper.group, self.task), batches))
        try:
            for norm in momenta:
                norm.reset_running_stats()
                norm.momentum = None  # a plain mean over the batches
            with loading(self.fetcher, orders, min(placement.workers, batches), placement.kind == "cuda") as stream:
                for number, pieces in enumerate(stream):
                    seeding.seed_all(self.train.seed, "swa", number, stepper.group.rank, device=stepper.device)
                    with placement.autocast():
                        for piece in pieces:
                            self.task(to_device(piece.batch, stepper.device))
        finally:
            for norm, momentum in momenta.items():
                norm.momentum = momentum
        _copy({name: kept for name, kept in self._weights.items() if name.rpartition(".")[0] in norms}, self._live())
        self._statistics_are_stale = False


def _copy(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])
