"""Everything that training writes to the run directory, in an order that a kill at any point leaves recoverable.

A checkpoint is the commit: it holds the evaluation of its step, and best.pt, the journal and run.json follow from it.
"""

import logging
import math
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from runner.config.merged import Config
from runner.config.values import digest
from runner.engine.checkpoint.format import State, live_state, non_finite, save_best, save_checkpoint, weights_state
from runner.engine.checkpoint.writer import BackgroundWriter
from runner.engine.evaluation import Scores
from runner.engine.task import Task, score_mode
from runner.errors import InputError, RunFailedError, abridge, suggest
from runner.store.directory import RunDirectory
from runner.store.metrics import MetricsLog
from runner.store.record import Best, Record

if TYPE_CHECKING:
    pass

log = logging.getLogger(__name__)


class Checkpointer:
    """Rank 0 has the only one."""

    def __init__(
        self, directory: RunDirectory, record: Record, config: Config, info: dict[str, Any], task: Task, offset: int
    ) -> None:
        self.directory, self.record, self.config, self.info, self.task = directory, record, config, info, task
        self.journal = MetricsLog(directory.metrics_file, offset)
        self._never_finite = non_finite(task.state_dict())  # such as an attention mask
        self.writer = BackgroundWriter()
        self.best = record.best
        """The record's own follows once it is on the disk."""

    def reserve(self, training: Mapping[str, Any]) -> None:
        self.writer.reserve({"model": self.task.state_dict()} | dict(training))

    def checkpoint(self, step: int, training: Mapping[str, Any], scores: Scores | None) -> None:
        """Returns as soon as the state is copied, if it is large."""
        self.writer.wait()
        best = self.best
        # A step is evaluated a second time only after falling back from a damaged checkpoint; the first score stands.
        if scores is not None and (best is None or not self.journal.has(f"val/{best.metric}", step)):
            candidate = self.candidate(step, scores)
            best = candidate if candidate and candidate.beats(best) else best
        self.best = best
        extras = {"journal": self.journal.length(), "scores": scores, "best": best and vars(best)}
        state = live_state(self.record, self.info, self.task, step) | dict(training) | extras
        self.writer.write(state, lambda snapshot: self._commit(snapshot, best))

    def close(self) -> None:
        with closing(self.journal):
            self.writer.close()

    def _commit(self, state: State, best: Best | None) -> None:
        step, scores = state["step"], state["scores"]
        if spoilt := non_finite(state["model"]) - self._never_finite:
            raise RunFailedError(
                f"By step {step} these weights are not finite, so they were not saved: {abridge(sorted(spoilt))}. "
                "Lower optim/lr, or set train/clip."
            )
        path = self.directory.checkpoint_file(step)
        self.journal.sync()
        save_checkpoint(path, state)
        if best and best is not self.record.best:
            save_best(self.directory.best_file, state, best)
        if scores is not None:
            self.scores(step, scores, best)
        self.record.step, self.record.checkpoint, self.record.best = step, path.name, best
        self.directory.write(self.record)
        for old in list(self.directory.checkpoints().values())[: -self.config.save.keep]:
            old.unlink(missing_ok=True)

    def scores(self, step: int, scores: Scores, best: Best | None) -> None:
        self.journal.append(step, evaluation_metrics(scores, best))
        shown = "  ".join(f"{name} {value:.4g}" for name, value in list(scores.items())[:8])
        log.info("step %d  val: %s%s", step, shown, "  (new best)" if best and best.step == step else "")

    def rescore(self, step: int, scores: Scores) -> None:
        """Give best.pt, whose weights the task holds, its scores on validation data that has changed."""
        self.best = self.record.best = self.candidate(step, scores)
        if self.record.best:
            save_best(self.directory.best_file, self.weights(step), self.record.best)
        self.directory.write(self.record)

    def weights(self, step: int) -> State:
        return weights_state(self.record, self.info, self.task, step)

    def candidate(self, step: int, scores: Scores) -> Best | None:
        metric = self.config.eval.metric
        require_metric(metric, scores)
        finite = {name: value for name, value in scores.items() if math.isfinite(value)}
        if metric not in finite:
            log.warning(
                "val/%s is %s at step %d, so these weights cannot become the best.", metric, scores[metric], step
            )
            return None
        modes = {name: score_mode(type(self.task), name) for name in finite} | {metric: self.config.eval.mode}
        falling = [name for name, mode in modes.items() if mode == "min"]
        return Best(metric, modes[metric], finite[metric], step, finite, validation_key(self.record), falling)


def validation_key(record: Record) -> str:
    """Equal for runs that are scored on the same samples."""
    val, limit = record.fingerprints["val"], record.config["eval"]["limit"]
    return digest([val["digest"], min(limit or val["samples"], val["samples"])])[:12]


def require_metric(metric: str, scores: Scores) -> None:
    if metric not in scores:
        raise InputError(f"eval/metric = {metric} is not among the task's scores. {suggest(metric, {*scores, 'loss'})}")


def evaluation_metrics(scores: Scores, best: Best | None) -> dict[str, float]:
    metrics = {f"val/{name}": value for name, value in scores.items()}
    return metrics | ({f"best/{best.metric}": best.value} if best else {})
