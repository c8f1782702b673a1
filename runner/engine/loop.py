"""The training loop, which every rank runs."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext

from runner import logs
from runner.engine import checkpoints
from runner.engine.batches import Fetcher, Piece, loading, training_orders
from runner.engine.devices import kernels
from runner.engine.display import Display, Speed
from runner.engine.evaluation import Evaluator, Scores
from runner.engine.examiner import Examiner
from runner.engine.group import Group
from runner.engine.guard import Guard
from runner.engine.job import Job, Materials
from runner.engine.recipe import configure
from runner.engine.recorder import Recorder
from runner.engine.signals import StopRequest
from runner.engine.step import Figures, Stepper
from runner.engine.timeline import Alarm, Timeline

log = logging.getLogger(__name__)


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
    fetcher = Fetcher(materials.train, materials.task.collate, config.train.seed)
    orders = training_orders(loop.timeline, loop.step, group, materials.task)
    with (
        closing(loop.recorder.journal) if loop.recorder else nullcontext(),
        kernels(config.system.deterministic),
        loading(fetcher, orders, placement.workers, placement.kind == "cuda") as stream,
        Display(loop.timeline, loop.step, bar=group.leads and not job.logging.quiet) as display,
    ):
        return loop.run(stream, display)


class Loop:
    def __init__(self, job: Job, materials: Materials, group: Group, stop: StopRequest) -> None:
        self.job, self.group, self.stop = job, group, stop
        self.config, self.task = config, task = materials.recipe.config, materials.task
        self.timeline = timeline = Timeline.of(config.train, materials.train.size)
        state = checkpoints.load(job.checkpoint, verify=False) if job.checkpoint else {}
        if state:
            task.load_state_dict(state["model"])
        self.step = self.saved_step = int(state.get("step", 0))
        task.progress = timeline.progress(self.step)

        self.stepper = Stepper(task, materials.recipe, timeline, job.placement, group)
        self.stepper.load_state_dict(state)
        self.guard = Guard(job, self.stepper, state.get("skipped", (0, 0)))
        self.recorder = self.examiner = None
        if group.leads:
            self.recorder = Recorder(job.directory, job.record, config, job.info, task, state.get("journal", 0))
        if materials.val:
            evaluator = Evaluator(task, materials.val, config, job.placement, group)
            self.examiner = Examiner(job, evaluator, timeline, self.recorder, stop, bool(state.get("owes_evaluation")))
        self.log_alarm = Alarm(config.log.scalars, timeline, at_the_end=bool(config.log.scalars))
        self.save_alarm = Alarm(config.save.every, timeline, at_the_end=True)
        self.signal, self.seconds, self.started, self.speed = 0, 0.0, time.monotonic(), Speed()

    def run(self, stream: Iterator[list[Piece]], display: Display) -> int:
        if self.examiner:
            self.examiner.begin(self.step)
            self._examine(self.examiner)
        self._agree()
        while not (self._is_finished() or self._should_pause()):
            figures = self._train(stream, display)
            self._agree()
            if self.log_alarm.is_due(self.step, self.seconds):
                self._log(figures)
            if self.examiner and self.examiner.is_due(self.step, self.seconds):
                self._examine(self.examiner)
            if self.save_alarm.is_due(self.step, self.seconds):
                self._save()
        self._save()
        self._conclude()
        return 0 if self._is_finished() else self.signal

    def _train(self, stream: Iterator[list[Piece]], display: Display) -> Figures:
        began = time.perf_counter()
        pieces = next(stream)
        loaded = time.perf_counter()
        figures = self.guard.step(pieces, self.step)
        timing = self.timeline.batch_size(self.step), loaded - began, time.perf_counter() - loaded
        self.step += 1
        self.task.progress = self.timeline.progress(self.step)
        self.speed.add(*timing)
        display.update(self.step, figures, timing)
        return figures

    def _agree(self) -> None:
        """Signals and clocks differ between ranks, so all of them act on the same reading."""
        number, self.seconds = self.group.largest(self.stop.number, time.monotonic() - self.started)
        self.signal = int(number)

    def _log(self, figures: Figures) -> None:
        if self.recorder:
            metrics = {f"train/{name}": value for name, value in figures.items()}
            self.recorder.journal.append(self.step, metrics | self.speed.metrics())
        self.speed = Speed()

    def _examine(self, examiner: Examiner) -> None:
        try:
            scores = examiner.examine(self.step)
        except Exception:
            self._save()  # the steps since the last checkpoint are not at fault
            raise
        if scores is not None:
            self._save(scores)
            examiner.learn_best()
        self.stepper.train_mode()
        self._agree()

    def _save(self, scores: Scores | None = None) -> None:
        if self.recorder and (self.saved_step != self.step or scores is not None):
            own = {"owes_evaluation": self._owes_evaluation(), "skipped": (self.guard.skipped, self.guard.in_a_row)}
            self.recorder.checkpoint(self.step, self.stepper.state_dict() | own, scores)
        self.saved_step = self.step

    def _owes_evaluation(self) -> bool:
        return self.examiner is not None and self.examiner.owed

    def _is_finished(self) -> bool:
        gave_up = self.examiner is not None and self.examiner.is_out_of_patience(self.step)
        return (self.step >= self.timeline.total_steps or gave_up) and not self._owes_evaluation()

    def _should_pause(self) -> bool:
        until = self.job.until
        if until and until.unit == "second":
            return bool(self.signal) or self.seconds >= until.amount
        return bool(self.signal) or self.step >= (self.timeline.steps(until) if until else math.inf)

    def _conclude(self) -> None:
        if self.recorder:
            if self._is_finished() and self.step < self.timeline.total_steps:
                log.info("No better score in %s evaluations, so the run ends early.", self.config.eval.patience)
            self.job.record.status = "finished" if self._is_finished() else "paused"
            self.job.directory.write(self.job.record)
