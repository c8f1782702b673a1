"""One training step. For each update: forward and backward over the micro-batches, clip, check, and step."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.parallel import DistributedDataParallel

from runner.config.ramps import Ramp
from runner.engine import seeding
from runner.engine.autocast import needs_fallbacks
from runner.engine.devices import Placement, apply_memory_format
from runner.engine.distributed.exchange import Exchange, share_extra_state
from runner.engine.distributed.gathering import Gathering
from runner.engine.distributed.group import Group
from runner.engine.loading.loader import MicroBatch
from runner.engine.losses import as_terms, weighted_sum, weights_at
from runner.engine.metrics import Metrics, NameClashes, merge_updates, reduce_metrics
from runner.engine.optim.freezing import freeze, train_mode
from runner.engine.optim.optimizers import Optimizers
from runner.engine.optim.schedules import Schedules
from runner.engine.optim.updates import KeptTensors, bind_updates
from runner.engine.randomness.loads import Labels
from runner.engine.randomness.tasks import generators_of, names_in_forward, preserved_state, seed_task
from runner.engine.resolve import ResolvedConfig
from runner.engine.serialization import stateful_modules
from runner.engine.task import Task, defines
from runner.engine.tensors import map_tensors
from runner.engine.timeline import Timeline

_Outputs = list[tuple[float, dict[str, Any]]]  # each micro-batch's weight, and its losses and logged values


class NonFiniteError(Exception):
    """An update's loss or gradient is NaN or infinite. Every rank raises it, before that update changes anything."""


