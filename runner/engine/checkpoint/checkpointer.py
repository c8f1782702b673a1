"""Save checkpoints and best.pt, in an order that a kill at any point leaves recoverable.

The checkpoint is written first, and holds its step's evaluation. best.pt, the metrics log and run.json are written
after it, and can be completed from it.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

from runner.config.merged import Config
from runner.engine.checkpoint.background import BackgroundWriter
from runner.engine.checkpoint.format import State, live_state, non_finite, save_best, save_checkpoint, weights_state
from runner.engine.checkpoint.images import ImageWriter
from runner.engine.checkpoint.rollback import withdraw_results
from runner.engine.checkpoint.trained_on import TrainedOn
from runner.engine.serialization import require_loadable
from runner.engine.task import Scores, Task, score_mode
from runner.errors import InputError, RunFailedError, abridge, suggest
from runner.store.directory import RunDirectory
from runner.store.metrics import MetricsLog
from runner.store.record import Best, Record

log = logging.getLogger(__name__)


class Checkpointer:
    """Writes a run's checkpoints, and keeps its best weights and its record up to date. Only rank 0 has one.

    Args:
        directory: The run.
        record: Its run.json, which is updated in place.
        config: Says which score is best, and how many checkpoints are kept.
        info: What the task's `describe` returned.
        task: Whose weights are saved.
        state: The checkpoint that training goes on from, which is empty for a fresh start.
        trained_on: The record of training samples that the checkpoints carry.
        is_stopping: Tells of a signal, after which a checkpoint does not wait long for the images before it.
    """

    def __init__(
        self,
        directory: RunDirectory,
        record: Record,
        config: Config,
        info: dict[str, Any],
        task: Task,
        state: State,
        trained_on: TrainedOn | None = None,
        is_stopping: Callable[[], int] = lambda: 0,
    ) -> None:
        self._trained_on = trained_on.entries() if trained_on else {}
        self.directory, self.record, self.config, self.info, self.task = directory, record, config, info, task
        self.metrics_log = open_metrics_log(directory, state)
        self._never_finite = non_finite(task.state_dict())  # such as an attention mask
        self.writer, self.images = BackgroundWriter(), ImageWriter(directory, is_stopping)
        self.best = record.best
        """The best evaluation so far. The record gets it once its weights are on the disk."""

    def reserve_memory(self, training: Mapping[str, Any]) -> None:
        """Allocate the copy of the weights and of the `training` state now, so that the first save need not."""
        self.writer.reserve({"model": self.task.state_dict()} | dict(training))

    def save(self, step: int, training: Mapping[str, Any], scores: Scores | None) -> None:
        """Save the weights after `step` steps, with the `training` state and the `scores` of that step, if it has any.

        If the checkpoint is large, or images are still being drawn, it returns as soon as the state is copied. The rest
        happens in the background.
        """
        self.writer.wait()
        if scores is not None:
            self.confirm(step, "val", scores)
        best = self.best
        # A step is evaluated a second time only after falling back from a damaged checkpoint. If it agrees with the
        # first time, the best has been chosen already.
        if scores is not None and (best is None or not self.metrics_log.has(f"val/{best.metric}", step)):
            candidate = self._candidate(step, scores)
            best = candidate if candidate and candidate.beats(best) else best
        self.best = best
        extras = {"journal": self.metrics_log.offset_after(step), "scores": scores, "best": best and vars(best)}
        state = live_state(self.record, self.info, self.task, step) | dict(training) | extras | self._trained_on
        self.writer.write(state, lambda snapshot: self._commit(snapshot, best), after=self.images.pending)

    def confirm(self, step: int, prefix: str, metrics: Mapping[str, float]) -> None:
        """If `step` is being redone, hold its `metrics` against those that the log has under `prefix`.

        Where they differ, all that was recorded since the last step that agreed is withdrawn.
        """
        metrics_log = self.metrics_log
        if metrics_log.reaches(step) and not metrics_log.confirm(step, _prefixed(prefix, metrics)):
            log.warning("Step %d came out differently this time, so what was recorded before is replaced.", step)
            self._withdraw(metrics_log.confirmed, scores_too=prefix == "val" and metrics_log.confirmed == step)

    def finish(self, step: int, finished: bool) -> None:
        """Wait for the last write, and record that the run is paused at `step`, or `finished`."""
        self.writer.wait()
        self.require_in_place()
        self.images.wait()
        if finished and self.metrics_log.reaches(step + 1):  # an earlier launch went further, with other weights
            self._withdraw(step)
        if finished and (best := self.best) and (best.value, best.mode) == (0, "max") and best.step < step:
            log.warning(
                "%s never rose above 0, so best.pt is of step %d. --at last uses the last.", best.metric, best.step
            )
        self.record.status = "finished" if finished else "paused"
        self.directory.write(self.record)

    def require_in_place(self) -> None:
        """Fail if the run's directory was moved or removed. Writing on would make half a run, with no lock."""
        if not self.metrics_log.is_in_place():
            raise RunFailedError(
                f"{self.directory.path} was moved or removed while the run trained. "
                "If it was moved, repeat the command with its new --root to resume."
            )

    def _withdraw(self, step: int, scores_too: bool = False) -> None:
        self.writer.wait()
        self.images.wait()
        withdraw_results(self.directory, self.record, step - 1 if scores_too else step)
        self.best = self.record.best
        self.directory.write(self.record)
        self.metrics_log.withdraw(step, scores_too)

    def close(self) -> None:
        """Wait for the last write, and close the metrics log."""
        with closing(self.metrics_log), closing(self.images):
            self.writer.close()

    def _commit(self, state: State, best: Best | None) -> None:
        step, scores = state["step"], state["scores"]
        if diverged := non_finite(state["model"]) - self._never_finite:
            raise RunFailedError(
                f"By step {step} these weights are not finite, so they were not saved: {abridge(sorted(diverged))}. "
                "Lower optim/lr, or set train/clip."
            )
        require_loadable(state["model"])
        path = self.directory.checkpoint_file(step)
        self.require_in_place()
        self.metrics_log.sync()
        save_checkpoint(path, state)
        if best and best is not self.record.best:
            save_best(self.directory.best_file, state, best)
        if scores is not None:
            self.log_scores(step, scores, best)
        self.record.step, self.record.checkpoint, self.record.best = step, path.name, best
        self.directory.write(self.record)
        for old in list(self.directory.checkpoints().values())[: -self.config.save.keep]:
            old.unlink(missing_ok=True)

    def log_scores(self, step: int, scores: Scores, best: Best | None) -> None:
        """Put the `scores` of `step` and the `best` so far in the metrics log, and print them."""
        self.metrics_log.append(step, evaluation_metrics(scores, best))
        shown = "  ".join(f"{name} {value:.4g}" for name, value in list(scores.items())[:8])
        shown += f"  ({self.record.seen} of its samples trained on)" if self.record.seen else ""
        log.info("step %d  val: %s%s", step, shown, "  (new best)" if best and best.step == step else "")

    def rescore(self, step: int, scores: Scores) -> None:
        """Give best.pt, of `step`, its `scores` under data or code that has changed. The task must hold its weights."""
        self.best = self.record.best = self._candidate(step, scores)
        if self.record.best:
            save_best(self.directory.best_file, self._weights(step), self.record.best)
        self.record.best_is_stale = False
        self.directory.write(self.record)

    def _weights(self, step: int) -> State:
        return weights_state(self.record, self.info, self.task, step) | self._trained_on

    def _candidate(self, step: int, scores: Scores) -> Best | None:
        """These scores as a best, or None if the deciding one is not finite."""
        metric = self.config.eval.metric
        require_metric(metric, scores)
        finite = {name: value for name, value in scores.items() if math.isfinite(value)}
        if metric not in finite:
            log.warning(
                "val/%s is %s at step %d, so these weights cannot become the best.", metric, scores[metric], step
            )
            return None
        modes = {name: score_mode(type(self.task), without_set(name, self.record.val_sets)) for name in finite} | {
            metric: self.config.eval.mode
        }
        falling = [name for name, mode in modes.items() if mode == "min"]
        return Best(metric, modes[metric], finite[metric], step, finite, self.record.validation_key, falling)


