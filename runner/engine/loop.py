"""The training loop, which every rank runs."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

from runner import logs
from runner.engine.checkpoint.checkpointer import Recorder
from runner.engine.checkpoint.format import State, load_checkpoint
from runner.engine.devices import kernels
from runner.engine.distributed.group import Group
from runner.engine.evaluation import Evaluator, Scores
from runner.engine.job import Job, Materials
from runner.engine.loading.loader import Fetcher, Piece, copied_ahead, loading
from runner.engine.loading.sampler import training_orders
from runner.engine.metrics import Figures
from runner.engine.monitoring.callbacks import Observers
from runner.engine.monitoring.profiler import Profile
from runner.engine.monitoring.progress import Display, Speed
from runner.engine.monitoring.statistics import Monitors
from runner.engine.nonfinite import Guard
from runner.engine.optim.averaging import Average
from runner.engine.resolve import configure
from runner.engine.step import Stepper
from runner.engine.strides import Strider
from runner.engine.timeline import Alarm, Timeline
from runner.engine.validator import Examiner
from runner.system.memory import freed_memory_kept
from runner.system.signals import StopRequest

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, job: Job, materials: Materials, group: Group, stop: StopRequest) -> None:
        self.job, self.group, self.stop = job, group, stop
        self.config, self.task = config, task = materials.recipe.config, materials.task
        self.timeline = timeline = Timeline.of(config.train, materials.train.size)
        state = load_checkpoint(job.checkpoint, verify=False) if job.checkpoint else {}
        if state:
            task.load_state_dict(state["model"])
        self.step = self.saved_step = self.first_step = int(state.get("step", 0))
        task.progress = timeline.progress(self.step)

        self.fetcher = Fetcher(materials.train, task.collate, config.train.seed)
        self.stepper = Stepper(task, materials.recipe, timeline, job.placement, group)
        self.guard = Guard(job, self.stepper)
        self.average = Average(self.stepper, self.fetcher)
        self.strider = Strider(self.stepper, self.guard, self.average)
        self.recorder = self.monitors = self.observers = self.examiner = self.profile = None
        if group.leads:
            self.recorder = Recorder(job.directory, job.record, config, job.info, task, state.get("journal", 0))
            self.monitors = Monitors(self.recorder, timeline, len(job.placement.gpus()))
            self.observers = Observers(job, materials.recipe, task, timeline)
            self.profile = Profile(job, self.step, timeline) if job.profile else None
        if materials.val:
            evaluator = Evaluator(task, materials.val, config, job.placement, group)
            self.examiner = Examiner(job, evaluator, timeline, self.recorder, stop)
        # A checkpoint is the task's weights and the state of these parts.
        self.parts = [part for part in (self.stepper, self.guard, self.average, self.observers, self.examiner) if part]
        for part in self.parts:
            part.load_state_dict(state)
        self.log_alarm = Alarm(config.log.scalars, timeline, at_the_end=bool(config.log.scalars))
        self.save_alarm = Alarm(config.save.every, timeline, at_the_end=True)
        until = job.until
        self.pause_step = timeline.steps(until) if until and until.unit != "second" else math.inf
        self.pause_seconds = until.amount if until and until.unit == "second" else math.inf
        self.signal, self.seconds, self.started, self.speed = 0, 0.0, time.monotonic(), Speed()
        self.stride, self.seconds_a_step = 1, math.inf

    def run(self, stream: Iterator[list[Piece]], display: Display) -> int:
        if self.examiner:
            self.examiner.begin(self.step)
            self._examine(self.examiner)
        self._agree()
        while not (self._is_finished() or self._should_pause()):
            figures = self._train(stream, display)
            self._agree()
            self.average.after_step(self.step)
            self._observe(figures)
            if self.examiner and self.examiner.is_due(self.step, self.seconds):
                self._examine(self.examiner)
            elif self.step == self.timeline.total_steps:
                self.average.complete()  # there is no validation data, whose scoring would have done it
            if self.save_alarm.is_due(self.step, self.seconds):
                self._save()
        self._save()
        self._conclude()
        return 0 if self._is_finished() else self.signal

    def _train(self, stream: Iterator[list[Piece]], display: Display) -> Figures:
        """One step on the CPU, and on a GPU a stride of several. Returns the last one's figures."""
        began = time.perf_counter()
        taken = self.strider.take(stream, self.step, self.stride)
        self.seconds_a_step, waited = (time.perf_counter() - began) / len(taken), self.strider.waited / len(taken)
        for figures in taken:
            timing = self.timeline.batch_size(self.step), waited, self.seconds_a_step - waited
            self.step += 1
            self.speed.add(*timing)
            display.update(self.step, figures, timing)
            if self.recorder and self.log_alarm.is_due(self.step, self.seconds):
                self.recorder.journal.append_step(self.step, figures, self.speed.metrics())
                self.speed = Speed()
            if self.profile:
                self.profile.after_step(self.step, timing)
        return figures

    def _agree(self) -> None:
        """Signals and clocks differ between ranks, so all of them act on the same reading."""
        stride = self.strider.longest(self.seconds_a_step)
        if stride > 1:  # it ends where something needs the weights
            watchers = (self.save_alarm, self.average, self.examiner, self.monitors, self.observers, self.profile)
            due = min(self.pause_step, *(part.next_due(self.step) for part in watchers if part))
            stride = int(max(min(stride, due - self.step), 1))
        number, self.seconds, least = self.group.largest(self.stop.number, time.monotonic() - self.started, -stride)
        self.signal, self.stride = int(number), -int(least)

    def _observe(self, figures: Figures) -> None:
        if self.recorder:
            self.recorder.writer.check()
            if self.step == self.first_step + 1:  # by now the optimizer has its state
                self.recorder.reserve(self._state())
        if self.monitors:
            self.monitors.after_step(self.step, self.seconds)
        if self.observers and self.observers.after_step(self.seconds, figures):
            self.stepper.train_mode()  # a callback may have left the task in eval mode

    def _examine(self, examiner: Examiner) -> None:
        owed = examiner.owed
        if self.recorder:
            self.recorder.writer.wait()  # loader workers are forked next, and must not inherit a file half written
        try:
            with self.average.applied():
                scores = examiner.examine(self.step)
                if self.observers and scores is not None:
                    self.observers.after_eval(scores)
        except Exception:
            examiner.owed = owed
            self._save()  # the steps since the last checkpoint are not at fault
            raise
        if scores is not None:
            self._save(scores)
            examiner.learn_best()
        self.stepper.train_mode()
        self._agree()

    def _save(self, scores: Scores | None = None) -> None:
        if self.recorder and (self.saved_step != self.step or scores is not None):
            self.recorder.checkpoint(self.step, self._state(), scores)
        self.saved_step = self.step

    def _state(self) -> State:
        return {key: value for part in self.parts for key, value in part.state_dict().items()}

    def _is_finished(self) -> bool:
        gave_up = self.examiner is not None and self.examiner.is_out_of_patience(self.step)
        return (self.step >= self.timeline.total_steps or gave_up) and not (self.examiner and self.examiner.owed)

    def _should_pause(self) -> bool:
        return bool(self.signal) or self.step >= self.pause_step or self.seconds >= self.pause_seconds

    def _conclude(self) -> None:
        if self.recorder:
            self.recorder.writer.wait()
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
        with logs.also_to(self.job.directory.log_file) if group.leads else nullcontext():
            return train_job(self.job, group, stop)


def train_job(job: Job, group: Group, stop: StopRequest, materials: Materials | None = None) -> int:
    """Train as one rank, and return the number of the signal that paused the run, or 0.

    Without `materials` from the checks before the launch, this process builds its own.
    """
    if materials is None:
        with logs.muted(logging.WARNING):  # the checks have reported the data's problems already
            materials = Materials.of(configure(job.settings), job.info)
        if job.checkpoint is None:
            materials.load_pretrained()
    config, placement, loop = materials.recipe.config, job.placement, Loop(job, materials, group, stop)
    orders = training_orders(loop.timeline, loop.step, group, materials.task)
    on_gpu = placement.kind == "cuda"
    with (
        closing(loop.recorder) if loop.recorder else nullcontext(),
        closing(loop.profile) if loop.profile else nullcontext(),
        freed_memory_kept(),
        kernels(config.system.deterministic),
        loading(loop.fetcher, orders, placement.workers, pin=on_gpu) as stream,
        Display(loop.timeline, loop.step, bar=group.leads and not job.logging.quiet) as display,
    ):
        return loop.run(copied_ahead(stream, loop.stepper.device) if on_gpu else stream, display)
