"""One optimizer step."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from runner.config.ramps import Ramp
from runner.engine import seeding
from runner.engine.batches import Piece
from runner.engine.buffers import BufferCopy
from runner.engine.devices import Placement, to_device
from runner.engine.freezing import freeze, train_mode
from runner.engine.group import Group
from runner.engine.losses import as_terms, weighted_sum, weights_at
from runner.engine.optimizers import Optimizers
from runner.engine.recipe import Recipe
from runner.engine.schedules import rate_factor
from runner.engine.task import Task
from runner.engine.timeline import Timeline

Figures = dict[str, float]


class NonFiniteError(Exception):
    """The step's loss or gradient is NaN or infinite. Every rank raises it, before any weight has changed."""


class Stepper:
    def __init__(self, task: Task, recipe: Recipe, timeline: Timeline, placement: Placement, group: Group) -> None:
        self.config, self.timeline, self.placement, self.group = recipe.config, timeline, placement, group
        self.device = placement.device(group.local_rank)
        self.task = task.to(self.device)
        freeze(task, self.config.train.freeze)
        self.module = group.wrap(task, self.device, self.config.train.sync_batchnorm)
        self.optimizers = Optimizers(recipe.optimizer_classes, self.config, task)
        self.scaler = torch.GradScaler(self.device.type, enabled=placement.precision == "fp16")
        self.rate_factor: Callable[[int], float] = functools.partial(rate_factor, self.config.schedule, timeline)
        self.figures: Figures = {}
        """Of the latest step, as far as it got."""
        self.loss_weights: dict[str, float] = {}
        self._ramped = [term for term, weight in self.config.loss.items() if isinstance(weight, Ramp)]
        self._weights = [weight for weight in task.parameters() if weight.requires_grad]
        self._buffers = BufferCopy(task)
        self.train_mode()

    def step(self, pieces: list[Piece], step: int) -> Figures:
        """Take the step that follows `step` finished ones."""
        self.loss_weights = weights_at(self.config, self.timeline, step)
        self.figures = self.optimizers.scale_rates(self.rate_factor(step))
        self.figures |= {f"weight/{term}": self.loss_weights[term] for term in self._ramped}
        self._buffers.take()
        try:
            self.figures = self._gradient(pieces, step) | self.figures
            overflowed = not math.isfinite(self.figures["grad_norm"])
            if not math.isfinite(self.figures["loss"]):
                raise NonFiniteError(f"the loss is {self.figures['loss']}")
            # With fp16, an overflow is how the scaler finds its scale, unless no scale helps.
            if overflowed and not (self.scaler.is_enabled() and self.scaler.get_scale() > 1):
                raise NonFiniteError(f"the gradient's norm is {self.figures['grad_norm']}")
        except Exception:
            self._buffers.put_back()  # the forward pass has already changed BatchNorm's statistics
            raise
        for optimizer in () if overflowed else self.optimizers:
            if self.optimizers.needs_closure:
                optimizer.step(lambda: self._gradient(pieces, step)["loss"])
            else:
                optimizer.step()
        self.scaler.update()
        return self.figures

    def _gradient(self, pieces: list[Piece], step: int) -> Figures:
        """Leave the global batch's clipped gradient in the weights."""
        seeding.seed_all(self.config.train.seed, "step", step, self.group.rank, device=self.device)
        for weight in self._weights:
            weight.grad = None
        mine = []
        for number, piece in enumerate(pieces, 1):
            with self._synchronised(number == len(pieces)):
                logged: dict[str, Any] = {}
                self.task._logged = logged
                with self.placement.autocast():
                    terms = as_terms(self.module(to_device(piece.batch, self.device)))
                    loss = weighted_sum(terms, self.loss_weights)
                self.task._logged = None
                share = piece.weight * self.group.size  # DDP divides by the number of ranks
                self.scaler.scale(loss if share == 1 else loss * share).backward()
            mine.append((piece.weight, {"loss": loss, **logged, **terms} | {"loss": loss}))
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = self._clip()
        numbers = [(weight, {key: _number(value) for key, value in found.items()}) for weight, found in mine]
        return _mean([part for rank in self.group.everyone(numbers) for part in rank]) | {"grad_norm": norm}

    def _synchronised(self, now: bool) -> AbstractContextManager[Any]:
        """Ranks exchange gradients once a step, after the last piece."""
        return self.module.no_sync() if isinstance(self.module, DistributedDataParallel) and not now else nullcontext()

    def _clip(self) -> float:
        gradients = []
        for weight in self._weights:
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.coalesce()
                gradients.append(weight.grad.values())
            elif weight.grad is not None:
                gradients.append(weight.grad)
        norm = torch.nn.utils.get_total_norm(gradients)
        if gradients and self.config.train.clip is not None:
            torch._foreach_mul_(gradients, (self.config.train.clip / (norm + 1e-6)).clamp(max=1.0))
        return norm.item()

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


def _number(value: Tensor | float) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)


def _mean(parts: list[tuple[float, Figures]]) -> Figures:
    """Each figure over the pieces that have it, weighted by their samples."""
    if len(parts) == 1:
        return parts[0][1]
    sums: Figures = defaultdict(float)
    weights: Figures = defaultdict(float)
    for weight, figures in parts:
        for key, value in figures.items():
            sums[key] += weight * value
            weights[key] += weight
    return {key: total / weights[key] for key, total in sums.items() if weights[key]}
