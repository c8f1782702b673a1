"""Withdraw what a run recorded for steps whose weights no longer stand.

A run that goes on from a checkpoint redoes the steps after it. Usually it gets the same weights again, and the first
records stay. With other code or data, another number of processes or a GPU's rounding, it does not.
"""

import dataclasses
import logging
import math
from contextlib import suppress

from runner.engine.checkpoint.format import DamagedError, State, load_checkpoint, save_best
from runner.store import evaluations
from runner.store.directory import RunDirectory
from runner.store.record import Best, Record

log = logging.getLogger(__name__)


def withdraw_results(directory: RunDirectory, record: Record, step: int) -> None:
    """Withdraw the best weights, images and evaluations that the run in `directory` has for steps after `step`.

    The `record` is updated, and the caller writes it. The caller also cuts the metrics log, and does that last: as long
    as the log disagrees with the redone steps, a kill only leads to this being called again.
    """
    if record.best and record.best.step > step:
        record.best = _replace_best(directory, record.best)
    stale = [path for _, at, path in directory.images() if at > step] + evaluations.files_after(directory, step)
    for path in stale:
        path.unlink(missing_ok=True)


def _replace_best(directory: RunDirectory, withdrawn: Best) -> Best | None:
    """Set best.pt aside, and make a new one from the best of the checkpoints, all of which stand."""
    aside = directory.checkpoint_file(withdrawn.step).with_suffix(".withdrawn")
    best, best_state = None, {}
    for path in directory.checkpoints().values():
        with suppress(DamagedError):
            if (found := _as_best(state := load_checkpoint(path), withdrawn)) and found.beats(best):
                best, best_state = found, state
    with suppress(FileNotFoundError):
        directory.best_file.replace(aside)
    if best:
        save_best(directory.best_file, best_state, best)
    log.warning(
        "The best weights were of step %d, which is being redone differently. They are set aside as %s. %s",
        withdrawn.step,
        aside,
        f"The best of the kept checkpoints, of step {best.step}, takes their place."
        if best
        else "None takes their place.",
    )
    return best


def _as_best(state: State, like: Best) -> Best | None:
    """The evaluation that a checkpoint holds, if it has one."""
    scores = {name: value for name, value in (state.get("scores") or {}).items() if math.isfinite(value)}
    if like.metric not in scores or not state.get("best"):
        return None
    data = state["best"]["data"]
    return dataclasses.replace(like, value=scores[like.metric], step=state["step"], scores=scores, data=data)
