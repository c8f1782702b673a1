"""Validation while a run trains: when to score and to draw, and when to give up."""

import logging
from collections.abc import Mapping
from typing import Any

from runner.engine.checkpoint.checkpointer import Checkpointer, require_metric, validation_key
from runner.engine.checkpoint.format import load_checkpoint
from runner.engine.evaluation import Evaluator, Scores
from runner.engine.job import Job
from runner.engine.serialization import to_serializable
from runner.engine.timeline import Timeline, Trigger
from runner.store.directory import save_images
from runner.system.signals import StopRequest

log = logging.getLogger(__name__)


class Validator:
    """Every rank has one, and they all decide alike. Each method may leave the task in eval mode."""

    def __init__(
        self,
        job: Job,
        evaluator: Evaluator,
        timeline: Timeline,
        checkpointer: Checkpointer | None,
        stop: StopRequest,
    ) -> None:
        self.job, self.evaluator, self.timeline, self.checkpointer, self.stop = (
            job,
            evaluator,
            timeline,
            checkpointer,
            stop,
        )
        self.config = config = evaluator.config
        self.owed = False
        """An evaluation is due. One that a signal or an error cuts short stays so, through a checkpoint too."""
        self._eval_alarm = Trigger(config.eval.every, timeline, at_the_end=True)
        self._draw_alarm = Trigger(config.log.images, timeline, at_the_end=bool(config.log.images))
        self._draw_now = self._draw_scores = False
        self._every = timeline.steps(config.eval.every)
        self._best_step = job.record.best.step if job.record.best else job.record.first_step

    def begin(self, step: int) -> None:
        """What comes before a launch's first step."""
        best, first = self.job.record.best, self.job.record.first_step
        if best and best.data != validation_key(self.job.record):
            self._rescore(best.step)
        if step == first and self.config.eval.first:
            evaluation = self.evaluator.evaluate(self.config.eval.limit, lambda: self.stop.number)
            if self.checkpointer and evaluation:
                self.checkpointer.scores(step, evaluation.scores, None)
        # MLflow's viewer opens at step 0, and a mistake in `draw` is better found now than in an hour.
        self._draw_now = (
            bool(self.config.log.images) if step == first else self.owed and self._draw_alarm.is_due(step, 0)
        )

    def next_due(self, step: int) -> float:
        return min(self._eval_alarm.next_due(step), self._draw_alarm.next_due(step))

    def is_due(self, step: int, seconds: float) -> bool:
        self.owed = self._eval_alarm.is_due(step, seconds)
        self._draw_now = self._draw_alarm.is_due(step, seconds)
        return self.owed or self._draw_now

    def examine(self, step: int) -> Scores | None:
        """Draw and evaluate, as far as each is due."""
        evaluation = self.evaluator.evaluate(self.config.eval.limit, lambda: self.stop.number) if self.owed else None
        if evaluation:
            require_metric(self.config.eval.metric, evaluation.scores)
        draw = self._draw_now or (bool(self.config.log.images) and self.is_out_of_patience(step))
        self._draw_scores |= draw and step > self.job.record.first_step  # these pictures wait for the next evaluation
        if self.checkpointer and draw:
            save_images(self.job.directory, step, self.evaluator.draw())
        if evaluation is None:
            return None
        if self.checkpointer and self._draw_scores:
            save_images(self.job.directory, step, self.evaluator.task.draw_scores(evaluation.records))
        self.owed = self._draw_scores = False
        return evaluation.scores

    def learn_best(self) -> None:
        """Only rank 0 knows whether an evaluation became the best."""
        best = self.checkpointer.best if self.checkpointer else None
        self._best_step = self.evaluator.group.broadcast(best.step if best else self.job.record.first_step)

    def is_out_of_patience(self, step: int) -> bool:
        patience, every = self.config.eval.patience, self._every
        return patience is not None and step // every - self._best_step // every >= patience

    def state_dict(self) -> dict[str, Any]:
        return {"owes_evaluation": self.owed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.owed = bool(state.get("owes_evaluation"))

    def _rescore(self, best_step: int) -> None:
        log.info("The validation data changed, so best.pt is scored again.")
        task = self.evaluator.task
        current = to_serializable(task.state_dict(), None)
        task.load_state_dict(load_checkpoint(self.job.directory.best_file)["model"])
        scores = self.evaluator.score(self.config.eval.limit)
        if self.checkpointer:
            self.checkpointer.rescore(best_step, scores)
        task.load_state_dict(current)
