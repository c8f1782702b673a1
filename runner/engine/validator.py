"""Validation during training: when to score, when to draw, and when to stop early."""

import logging
from collections.abc import Mapping
from typing import Any

from runner.engine.checkpoint.checkpointer import Checkpointer, require_metric, validation_key
from runner.engine.checkpoint.format import load_checkpoint
from runner.engine.evaluation import Evaluator
from runner.engine.job import Job
from runner.engine.serialization import to_serializable
from runner.engine.task import Scores
from runner.engine.timeline import Timeline, Trigger
from runner.store.directory import save_images
from runner.system.signals import StopRequest

log = logging.getLogger(__name__)


class Validator:
    """Schedules validation and early stopping during training.

    It runs on every rank. The caller must switch the task back to train mode afterwards.

    Args:
        job: The run, with its best score so far.
        evaluator: Scores the validation split.
        timeline: The run's length.
        checkpointer: Records scores. Only rank 0 has one.
        stop: Tells of a signal, which cuts an evaluation short.
    """

    def __init__(
        self,
        job: Job,
        evaluator: Evaluator,
        timeline: Timeline,
        checkpointer: Checkpointer | None,
        stop: StopRequest,
    ) -> None:
        self.job, self.evaluator, self.checkpointer, self.stop = job, evaluator, checkpointer, stop
        self.config = config = evaluator.config
        self.pending = False
        """Whether an evaluation is due. One that a signal or an error cuts short stays pending, across a resume too."""
        self._eval_trigger = Trigger(config.eval.every, timeline, at_the_end=True)
        self._draw_trigger = Trigger(config.log.images, timeline, at_the_end=bool(config.log.images))
        self._draw_now = self._draw_scores = False
        self._every = timeline.steps(config.eval.every)
        self._best_step = job.record.best.step if job.record.best else job.record.first_step

    def before_training(self, step: int) -> None:
        """Do what comes before a launch that begins after `step` steps: rescore on changed data, and `eval/first`."""
        best, first = self.job.record.best, self.job.record.first_step
        if best and best.data != validation_key(self.job.record):
            self._rescore(best.step)
        if step == first and self.config.eval.first:
            evaluation = self.evaluator.evaluate(self.config.eval.limit, lambda: self.stop.number)
            if self.checkpointer and evaluation:
                self.checkpointer.log_scores(step, evaluation.scores, None)
        # MLflow's viewer opens at step 0, and a mistake in `draw` is better found now than in an hour.
        self._draw_now = (
            bool(self.config.log.images) if step == first else self.pending and self._draw_trigger.is_due(step, 0)
        )

    def is_due(self, step: int, seconds: float) -> bool:
        """Whether `validate` has anything to do after `step` steps in all and `seconds` of this launch."""
        self.pending = self._eval_trigger.is_due(step, seconds)
        self._draw_now = self._draw_trigger.is_due(step, seconds)
        return self.pending or self._draw_now

    def validate(self, step: int) -> Scores | None:
        """Evaluate and draw after `step` steps, as far as each is due. Returns the scores, if it got any."""
        evaluation = self.evaluator.evaluate(self.config.eval.limit, lambda: self.stop.number) if self.pending else None
        if evaluation:
            require_metric(self.config.eval.metric, evaluation.scores)
        draw = self._draw_now or (bool(self.config.log.images) and self.is_out_of_patience(step))
        self._draw_scores |= draw and step > self.job.record.first_step  # these images wait for the next evaluation
        if self.checkpointer and draw:
            save_images(self.job.directory, step, self.evaluator.draw())
        if evaluation is None:
            return None
        if self.checkpointer and self._draw_scores:
            save_images(self.job.directory, step, self.evaluator.task.draw_scores(evaluation.records))
        self.pending = self._draw_scores = False
        return evaluation.scores

    def broadcast_best_step(self) -> None:
        """Tell every rank the step of the best score. Only rank 0 knows whether an evaluation became the best."""
        best = self.checkpointer.best if self.checkpointer else None
        self._best_step = self.evaluator.group.broadcast(best.step if best else self.job.record.first_step)

    def is_out_of_patience(self, step: int) -> bool:
        """Whether, by `step`, `eval/patience` evaluations in a row have brought no better score."""
        patience, every = self.config.eval.patience, self._every
        return patience is not None and step // every - self._best_step // every >= patience

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint's entry that says whether an evaluation is pending."""
        return {"owes_evaluation": self.pending}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore it from the checkpoint `state`."""
        self.pending = bool(state.get("owes_evaluation"))

    def _rescore(self, best_step: int) -> None:
        log.info("The validation data changed, so best.pt is scored again.")
        task = self.evaluator.task
        current = to_serializable(task.state_dict(), None)
        task.load_state_dict(load_checkpoint(self.job.directory.best_file)["model"])
        scores = self.evaluator.score(self.config.eval.limit)
        if self.checkpointer:
            self.checkpointer.rescore(best_step, scores)
        task.load_state_dict(current)
