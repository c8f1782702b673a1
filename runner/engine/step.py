"""One optimizer step."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from runner.config.ramps import Ramp
from runner.engine import seeding
from runner.engine.buffers import BufferBackup, buffer_slots
from runner.engine.devices import Placement, lay_out
from runner.engine.distributed.group import Group
from runner.engine.loading.loader import MicroBatch
from runner.engine.losses import as_terms, weighted_sum, weights_at
from runner.engine.metrics import Metrics, Unread, read
from runner.engine.optim.freezing import freeze, train_mode
from runner.engine.optim.optimizers import Optimizers
from runner.engine.optim.schedules import lr_factor
from runner.engine.resolve import ResolvedConfig
from runner.engine.task import Task
from runner.engine.timeline import Timeline

_NOTHING = nullcontext()


class NonFiniteError(Exception):
    """The step's loss or gradient is NaN or infinite. Every rank raises it, before any weight has changed."""


class TrainStep:
    def __init__(
        self, task: Task, resolved: ResolvedConfig, timeline: Timeline, placement: Placement, group: Group
    ) -> None:
        self.config, self.timeline, self.placement, self.group = resolved.config, timeline, placement, group
        self.device = placement.device(group.local_rank)
        self.task = task.to(self.device)
        lay_out(task, self.config.system, placement)
        freeze(task, self.config.train.freeze)
        self.module = group.wrap(task, self.device, self.config.train.sync_batchnorm)
        if self.config.system.compile:
            task.compile()
        self.optimizers = Optimizers(resolved.optimizer_classes, self.config, task, fused=placement.runs_ahead)
        self.scaler = torch.GradScaler(self.device.type, enabled=placement.precision == "fp16")
        self.lr_factor: Callable[[int], float] = functools.partial(lr_factor, self.config.schedule, timeline)
        self.metrics: Metrics = {}
        """Of the latest step, as far as it got."""
        self.loss_weights: dict[str, float] = {}
        self._ramped = [term for term, weight in self.config.loss.items() if isinstance(weight, Ramp)]
        self._weights = [weight for weight in task.parameters() if weight.requires_grad]
        self._buffers = BufferBackup(buffer_slots(task))
        self._scales = self.scaler.is_enabled()
        self.train_mode()

    def step(self, micro_batches: list[MicroBatch], step: int) -> Metrics:
        """Take the step that follows `step` finished ones, and look at its loss before any weight changes."""
        self._set_rates(step)
        self._buffers.take()
        try:
            (self.metrics,) = read([self._gradient(micro_batches, step)], self.group)
            overflowed = not math.isfinite(self.metrics["grad_norm"])
            if not math.isfinite(self.metrics["loss"]):
                raise NonFiniteError(f"the loss is {self.metrics['loss']}")
            # With fp16, an overflow is how the scaler finds its scale, unless no scale helps.
            if overflowed and not (self._scales and self.scaler.get_scale() > 1):
                raise NonFiniteError(f"the gradient's norm is {self.metrics['grad_norm']}")
        except Exception:
            self._buffers.put_back()  # the forward pass has already changed BatchNorm's statistics
            raise
        if not overflowed:
            self.optimizers.step(lambda: read([self._gradient(micro_batches, step)], self.group)[0]["loss"])
        self.scaler.update()
        return self.metrics

    def step_ahead(self, micro_batches: list[MicroBatch], step: int, halted: Tensor) -> Unread:
        """The same step, without waiting for the device. If it is not finite it sets `halted`, which stops updates."""
        self._set_rates(step)
        unread = self._gradient(micro_batches, step, spread_nan=True)
        halted.masked_fill_(~unread.norm.isfinite(), 1)
        self.optimizers.step_unless(halted)
        self.scaler.update()
        return unread

    def _set_rates(self, step: int) -> None:
        self.loss_weights = weights_at(self.config, self.timeline, step)
        self.metrics = self.optimizers.scale_rates(self.lr_factor(step))
        for term in self._ramped:
            self.metrics[f"weight/{term}"] = float(self.loss_weights[term])

    def _gradient(self, micro_batches: list[MicroBatch], step: int, spread_nan: bool = False) -> Unread:
        """Leave the global batch's clipped gradient in the weights."""
        seeding.seed_all(self.config.train.seed, "step", step, self.group.rank, device=self.device)
        for weight in self._weights:
            weight.grad = None
        mine, attributes = [], vars(self.task)  # a module's own __setattr__ is slow
        for number, micro_batch in enumerate(micro_batches, 1):
            with self._synchronised(number == len(micro_batches)):
                logged = attributes["_logged"] = {}
                with self.placement.autocast():
                    terms = as_terms(self.module(micro_batch.on(self.device)))
                    loss = weighted_sum(terms, self.loss_weights)
                attributes["_logged"] = None
                share = micro_batch.weight * self.group.world_size  # DDP divides by the number of ranks
                scaled = loss if share == 1 else loss * share
                if spread_nan:  # through the gradient, every rank's device learns of one rank's loss
                    scaled = scaled * (loss.detach() * 0 + 1)
                (self.scaler.scale(scaled) if self._scales else scaled).backward()
            mine.append((micro_batch.weight, {"loss": loss, **logged, **terms} | {"loss": loss}))
        for optimizer in self.optimizers if self._scales else ():
            self.scaler.unscale_(optimizer)
        return Unread(mine, self._clip(), self.metrics)

    def _synchronised(self, now: bool) -> AbstractContextManager[Any]:
        """Ranks exchange gradients once a step, after the last piece."""
        return self.module.no_sync() if not now and isinstance(self.module, DistributedDataParallel) else _NOTHING

    def _clip(self) -> Tensor:
        gradients = []
        for weight in self._weights:
            if (gradient := weight.grad) is not None and gradient.is_sparse:
                weight.grad = gradient.coalesce()
                gradients.append(weight.grad.values())
            elif gradient is not None:
                gradients.append(gradient)
        if not gradients:
            return torch.zeros((), device=self.device)
        norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if self.config.train.clip is not None:
            torch._foreach_mul_(gradients, (self.config.train.clip / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def skip(self) -> None:
        """Carry on after a NonFiniteError."""
        self.scaler.update()

    def train_mode(self) -> None:
        train_mode(self.task, self.config.train.freeze)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizers.state_dict() | {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "optimizer" in state:  # a finetune's first checkpoint has only weights
            self.optimizers.load_state_dict(state)
            if state["scaler"]:  # a fork's parent need not have used fp16
                self.scaler.load_state_dict(state["scaler"])
