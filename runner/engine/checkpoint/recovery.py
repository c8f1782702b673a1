"""Find where a run goes on from, and complete what a kill cut short after its last checkpoint."""

import logging
from contextlib import closing
from pathlib import Path

from runner.engine.checkpoint.checkpointer import evaluation_metrics, open_metrics_log
from runner.engine.checkpoint.format import DamagedError, State, is_best_of, load_checkpoint, save_best
from runner.engine.checkpoint.rollback import withdraw_results
from runner.errors import InputError
from runner.store.directory import RunDirectory, is_intact
from runner.store.record import Best, Record

log = logging.getLogger(__name__)


def recover(directory: RunDirectory, record: Record, changed: bool = False) -> Path | None:
    """Find the newest whole checkpoint in `directory`, and bring best.pt, the metrics log and `record` in line with it.

    If the data or the code has `changed`, the steps after it will come out differently, so their results are withdrawn.
    """
    path, state = _newest_whole(directory, record)
    if path is not None:
        _complete(directory, record, path, state)
    if changed:
        step = state.get("step", -1)  # with no checkpoint, not even step 0's images and scores stand
        withdraw_results(directory, record, step)
        with closing(open_metrics_log(directory, state)) as metrics_log:
            metrics_log.withdraw(step)
    return path


def _complete(directory: RunDirectory, record: Record, path: Path, state: State) -> None:
    if (
        record.checkpoint
        and record.step > state["step"]
        and not any(path.parent.glob(f"{Path(record.checkpoint).stem}.*"))
    ):
        log.warning("The checkpoint %s is gone, so the run falls back to %s.", record.checkpoint, path.name)
    record.step, record.checkpoint = state["step"], path.name
    record.best = _recover_best(directory, state)
    if state.get("scores") is not None:
        with closing(open_metrics_log(directory, state)) as metrics_log:
            metrics_log.append(state["step"], evaluation_metrics(state["scores"], _best_of(state)))


def recover_best(directory: RunDirectory, record: Record) -> None:
    """Restore best.pt of the finished run in `directory` from its checkpoint, or tell `record` that it is lost."""
    assert record.best
    try:
        save_best(directory.best_file, load_checkpoint(directory.checkpoint_file(record.best.step)), record.best)
    except DamagedError:
        log.warning(
            "best.pt is damaged, gone or another's, and its checkpoint is gone. The weights of step %d are lost.",
            record.best.step,
        )
        record.best = None
        directory.best_file.unlink(missing_ok=True)
    else:
        log.warning(
            "best.pt was damaged, gone or another's, and is restored from the checkpoint of step %d.", record.best.step
        )


def best_is_intact(directory: RunDirectory, record: Record) -> bool:
    """Whether the best.pt in `directory` opens and is the run's, or `record` says that there is none yet."""
    try:
        return record.best is None or is_best_of(load_checkpoint(directory.best_file), record)
    except DamagedError:
        return False


def must_redo_its_end(directory: RunDirectory, record: Record) -> bool:
    """Whether the finished run of `record` has lost its last checkpoint, and `directory` has one to make it again from.

    A run whose checkpoints were all removed, as to save space, is left as it is.
    """
    saved = list(directory.checkpoints().values())
    if not saved or (saved[-1].name == record.checkpoint and is_intact(saved[-1])):
        return False
    if not (redo := any(map(is_intact, saved))):
        log.warning("None of the checkpoints of run %s opens, so its last weights are lost.", record.id)
    return redo


def _newest_whole(directory: RunDirectory, record: Record) -> tuple[Path | None, State]:
    damaged: dict[Path, DamagedError] = {}
    for path in reversed(directory.checkpoints().values()):
        try:
            state = load_checkpoint(path)
        except DamagedError as error:
            damaged[path] = error
            continue
        for bad, reason in damaged.items():
            log.warning("%s It is damaged, so the run falls back to %s.", reason, path.name)
            bad.replace(bad.with_suffix(".damaged"))
        return path, state
    if damaged or record.checkpoint:
        cause = next(iter(damaged.values()), "They are all gone.")
        raise InputError(
            f"Run {record.id} reached step {record.step}, but none of its checkpoints opens. {cause} "
            f"Restore one into {directory.path / 'checkpoints'}, or start over with --delete."
        )
    return None, {}


def _recover_best(directory: RunDirectory, newest: State) -> Best | None:
    expected, stored = _best_of(newest), None
    try:
        if (state := load_checkpoint(directory.best_file)).get("id") != newest["id"] or "optimizer" in state:
            raise DamagedError(f"{directory.best_file} is not this run's best.")
        stored = _best_of(state)
    except DamagedError as error:
        if expected and (expected.step != newest["step"] or directory.best_file.exists()):
            log.warning("%s Looking for its weights among the checkpoints.", error)
    if expected is None:
        return stored
    if stored and (stored.step == expected.step or stored.data != expected.data or not expected.beats(stored)):
        return stored  # which may have been scored again since the checkpoint was written
    try:
        same_step = expected.step == newest["step"]
        state = newest if same_step else load_checkpoint(directory.checkpoint_file(expected.step))
    except DamagedError:
        log.warning("The best weights, of step %d, are lost.", expected.step)
        if stored is None:
            directory.best_file.unlink(missing_ok=True)
        return stored
    save_best(directory.best_file, state, expected)
    return expected


def _best_of(state: State) -> Best | None:
    return Best(**state["best"]) if state.get("best") else None
