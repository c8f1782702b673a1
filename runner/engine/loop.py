"""The training loop, which every rank runs."""

import logging
import math
import time
from collections.abc import Iterator

from runner import logs
from runner.engine import checkpoints, dumps
from runner.engine.batches import Fetcher, Piece, loading, training_orders
from runner.engine.devices import kernels
from runner.engine.display import Display, Speed
from runner.engine.evaluation import Evaluator, Scores
from runner.engine.group import Group
from runner.engine.job import Job, Materials
from runner.engine.portable import portable
from runner.engine.recipe import configure
from runner.engine.recorder import Recorder, evaluation_metrics, require_metric, validation_key
from runner.engine.signals import StopRequest
from runner.engine.step import NonFiniteError, Stepper
from runner.engine.timeline import Alarm, Timeline
from runner.errors import RunFailedError

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, job: Job, materials: Materials, group: Group, stop: StopRequest) -> None:
        self.job, self.group, self.stop = job, group, stop
        self.config, self.task = config, task = materials.recipe.config, materials.task
        self.timeline = timeline = Timeline.of(config.train, materials.train.size)
        self.fetcher = Fetcher(materials.train, task.collate, config.train.seed)
        self.evaluator = Evaluator(task, materials.val, config, job.placement, group) if materials.val else None
        self.log_alarm = Alarm(config.log.scalars, timeline, at_the_end=bool(config.log.scalars))
        self.draw_alarm = Alarm(config.log.images, timeline, at_the_end=bool(config.log.images))
        self.eval_alarm = Alarm(config.eval.every, timeline, at_the_end=True)
        self.save_alarm = Alarm(config.save.every, timeline, at_the_end=True)

        state = checkpoints.load(job.checkpoint, verify=False) if job.checkpoint else {}
        if state:
            task.load_state_dict(state["model"])
        self.stepper = Stepper(task, materials.recipe, timeline, job.placement, group)
        self.stepper.load_state_dict(state)
        self.step = self.saved_step = int(state.get("step", 0))
        task.progress = timeline.progress(self.step)
        self.owes_evaluation = bool(state.get("owes_evaluation"))
        self.skipped, self.skipped_in_a_row = state.get("skipped", (0, 0))
        self.best_step = job.record.best.step if job.record.best else 0
        offset = state.get("journal", 0)
        self.recorder = Recorder(job.directory, job.record, config, job.info, task, offset) if group.leads else None
        self.signal, self.seconds, self.started, self.speed = 0, 0.0, time.monotonic(), Speed()

    def run(self) -> int:
        """Train until the run is finished or paused. Returns the number of the signal that paused it, or 0."""
        placement, orders = self.job.placement, training_orders(self.timeline, self.step, self.group, self.task)
        try:
            with (
                kernels(self.config.system.deterministic),
                loading(self.fetcher, orders, placement.workers, placement.kind == "cuda") as stream,
                Display(self.timeline, self.step, bar=self.group.leads and not self.job.logging.quiet) as display,
            ):
                self._catch_up()
                while not (self._is_finished() or self._should_pause()):
                    figures = self._train(stream, display)
                    self._agree()
                    if self.log_alarm.is_due(self.step, self.seconds):
                        self._log(figures)
                    self.owes_evaluation = self.eval_alarm.is_due(self.step, self.seconds)
                    scores = self._examine(draw=self.draw_alarm.is_due(self.step, self.seconds))
                    if self.save_alarm.is_due(self.step, self.seconds) or scores is not None:
                        self._save(scores)
            if self.saved_step != self.step:
                self._save(None)
            self._conclude()
        finally:
            if self.recorder:
                self.recorder.journal.close()
        return 0 if self._is_finished() else self.signal

    def _train(self, stream: Iterator[list[Piece]], display: Display) -> dict[str, float]:
        began = time.perf_counter()
        pieces = next(stream)
        loaded = time.perf_counter()
        try:
            figures = self.stepper.step(pieces, self.step)
            self.skipped_in_a_row = 0
        except NonFiniteError as error:
            figures = self._skip_or_fail(error, pieces)
        except Exception as error:
            if "more than 1 value per channel" in str(error):
                error.add_note("BatchNorm got a lone sample. Set train/drop_last, or give each process a larger batch.")
            if not self.group.lost_a_peer(error):
                error.add_note(
                    dumps.write(self.job, self.stepper, self.step, {self.group.rank: dumps.packed(pieces)}, error)
                )
            raise
        timing = self.timeline.batch_size(self.step), loaded - began, time.perf_counter() - loaded
        self.step += 1
        self.task.progress = self.timeline.progress(self.step)
        self.speed.add(*timing)
        display.update(self.step, figures, timing)
        return figures

    def _skip_or_fail(self, error: NonFiniteError, pieces: list[Piece]) -> dict[str, float]:
        train = self.config.train
        self.skipped, self.skipped_in_a_row = self.skipped + 1, self.skipped_in_a_row + 1
        if train.nonfinite == "skip" and self.skipped_in_a_row < train.nonfinite_limit:
            if self.group.leads:
                log.warning("Skipped step %d, because %s (%d skipped so far).", self.step + 1, error, self.skipped)
            self.stepper.skip()
            return {"lr": self.stepper.figures["lr"]}
        in_a_row = f", {self.skipped_in_a_row} steps in a row" if train.nonfinite == "skip" else ""
        by_rank = dict(enumerate(self.group.collect(dumps.packed(pieces))))
        where = self.group.share(dumps.write(self.job, self.stepper, self.step, by_rank, error) if by_rank else "")
        raise RunFailedError(f"Training diverged in step {self.step + 1}: {error} (not finite{in_a_row}). {where}")

    def _agree(self) -> None:
        """Signals and clocks differ between ranks, so all of them act on the same reading."""
        number, self.seconds = self.group.largest(self.stop.number, time.monotonic() - self.started)
        self.signal = int(number)

    def _log(self, figures: dict[str, float]) -> None:
        if self.recorder:
            counted = {"skipped": self.skipped} if self.config.train.nonfinite == "skip" else {}
            metrics = {f"train/{name}": value for name, value in (figures | counted).items()}
            self.recorder.journal.append(self.step, metrics | self.speed.metrics())
        self.speed = Speed()

    def _examine(self, draw: bool) -> Scores | None:
        """Draw, and evaluate if that is owed. An evaluation that a signal or an error cuts short stays owed."""
        if self.evaluator is None:
            self.owes_evaluation = False
        if self.evaluator is None or not (draw or self.owes_evaluation):
            return None
        scores = None
        try:
            if self.owes_evaluation:
                scores = self.evaluator.score(self.config.eval.limit, lambda: self.stop.number)
                self._agree()
            if scores is not None:
                require_metric(self.config.eval.metric, scores)
            if self.recorder and (draw or (self.config.log.images and self._runs_out_of_patience())):
                self.recorder.pictures(self.step, self.evaluator.draw())
        except Exception:
            self._save(None)  # the steps since the last checkpoint are not at fault
            raise
        self.stepper.train_mode()
        self.owes_evaluation &= scores is None
        return scores

    def _save(self, scores: Scores | None) -> None:
        if self.recorder:
            own = {"owes_evaluation": self.owes_evaluation, "skipped": (self.skipped, self.skipped_in_a_row)}
            self.recorder.checkpoint(self.step, self.stepper.state_dict() | own, scores)
        self.saved_step = self.step
        if scores is not None:
            best = self.job.record.best
            self.best_step = self.group.share(best.step if best else 0)

    def _catch_up(self) -> None:
        """Make the evaluations that come before the next step."""
        self._agree()
        if self.evaluator is None:
            return
        best, limit = self.job.record.best, self.config.eval.limit
        if best and best.data != validation_key(self.job.record):
            log.info("The validation data changed, so best.pt is scored again.")
            current = portable(self.task.state_dict(), None)
            self.task.load_state_dict(checkpoints.load(self.job.directory.best_file)["model"])
            scores = self.evaluator.score(limit)
            if self.recorder and scores is not None:
                self.recorder.rescore(best.step, scores)
            self.task.load_state_dict(current)
        if self.step == 0 and self.config.eval.first:
            scores = self.evaluator.score(limit, lambda: self.stop.number)
            if self.recorder and scores is not None:
                self.recorder.journal.append(0, evaluation_metrics(scores, None))
            self._agree()
        draw = self.owes_evaluation and self.draw_alarm.is_due(self.step, 0)
        if (scores := self._examine(draw)) is not None:
            self._save(scores)
        self.stepper.train_mode()

    def _runs_out_of_patience(self) -> bool:
        patience, every = self.config.eval.patience, self.timeline.steps(self.config.eval.every)
        if patience is None or self.evaluator is None:
            return False
        return self.step // every - self.best_step // every >= patience

    def _is_finished(self) -> bool:
        return not self.owes_evaluation and (self.step >= self.timeline.total_steps or self._runs_out_of_patience())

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


def train_job(job: Job, group: Group, stop: StopRequest, materials: Materials | None = None) -> int:
    """Train as one rank. Without `materials` from the checks before the launch, this process builds its own."""
    if materials is None:
        with logs.muted(logging.WARNING):  # the checks have reported the data's problems already
            materials = Materials.of(configure(job.settings), job.info)
        if job.checkpoint is None:
            materials.load_pretrained()
    return Loop(job, materials, group, stop).run()
