"""Averages of the weights, which are scored and kept in place of the trained ones: `train/ema` and `train/swa`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import get_ema_multi_avg_fn, get_swa_multi_avg_fn

from runner.engine.loading.sources import BatchSource
from runner.engine.optim.freezing import train_mode
from runner.engine.randomness.tasks import seed_task
from runner.engine.task import Task, calls_of


class WeightAverage:
    """The exponential moving average (EMA) or the stochastic weight average (SWA) of the weights of `task`.

    SWA estimates BatchNorm's statistics anew, on batches from `loader`. Until the first update, and with neither method
    switched on, the average leaves the task as it is.
    """

    def __init__(self, task: Task, loader: BatchSource) -> None:
        self.task, self.loader, self.timeline, self.train = task, loader, loader.timeline, loader.timeline.train
        self.count = 0
        """The number of updates so far."""
        self._weights: dict[str, Tensor] = {}
        self._statistics_are_stale = False

    def update_ema(self) -> None:
        """Move the EMA towards the task's weights. Call it after each optimizer step that was not skipped."""
        if self.train.ema is not None:
            self._update(get_ema_multi_avg_fn(self.train.ema))

    def update_swa(self, step: int) -> None:
        """Add the weights after `step` steps to the SWA, at each `train/swa_every` from `train/swa` and at the end."""
        if not self.train.swa:
            return
        timeline = self.timeline
        since = step - timeline.point(self.train.swa)
        is_due = since > 0 and timeline.ends(self.train.swa_every, step if timeline.sizes else since)
        if step == timeline.total_steps or is_due:
            self._update(get_swa_multi_avg_fn())
            self._statistics_are_stale = True

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the task the averaged weights inside the block, and its own back afterwards."""
        if not self._weights:
            yield
            return
        live = self._live()
        own = {name: tensor.clone() for name, tensor in live.items()}
        _copy(live, self._weights)
        try:
            if self._statistics_are_stale:
                self._estimate_statistics()
            yield
        finally:
            _copy(self._live(), own)

    def finalise(self) -> None:
        """Bring the average's BatchNorm statistics up to date, for the run's last checkpoint."""
        with self.applied():
            pass

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint's entries for the average, once there is one."""
        if not self._weights:
            return {}
        return {"averaged": self._weights, "averaged_count": self.count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the average from the checkpoint `state`."""
        live = self._live()  # for the device and the memory format
        self._weights = {name: torch.empty_like(live[name]).copy_(t) for name, t in state.get("averaged", {}).items()}
        self.count = state.get("averaged_count", 0)
        self._statistics_are_stale = bool(self._weights and self.train.swa)

    def _live(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.task.state_dict().items() if isinstance(value, Tensor)}

    @torch.no_grad()
    def _update(self, move: Callable[[list[Tensor], list[Tensor], int], None]) -> None:
        """Let `move` take the average towards the task's weights."""
        live = self._live()
        if not self._weights:
            self._weights = {name: tensor.clone() for name, tensor in live.items()}
        else:
            names = self._averaged_names
            move([self._weights[name] for name in names], [live[name] for name in names], self.count)
            _copy({name: self._weights[name] for name in live.keys() - set(names)}, live)
        self.count += 1

    @functools.cached_property
    def _averaged_names(self) -> list[str]:
        """Other buffers are copied: a counter cannot be averaged, and a mask of -inf would turn into NaN."""
        norms, parameters = dict(self._norms()), dict(self.task.named_parameters(remove_duplicate=False))
        floats = [name for name, tensor in self._live().items() if tensor.is_floating_point()]
        return [name for name in floats if name in parameters or name.rpartition(".")[0] in norms]

    def _norms(self) -> Iterator[tuple[str, _BatchNorm]]:
        modules = self.task.named_modules(remove_duplicate=False)
        return (
            (name, module) for name, module in modules if isinstance(module, _BatchNorm) and module.track_running_stats
        )

    @torch.no_grad()
    def _estimate_statistics(self) -> None:
        """Averaged weights give activations that training never saw, so BatchNorm's statistics are taken anew."""
        loader = self.loader
        train_mode(self.task, self.train.freeze)
        norms = {name: norm for name, norm in self._norms() if norm.training}  # a frozen layer keeps its own
        momenta = {norm: norm.momentum for norm in norms.values()}
        count = min(self.train.swa_batches, self.timeline.steps_per_epoch) if norms else 0
        try:
            for norm in momenta:
                norm.reset_running_stats()
                norm.momentum = None  # a plain mean over the batches
            with loader.first_batches(count) as batches:
                for number, micro_batches in enumerate(batches):
                    seed_task(self.task, self.train.seed, "swa", number, loader.rank, device=loader.device)
                    with loader.placement.autocast():
                        for micro_batch in micro_batches:
                            batch = micro_batch.on(loader.device)
                            for call in calls_of(self.task):
                                self.task(batch, **call)
        finally:
            for norm, momentum in momenta.items():
                norm.momentum = momentum
        _copy({name: kept for name, kept in self._weights.items() if name.rpartition(".")[0] in norms}, self._live())
        self._statistics_are_stale = False


def _copy(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])
