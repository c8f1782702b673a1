"""The training loop, which every rank runs."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext

from runner import logs
from runner.config.intervals import Interval
from runner.engine.checkpoint.checkpointer import Checkpointer
from runner.engine.checkpoint.format import State, load_checkpoint
from runner.engine.code.pinning import pinned
from runner.engine.devices import kernel_choice
from runner.engine.distributed.group import Group
from runner.engine.evaluation import Evaluator
from runner.engine.job import Job, TaskAndData
from runner.engine.loading.kept import KeptWorkers
from runner.engine.loading.loader import MicroBatch
from runner.engine.metrics import Metrics
from runner.engine.monitoring.callbacks import Callbacks
from runner.engine.monitoring.contention import Contention
from runner.engine.monitoring.profiler import Profiler
from runner.engine.monitoring.progress import ProgressDisplay, StepTime, Throughput
from runner.engine.monitoring.statistics import Statistics
from runner.engine.nonfinite import NonFiniteGuard
from runner.engine.optim.averaging import WeightAverage
from runner.engine.resolve import resolve_config
from runner.engine.step import TrainStep
from runner.engine.task import Scores
from runner.engine.timeline import Trigger
from runner.engine.validator import Validator
from runner.store import rungs
from runner.system import signals
from runner.system.memory import freed_memory_kept
from runner.system.signals import StopRequest
from runner.system.watchdog import WaitAbandoned

log = logging.getLogger(__name__)


def train_job(job: Job, group: Group, stop: StopRequest, built: TaskAndData | None = None) -> int:
    """Train `job` as one rank of `group`, until it ends or pauses. Returns the signal that `stop` caught, or 0.

    The process that checked the launch passes the task that it `built` for that. Any other builds its own.
    """
    with pinned(job.directory, job.code):
        return _train(job, group, stop, built)


def _train(job: Job, group: Group, stop: StopRequest, built: TaskAndData | None) -> int:
    if built is None:
        with logs.muted(logging.WARNING):  # the checks have reported the data's problems already
            built = TaskAndData.of(resolve_config(job.settings), job.info)
        if job.checkpoint is None:
            built.load_pretrained()
    loop = Loop(job, built, group, stop)
    with (
        closing(loop.checkpointer) if loop.checkpointer else nullcontext(),
        closing(loop.profiler) if loop.profiler else nullcontext(),
        freed_memory_kept(),
        kernel_choice(built.config.system.deterministic),
        loop.loader.batches(loop.step) as batches,
        loop.display,
        signals.watched() as watchdog,
        watchdog.before_exit(lambda cause: loop.save_while_stuck() if watchdog.is_waiting else None),
        closing(loop.kept_workers),
    ):
        return loop.run(batches)


class Loop:
    """Takes steps, and between them logs, validates and saves.

    Every rank has a loop, and they all decide alike. The parts that write or report exist on rank 0 only.

    Args:
        job: The run, and the checkpoint to go on from.
        built: The task and its data.
        group: The ranks that train together.
        stop: Tells of a signal, upon which the loop pauses after the step.
    """

    def __init__(self, job: Job, built: TaskAndData, group: Group, stop: StopRequest) -> None:
        self.job, self.group, self.stop = job, group, stop
        self.config, self.task = config, task = built.config, built.task
        self.timeline = timeline = job.timeline or built.timeline
        state = load_checkpoint(job.checkpoint, verify=False) if job.checkpoint else {}
        if state:
            task.load_state_dict(state["model"])
        self.step = self.saved_step = self.first_step = int(state.get("step", 0))
        task.progress = timeline.progress(self.step)
        until = job.until
        self.pause_step = timeline.steps(until) if until and until.unit != "second" else math.inf
        if job.rung:
            self.pause_step = rungs.step_of(job.rung, timeline.total_steps)
        self.pause_seconds = until.amount if until and until.unit == "second" else math.inf

        self.train_step = TrainStep(task, built.resolved, timeline, job.placement, group)
        self.loader = built.source(timeline, job.placement, group)
        self.guard = NonFiniteGuard(job, self.train_step)
        self.average = WeightAverage(task, self.loader)
        self.display = ProgressDisplay(timeline, self.step, bar=group.is_main and not job.logging.quiet)
        self.checkpointer = self.metrics_log = self.statistics = self.callbacks = self.validator = self.profiler = None
        if group.is_main:
            directory, record = job.directory, job.record
            self.checkpointer = Checkpointer(
                directory, record, config, job.info, task, state, job.trained_on, lambda: stop.number
            )
            self.metrics_log = metrics_log = self.checkpointer.metrics_log
            images = self.checkpointer.images
            self.statistics = Statistics(task, config.log, timeline, job.placement, images.save, metrics_log)
            self.callbacks = Callbacks(built.resolved.build_callbacks(), task, timeline, directory, record)
            if job.profile:
                steps = self.step, min(timeline.total_steps, self.pause_step or math.inf)
                self.profiler = Profiler(directory.artifacts / "profile", steps, job.placement, job.logging.quiet)
        self.kept_workers = KeptWorkers()
        if built.val:
            evaluator = Evaluator(task, built.val, config, job.placement, group, self.kept_workers)
            self.validator = Validator(job, evaluator, timeline, self.checkpointer, stop)

        # A checkpoint is the task's weights and the state of these parts.
        stateful = (self.train_step, self.loader, self.guard, self.average, self.callbacks, self.validator)
        self.stateful = [part for part in stateful if part]
        for part in self.stateful:
            part.load_state_dict(state)
        self.log_trigger = Trigger(config.log.scalars, timeline, at_the_end=bool(config.log.scalars))
        self.save_trigger = Trigger(config.save.every, timeline, at_the_end=True)
        self.place_trigger = Trigger(Interval(1, "second"), timeline, at_the_end=False)
        self.awaits_step, self.contention = False, Contention(job.placement.kind)
        self.signal, self.seconds, self.started, self.throughput = 0, 0.0, time.monotonic(), Throughput()

    def run(self, batches: Iterator[list[MicroBatch]]) -> int:
        """Train on `batches` until the run is finished or pauses. Returns the signal that paused it, or 0."""
        if self.validator:
            self.validator.before_training(self.step)
            self._validate(self.validator)
        while not self._is_finished():
            began = time.perf_counter()
            if (micro_batches := self._next_batch(batches)) is None:
                break
            loaded = time.perf_counter()
            metrics = self._take_step(micro_batches)
            self._log(metrics, data_seconds=loaded - began, compute_seconds=time.perf_counter() - loaded)
            if self.group.world_size == 1:  # several ranks go by the clock that they agreed on before the step
                self.seconds = time.monotonic() - self.started
            self._monitor(metrics)
            if self.validator and self.validator.is_due(self.step, self.seconds):
                self._validate(self.validator)
            elif self.step == self.timeline.total_steps:
                self.average.finalise()  # there is no validation data, whose scoring would have done it
            if self.save_trigger.is_due(self.step, self.seconds):
                self._save()
        self._save()
        if self.job.rung and self.validator and self.step == self.pause_step and not self._is_finished():
            self._score_rung(self.validator)
        self._record_status()
        return 0 if self._is_finished() else self.signal

    def save_while_stuck(self) -> None:
        """Save from another thread, while this one is stuck in loading a batch and the process is about to end."""
        if self.checkpointer and (self.awaits_step or not self.average.count):
            self._save()  # but not while the task may hold the averaged weights, as in an evaluation
            self.checkpointer.writer.wait()

    def _next_batch(self, batches: Iterator[list[MicroBatch]]) -> list[MicroBatch] | None:
        """Load the next step's batch, or return None to pause.

        The ranks agree on a pause after loading, so that none enters a step for which another has no batch.
        """
        micro_batches, self.awaits_step = None, True
        try:
            try:
                if not (self.stop.number or self._should_pause()):
                    micro_batches = next(batches)
            except WaitAbandoned as abandoned:
                self.signal = abandoned.number
            self._synchronise()
        except Exception:
            self._save()  # the steps since the last checkpoint are not at fault
            raise
        self.awaits_step = False
        return None if self._should_pause() or micro_batches is None else self.loader.claim(micro_batches)

    def _take_step(self, micro_batches: list[MicroBatch]) -> Metrics:
        self.guard.before_step()
        try:
            metrics = self.train_step(micro_batches, self.step)
        except Exception as error:
            metrics = self.guard.skip_or_raise(error, micro_batches, self.step)
        else:
            self.guard.after_good_step()
            self.average.update_ema()
        self.step += 1
        self.task.progress = self.timeline.progress(self.step)
        self.average.update_swa(self.step)
        return metrics | self.guard.metrics()

    def _log(self, metrics: Metrics, data_seconds: float, compute_seconds: float) -> None:
        step_time = StepTime(self.timeline.batch_size(self.step - 1), data_seconds, compute_seconds)
        self.throughput.add(step_time)
        self.display.update(self.step, metrics, step_time)
        if self.checkpointer:
            self.checkpointer.confirm(self.step, "train", metrics)
        if self.metrics_log and self.log_trigger.is_due(self.step, self.seconds):
            self.metrics_log.append_step(self.step, metrics, self.throughput.metrics())
            self.throughput = Throughput()
        if self.profiler:
            self.profiler.after_step(self.step, step_time)

    def _synchronise(self) -> None:
        """Signals and clocks differ between ranks, so all of them act on the same reading."""
        signal, self.seconds = self.group.all_reduce_max(
            self.stop.number or self.signal, time.monotonic() - self.started
        )
        self.signal = int(signal)

    def _monitor(self, metrics: Metrics) -> None:
        if self.checkpointer:
            self.checkpointer.writer.raise_if_failed()
            self.checkpointer.images.raise_if_failed()
            if self.place_trigger.is_due(self.step, self.seconds):
                self.checkpointer.require_in_place()
                self.contention.check()
            if self.step == self.first_step + 1:  # by now the optimizer has its state
                self.checkpointer.reserve_memory(self._state())
        if self.statistics:
            self.statistics.after_step(self.step, self.seconds)
        if self.callbacks and self.callbacks.after_step(self.seconds, metrics):
            self.train_step.train_mode()  # a callback may have left the task in eval mode

    def _validate(self, validator: Validator) -> None:
        pending = validator.pending
        if self.checkpointer:
            self.checkpointer.writer.wait()  # loader workers may be forked next, and must not inherit an open file
            self.checkpointer.require_in_place()
        try:
            with self.average.applied():
                scores = validator.validate(self.step)
                if self.callbacks and scores is not None:
                    self.callbacks.after_eval(scores)
        except (Exception, WaitAbandoned):
            validator.pending = pending
            self._save()  # the steps since the last checkpoint are not at fault
            raise
        if scores is not None:
            self.train_step.schedules.after_eval(scores)
            self._save(scores)
            validator.broadcast_best_step()
        self.train_step.train_mode()
        self._synchronise()

    def _score_rung(self, validator: Validator) -> None:
        if self.checkpointer:
            self.checkpointer.writer.wait()
        with self.average.applied():
            validator.score_rung(self.step)
        self._synchronise()

    def _save(self, scores: Scores | None = None) -> None:
        if self.checkpointer and (self.saved_step != self.step or scores is not None):
            self.checkpointer.save(self.step, self._state(), scores)
        self.saved_step = self.step

    def _state(self) -> State:
        return {key: value for part in self.stateful for key, value in part.state_dict().items()}

    def _is_finished(self) -> bool:
        if self.validator and self.validator.pending:
            return False
        stopped_early = self.validator is not None and self.validator.is_out_of_patience(self.step)
        return self.step >= self.timeline.total_steps or stopped_early

    def _should_pause(self) -> bool:
        return bool(self.signal) or self.step >= self.pause_step or self.seconds >= self.pause_seconds

    def _record_status(self) -> None:
        if self.checkpointer:
            self.checkpointer.finish(self.step, self._is_finished())
            if self._is_finished() and self.step < self.timeline.total_steps:
                log.info("No better score in %s evaluations, so the run ends early.", self.config.eval.patience)
