"""Validation during training: when to score, when to draw, and when to stop early."""

import logging
from collections.abc import Mapping
from typing import Any

from runner.engine.checkpoint.checkpointer import Checkpointer, best_needs_rescoring, require_metric
from runner.engine.checkpoint.format import load_checkpoint
from runner.engine.drawings import drawings_of
from runner.engine.evaluation import Evaluator
from runner.engine.job import Job
from runner.engine.serialization import to_serializable
from runner.engine.task import Progress, Scores
from runner.engine.timeline import Timeline, Trigger
from runner.errors import InputError
from runner.store import rungs
from runner.store.directory import RunDirectory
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
        self._timeline, self._total_steps = timeline, timeline.total_steps
        self._best_step = job.record.best.step if job.record.best else job.record.first_step

    def before_training(self, step: int) -> None:
        """Do what comes before a launch that begins after `step` steps: rescore on changed data, and `eval/first`."""
        first = self.job.record.first_step
        if best_needs_rescoring(self.job.record):
            rescore_best(self.evaluator, self.job.directory, self.checkpointer)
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
        # The first images are waited for, to find a mistake in `draw`. The last have no training to run beside.
        in_background = self.job.record.first_step < step < self._total_steps
        if self.checkpointer and draw:
            self.checkpointer.images.save(step, self.evaluator.draw(), in_background)
        if evaluation is None:
            return None
        if self.checkpointer and self._draw_scores:
            charts = drawings_of(self.evaluator.task.draw_scores, evaluation.records)
            self.checkpointer.images.save(step, charts, in_background)
        self.pending = self._draw_scores = False
        return evaluation.scores

    def score_rung(self, step: int) -> None:
        """Score the weights of `step` for a search. That is no evaluation of the run's own, and steers nothing."""
        evaluation = self.evaluator.evaluate(self.config.eval.limit, lambda: self.stop.number)
        if evaluation and self.checkpointer:
            require_metric(self.config.eval.metric, evaluation.scores)
            rungs.write(self.job.directory, step, evaluation.scores[self.config.eval.metric])

    def broadcast_best_step(self) -> None:
        """Tell every rank the step of the best score. Only rank 0 knows whether an evaluation became the best."""
        best = self.checkpointer.best if self.checkpointer else None
        self._best_step = self.evaluator.group.broadcast(best.step if best else self.job.record.first_step)

    def is_out_of_patience(self, step: int) -> bool:
        """Whether, by `step`, `eval/patience` evaluations in a row have brought no better score."""
        if (patience := self.config.eval.patience) is None:
            return False
        now, then = (int(self._timeline.count(self.config.eval.every, at)) for at in (step, self._best_step))
        return now - then >= patience

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint's entries that say whether an evaluation is pending, and whether charts wait for the next."""
        return {"owes_evaluation": self.pending} | ({"charts_pending": True} if self._draw_scores else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore them from the checkpoint `state`."""
        # A run whose training set has shrunk may find itself past its end, which must still be scored.
        unscored_end = state.get("step", 0) >= self._total_steps and state.get("scores") is None
        self.pending = bool(state.get("owes_evaluation")) or unscored_end
        self._draw_scores = bool(state.get("charts_pending"))


def rescore_best(evaluator: Evaluator, directory: RunDirectory, checkpointer: Checkpointer | None) -> None:
    """Score best.pt in `directory` again with `evaluator`, after a change of data or code. Every rank must call it.

    Rank 0's `checkpointer` records the scores. The task gets its own weights back afterwards.
    """
    log.info("The validation data or the way to score it changed, so best.pt is scored again.")
    task, best = evaluator.task, load_checkpoint(directory.best_file)
    current, progress = to_serializable(task.state_dict(), None), task.progress
    try:
        task.load_state_dict(best["model"])
    except RuntimeError:
        raise InputError(
            "The run's weights do not fit the task as it is now. Use -m task/version=NEW to start another run."
        ) from None
    task.progress = Progress(**best["progress"])
    scores = evaluator.score(evaluator.config.eval.limit)
    if checkpointer:
        checkpointer.rescore(best["step"], scores)
    task.load_state_dict(current)
    task.progress = progress
