"""The training loop, which every rank runs."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

from runner import logs
from runner.engine.checkpoint.checkpointer import Checkpointer
from runner.engine.checkpoint.format import State, load_checkpoint
from runner.engine.devices import kernels
from runner.engine.distributed.group import Group
from runner.engine.evaluation import Evaluator, Scores
from runner.engine.job import Job, TaskAndData
from runner.engine.loading.loader import Fetcher, MicroBatch, load_batches, prefetch_to_device
from runner.engine.loading.sampler import training_indices
from runner.engine.metrics import Metrics
from runner.engine.monitoring.callbacks import Callbacks
from runner.engine.monitoring.profiler import Profiler
from runner.engine.monitoring.progress import ProgressDisplay, Speed
from runner.engine.monitoring.statistics import Statistics
from runner.engine.nonfinite import NonFiniteGuard
from runner.engine.optim.averaging import WeightAverage
from runner.engine.resolve import resolve_config
from runner.engine.step import TrainStep
from runner.engine.strides import Strider
from runner.engine.timeline import Timeline, Trigger
from runner.engine.validator import Validator
from runner.system.memory import freed_memory_kept
from runner.system.signals import StopRequest

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, job: Job, built: TaskAndData, group: Group, stop: StopRequest) -> None:
        self.job, self.group, self.stop = job, group, stop
        self.config, self.task = config, task = built.config, built.task
        self.timeline = timeline = Timeline.of(config.train, built.train.size)
        state = load_checkpoint(job.checkpoint, verify=False) if job.checkpoint else {}
        if state:
            task.load_state_dict(state["model"])
        self.step = self.saved_step = self.first_step = int(state.get("step", 0))
        task.progress = timeline.progress(self.step)

        self.fetcher = Fetcher(built.train, task.collate, config.train.seed)
        self.train_step = TrainStep(task, built.resolved, timeline, job.placement, group)
        self.guard = NonFiniteGuard(job, self.train_step)
        self.average = WeightAverage(self.train_step, self.fetcher)
        self.strider = Strider(self.train_step, self.guard, self.average)
        self.checkpointer = self.statistics = self.callbacks = self.validator = self.profile = None
        if group.is_main:
            self.checkpointer = Checkpointer(job.directory, job.record, config, job.info, task, state.get("journal", 0))
            self.statistics = Statistics(self.checkpointer, timeline, len(job.placement.gpus()))
            self.callbacks = Callbacks(job, built.resolved, task, timeline)
            self.profile = Profiler(job, self.step, timeline) if job.profile else None
        if built.val:
            evaluator = Evaluator(task, built.val, config, job.placement, group)
            self.validator = Validator(job, evaluator, timeline, self.checkpointer, stop)
        # A checkpoint is the task's weights and the state of these parts.
        self.parts = [
            part for part in (self.train_step, self.guard, self.average, self.callbacks, self.validator) if part
        ]
        for part in self.parts:
            part.load_state_dict(state)
        self.log_alarm = Trigger(config.log.scalars, timeline, at_the_end=bool(config.log.scalars))
        self.save_alarm = Trigger(config.save.every, timeline, at_the_end=True)
        until = job.until
        self.pause_step = timeline.steps(until) if until and until.unit != "second" else math.inf
        self.pause_seconds = until.amount if until and until.unit == "second" else math.inf
        self.signal, self.seconds, self.started, self.speed = 0, 0.0, time.monotonic(), Speed()
        self.stride, self.seconds_a_step = 1, math.inf

    def run(self, stream: Iterator[list[MicroBatch]], display: ProgressDisplay) -> int:
        if self.validator:
            self.validator.begin(self.step)
            self._examine(self.validator)
        self._agree()
        while not (self._is_finished() or self._should_pause()):
            metrics = self._train(stream, display)
            self._agree()
            self.average.after_step(self.step)
            self._observe(metrics)
            if self.validator and self.validator.is_due(self.step, self.seconds):
                self._examine(self.validator)
            elif self.step == self.timeline.total_steps:
                self.average.complete()  # there is no validation data, whose scoring would have done it
            if self.save_alarm.is_due(self.step, self.seconds):
                self._save()
        self._save()
        self._conclude()
        return 0 if self._is_finished() else self.signal

    def _train(self, stream: Iterator[list[MicroBatch]], display: ProgressDisplay) -> Metrics:
        """One step on the CPU, and on a GPU a stride of several. Returns the last one's figures."""
        began = time.perf_counter()
        taken = self.strider.take(stream, self.step, self.stride)
        self.seconds_a_step, waited = (time.perf_counter() - began) / len(taken), self.strider.waited / len(taken)
        for metrics in taken:
            timing = self.timeline.batch_size(self.step), waited, self.seconds_a_step - waited
            self.step += 1
            self.speed.add(*timing)
            display.update(self.step, metrics, timing)
            if self.checkpointer and self.log_alarm.is_due(self.step, self.seconds):
                self.checkpointer.journal.append_step(self.step, metrics, self.speed.metrics())
                self.speed = Speed()
            if self.profile:
                self.profile.after_step(self.step, timing)
        return metrics

    def _agree(self) -> None:
        """Signals and clocks differ between ranks, so all of them act on the same reading."""
        stride = self.strider.longest(self.seconds_a_step)
        if stride > 1:  # it ends where something needs the weights
            watchers = (self.save_alarm, self.average, self.validator, self.statistics, self.callbacks, self.profile)
            due = min(self.pause_step, *(part.next_due(self.step) for part in watchers if part))
            stride = int(max(min(stride, due - self.step), 1))
        number, self.seconds, least = self.group.all_reduce_max(
            self.stop.number, time.monotonic() - self.started, -stride
        )
        self.signal, self.stride = int(number), -int(least)

    def _observe(self, metrics: Metrics) -> None:
        if self.checkpointer:
            self.checkpointer.writer.check()
            if self.step == self.first_step + 1:  # by now the optimizer has its state
                self.checkpointer.reserve(self._state())
        if self.statistics:
            self.statistics.after_step(self.step, self.seconds)
        if self.callbacks and self.callbacks.after_step(self.seconds, metrics):
            self.train_step.train_mode()  # a callback may have left the task in eval mode

    def _examine(self, validator: Validator) -> None:
        owed = validator.owed
        if self.checkpointer:
            self.checkpointer.writer.wait()  # loader workers are forked next, and must not inherit a file half written
        try:
            with self.average.applied():
                scores = validator.examine(self.step)
                if self.callbacks and scores is not None:
                    self.callbacks.after_eval(scores)
        except Exception:
            validator.owed = owed
            self._save()  # the steps since the last checkpoint are not at fault
            raise
        if scores is not None:
            self._save(scores)
            validator.learn_best()
        self.train_step.train_mode()
        self._agree()

    def _save(self, scores: Scores | None = None) -> None:
        if self.checkpointer and (self.saved_step != self.step or scores is not None):
            self.checkpointer.checkpoint(self.step, self._state(), scores)
        self.saved_step = self.step

    def _state(self) -> State:
        return {key: value for part in self.parts for key, value in part.state_dict().items()}

    def _is_finished(self) -> bool:
        gave_up = self.validator is not None and self.validator.is_out_of_patience(self.step)
        return (self.step >= self.timeline.total_steps or gave_up) and not (self.validator and self.validator.owed)

    def _should_pause(self) -> bool:
        return bool(self.signal) or self.step >= self.pause_step or self.seconds >= self.pause_seconds

    def _conclude(self) -> None:
        if self.checkpointer:
            self.checkpointer.writer.wait()
            if self._is_finished() and self.step < self.timeline.total_steps:
                log.info("No better score in %s evaluations, so the run ends early.", self.config.eval.patience)
            self.job.record.status = "finished" if self._is_finished() else "paused"
            self.job.directory.write(self.job.record)