class TrainStep:
    """Takes optimizer steps on a task. It needs no run directory, so `lr-find` uses it as the loop does.

    Args:
        task: The task to train. It is moved to the device, frozen and compiled in place.
        resolved: The config, with its optimizer classes.
        timeline: The run's length, for the schedules.
        placement: The kind of device and the precision.
        group: The ranks that take each step together.
    """

    def __init__(
        self, task: Task, resolved: ResolvedConfig, timeline: Timeline, placement: Placement, group: Group
    ) -> None:
        self.config, self.timeline, self.placement, self.group = resolved.config, timeline, placement, group
        self.device = placement.device(group.local_rank)
        self.task = task.to(self.device)
        apply_memory_format(task, self.config.system, placement)
        freeze(task, self.config.train.freeze)
        sync_batchnorm, has_updates = self.config.train.sync_batchnorm, bool(task.configure_updates())
        self.model = task if has_updates else group.wrap(task, self.device, sync_batchnorm)
        self._exchange = (
            Exchange(task, group, self.device, sync_batchnorm) if has_updates and group.world_size > 1 else None
        )
        if self.config.system.compile:
            task.compile()
        self.optimizers = Optimizers(resolved.optimizer_classes, self.config, task, placement.fuses_optimizers)
        self.updates = bind_updates(self.config, task)
        self.scaler = torch.GradScaler(self.device.type, enabled=placement.precision == "fp16")
        self.schedules = Schedules(self.config, timeline, resolved.schedule_classes)
        self.lr_factor: Callable[[int], float] | None = None
        """If it is set, it gives for a step what all learning rates are multiplied by, in place of the schedules."""
        self.loss_weights: dict[str, float] = {}
        """The weight of each loss term in the latest step."""
        self.metrics: Metrics = {}
        """The latest step's metrics, as far as it got. A dump records them if the step fails."""
        self.update = self.updates[0]
        """The update that is being made, or was made last."""
        self.gathering = Gathering(group, accumulates=False)
        self._optimizers_of = {update: self.optimizers.owning(update.parameters) for update in self.updates}
        self._parameters = [parameter for parameter in task.parameters() if parameter.requires_grad]
        self._generators, self._untried = generators_of(task), set(self.updates)
        self._kept: KeptTensors | None = None
        self._owners: dict[str, str] = {}
        self._ramped = [term for term, weight in self.config.loss.items() if isinstance(weight, Ramp)]
        self._clashes = NameClashes()
        self._has_extra_state = bool(stateful_modules(task))
        self._has_hook = defines(type(task), "configure_after_step")
        self._fallbacks = placement.precision != "fp32" and needs_fallbacks(task, names_in_forward(task))
        self.train_mode()

    def __call__(self, micro_batches: list[MicroBatch], step: int) -> Metrics:
        """Train on this rank's `micro_batches` of one global batch, after `step` finished steps.

        Returns the global batch's metrics, which are the same on every rank.
        """
        self.metrics = scheduled = self._apply_schedules(step)
        if self._has_extra_state:
            share_extra_state(self.task, self.group)
        if self._exchange:
            self._exchange.share_buffers()
        if len(self.updates) > 1:  # they all get the same batch, in which one may leave something for the next
            micro_batches = [one._replace(prefetched=one.on(self.device)) for one in micro_batches]
            self._kept = KeptTensors(self.task)
        self.gathering.accumulates = self.config.train.accumulate > 1 or len(micro_batches) > 1
        made: dict[str | None, Metrics] = {}
        for update in self.updates:
            if update.is_due(step):
                self.update = update
                own = made[update.name] = self._compute_gradients(micro_batches, step)
                self.metrics = merge_updates(made, self._owners) | scheduled
                self._apply(own, lambda: self._compute_gradients(micro_batches, step)["loss"])
        if self._has_hook:
            seed_task(self.task, self.config.train.seed, "after step", step, device=self.device)
            with torch.no_grad():
                self.task.configure_after_step()
        return self.metrics

    def _apply(self, metrics: Metrics, closure: Callable[[], float]) -> None:
        """Change the update's parameters, unless its `metrics` forbid it. Only L-BFGS and its like call `closure`."""
        loss, grad_norm = metrics["loss"], metrics["grad_norm"]
        of_update = f" of the update {self.update.name}" if self.update.name else ""
        if not math.isfinite(loss):
            raise NonFiniteError(f"the loss{of_update} is {loss}")
        # In fp16, gradients overflow whenever the loss scale is too high. The update is then left out.
        overflowed = not math.isfinite(grad_norm)
        if overflowed and self.scaler.get_scale() <= 1:  # outside fp16 the scale is always 1
            raise NonFiniteError(f"the gradient's norm{of_update} is {grad_norm}")
        if not overflowed:
            self.optimizers.step(closure, self._optimizers_of[self.update])
        self.scaler.update()

    def _apply_schedules(self, step: int) -> Metrics:
        """Set the step's learning rates and loss weights. Returns the rates and the ramped weights, as metrics."""
        self.loss_weights = weights_at(self.config, self.timeline, step)
        if self.lr_factor:
            rates = self.optimizers.scale_learning_rates(self.lr_factor(step))
        else:
            rates = self.optimizers.scale_learning_rates(
                self.schedules.factor(step), self.schedules.group_factors(step)
            )
        for term in self._ramped:
            rates[f"weight/{term}"] = float(self.loss_weights[term])
        return rates

    def _compute_gradients(self, micro_batches: list[MicroBatch], step: int) -> Metrics:
        """Leave the global batch's clipped gradient in the update's parameters. Returns its losses and its norm."""
        labels = step_labels(self.config.train.seed, step, self.group.rank, self.update.name)
        outputs = self._first_pass(micro_batches, labels) if self.update in self._untried else None
        if outputs is None:
            self._generators.seed(self.task, *labels)
            outputs = self._forward_backward(micro_batches, labels)
        if self._exchange:
            self._exchange.average_gradients(self.update.parameters)
        for optimizer in self._optimizers_of[self.update]:
            self.scaler.unscale_(optimizer)
        return reduce_metrics(outputs, self._clip_gradients(), self.group)

    def _first_pass(self, micro_batches: list[MicroBatch], labels: Labels) -> _Outputs | None:
        """Run an update's first pass with the task's own generators unseeded. If it uses any, undo it: return None.

        `forward` may make a generator at its first call, or draw a fixed table from one. Either must come before the
        first seeding, or it would depend on the step at which the run was resumed.
        """
        self._untried.remove(self.update)
        if not self.group.all_reduce_max(self._generators.may_draw)[0]:
            return None
        states, restore = self._generators.states(), preserved_state(self.task)
        outputs = self._forward_backward([copied(one) for one in micro_batches], labels, keeps_graph=bool(self._kept))
        drew = states != self._generators.states()
        # With several updates it is always undone, since the later ones must find what this one leaves in the batch.
        if not self.group.all_reduce_max(bool(self._generators.find_new(self.task) or self._kept) or drew)[0]:
            return outputs
        restore()
        return None

    def _forward_backward(self, micro_batches: list[MicroBatch], labels: Labels, keeps_graph: bool = False) -> _Outputs:
        """Seed the global generators from the `labels`, and accumulate the gradients of the `micro_batches`."""
        seeding.seed_all(*labels, device=self.device)
        for parameter in self._parameters:
            parameter.grad = None
        outputs, name = [], self.update.name
        call, inputs = ({"update": name}, self.update.parameters) if name else ({}, None)
        for number, micro_batch in enumerate(micro_batches):
            with self._gradient_sync(enabled=number == len(micro_batches) - 1):
                if self._kept:
                    self._kept.enter(number)
                logged = vars(self.task)["_logged"] = {}  # what `Task.log` writes into
                self.gathering.is_filler = not micro_batch.weight
                with self.placement.autocast(self._fallbacks), self.gathering:
                    terms = as_terms(self.model(micro_batch.on(self.device), **call))
                    loss = weighted_sum(terms, self.loss_weights)
                vars(self.task)["_logged"] = None
                if self._kept:
                    self._kept.leave(number)
                weight = micro_batch.weight * self.group.world_size  # DDP divides by the world size
                scaled = self.scaler.scale(loss if weight == 1 else loss * weight)
                scaled.backward(inputs=inputs, retain_graph=keeps_graph)
            if self.group.is_main:
                self._clashes.check(tuple(terms), tuple(logged))
            values = {"loss": loss, **logged, **terms}
            values["loss"] = loss  # the total keeps its name, also where a term or a logged value has the same
            outputs.append((micro_batch.weight, values))
        return outputs

    def _gradient_sync(self, enabled: bool) -> AbstractContextManager[Any]:
        """Ranks exchange gradients once in a step, after its last micro-batch."""
        if enabled or not isinstance(self.model, DistributedDataParallel):
            return nullcontext()
        return self.model.no_sync()

    def _clip_gradients(self) -> Tensor:
        """Apply `train/clip`, and return the norm from before it."""
        gradients = []
        for parameter in self.update.parameters:
            if (gradient := parameter.grad) is not None and gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradients.append(parameter.grad.values())
            elif gradient is not None:
                gradients.append(gradient)
        if not gradients:
            return torch.zeros((), device=self.device)
        if self.config.train.clip is None and self.device.type == "cpu":  # sorting them into groups gains nothing here
            return cast(Tensor, vector_norm(torch.stack([vector_norm(gradient) for gradient in gradients])))
        norm = torch.nn.utils.get_total_norm(gradients)
        if self.config.train.clip is not None:
            torch.nn.utils.clip_grads_with_norm_(self.update.parameters, self.config.train.clip, norm)
        return norm

    def skip(self) -> None:
        """Give up a step that raised `NonFiniteError`, so that the next one can be taken."""
        self.scaler.update()

    def train_mode(self) -> None:
        """Switch the task to train mode, but for its frozen parts."""
        train_mode(self.task, self.config.train.freeze)

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint's entries for the optimizers, the schedules and fp16's gradient scaler."""
        state = self.optimizers.state_dict() | self.schedules.state_dict() | {"scaler": self.scaler.state_dict()}
        return state | ({"metric_owners": dict(self._owners)} if self._owners else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore them from the checkpoint `state`."""
        self.schedules.load_state_dict(state)
        self._owners = dict(state.get("metric_owners", {}))
        if "optimizer" in state:  # a finetune's first checkpoint has only weights
            self.optimizers.load_state_dict(state)
            if state["scaler"]:  # a fork's parent need not have used fp16
                self.scaler.load_state_dict(state["scaler"])


def step_labels(seed: int, step: int, rank: int, update: str | None) -> Labels:
    """What the generators of one `rank` are seeded from for an `update` after `step` steps, in a run of this `seed`."""
    return (seed, "step", step, rank) if update is None else (seed, "step", step, rank, update)


def copied(micro_batch: MicroBatch) -> MicroBatch:
    """A copy of `micro_batch` for a pass that may be repeated, since `forward` may change its batch in place."""
    batch = micro_batch.batch if micro_batch.prefetched is None else micro_batch.prefetched
    return micro_batch._replace(batch=map_tensors(batch, Tensor.clone), prefetched=None)