def open_metrics_log(directory: RunDirectory, state: State) -> MetricsLog:
    """Open the metrics log in `directory` for a run that goes on from the checkpoint `state`, or from none."""
    offset = state.get("journal", 0)  # the key under which released checkpoints hold it
    return MetricsLog(directory.metrics_file, offset, state.get("step", 0))


def best_needs_rescoring(record: Record) -> bool:
    """Whether the best scores in `record` were measured on other data, or by other code, than the run has now."""
    if not (record.best and "val" in record.fingerprints):
        return False
    return record.best_is_stale or record.best.data != record.validation_key


def without_set(score: str, sets: Iterable[str]) -> str:
    """The name of `score` as the task gave it, without that of any of the further validation `sets` before it."""
    name, _, rest = score.partition("/")
    return rest if rest and name in sets else score


def require_metric(metric: str, scores: Scores) -> None:
    """Refuse an `eval/metric` whose value, `metric`, is not among the task's `scores`."""
    if metric not in scores:
        raise InputError(f"eval/metric = {metric} is not among the task's scores. {suggest(metric, {*scores, 'loss'})}")


def evaluation_metrics(scores: Scores, best: Best | None) -> dict[str, float]:
    """The `scores` of an evaluation and the `best` so far, under their names in the metrics log."""
    return _prefixed("val", scores) | ({f"best/{best.metric}": best.value} if best else {})


def _prefixed(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