@dataclass(frozen=True)
class Training:
    """A job as the work of a rank that the runner started."""

    job: Job

    @property
    def logging(self) -> logs.Logging:
        return self.job.logging

    @property
    def reports(self) -> Path:
        return self.job.directory.path

    def perform(self, group: Group, stop: StopRequest) -> int:
        with logs.also_to(self.job.directory.log_file) if group.is_main else nullcontext():
            return train_job(self.job, group, stop)


def train_job(job: Job, group: Group, stop: StopRequest, built: TaskAndData | None = None) -> int:
    """Train as one rank, and return the number of the signal that paused the run, or 0.

    Without `materials` from the checks before the launch, this process builds its own.
    """
    if built is None:
        with logs.muted(logging.WARNING):  # the checks have reported the data's problems already
            built = TaskAndData.of(resolve_config(job.settings), job.info)
        if job.checkpoint is None:
            built.load_pretrained()
    config, placement, loop = built.config, job.placement, Loop(job, built, group, stop)
    indices = training_indices(loop.timeline, loop.step, group, built.task)
    on_gpu = placement.kind == "cuda"
    with (
        closing(loop.checkpointer) if loop.checkpointer else nullcontext(),
        closing(loop.profile) if loop.profile else nullcontext(),
        freed_memory_kept(),
        kernels(config.system.deterministic),
        load_batches(loop.fetcher, indices, placement.workers, pin=on_gpu) as stream,
        ProgressDisplay(loop.timeline, loop.step, bar=group.is_main and not job.logging.quiet) as display,
    ):
        return loop.run(prefetch_to_device(stream, loop.train_step.device) if on_gpu else stream, display)
