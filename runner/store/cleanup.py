"""Free disk space for `runner rm` and `runner gc`. Removals are planned first, so that they can be confirmed."""

import logging
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runner.errors import InputError, LockedError, abridge
from runner.store import lock, slurm_queue
from runner.store.directory import RunDirectory, is_intact
from runner.store.index import database, queries
from runner.store.index.filters import Filter
from runner.store.mlflow import mirror
from runner.store.mlflow.target import choose_sync_target
from runner.store.record import Record
from runner.system import atomic

log = logging.getLogger(__name__)

TRASH = ".trash"


@dataclass(frozen=True)
class Removal:
    """What is to be removed of one run. `record` is the run as it was when the removal was planned."""

    directory: RunDirectory
    record: Record
    files: tuple[Path, ...] | None
    """The files to delete, or None to remove the whole run."""
    size: int
    """The bytes that this frees."""


def plan_removal(root: Path, directories: Sequence[RunDirectory]) -> list[Removal]:
    """Plan to remove the runs in `directories` entirely, or raise an error if any of them has to stay.

    A run has to stay while it trains, while it is a SLURM job, and while an unfinished child still needs its weights.
    Children are looked for in `root` and in the runs' own roots.
    """
    jobs = slurm_queue.queued(directories)
    needed = _files_in_use({root, *(directory.root for directory in directories)}, leaving=directories)
    for directory in directories:
        lock.refuse_if_held(directory.path)
        if job := jobs.get(directory):
            raise job.removal_error(directory)
        if children := [child for users in needed[directory.read().id].values() for child in users]:
            raise InputError(
                f"Run {directory.path.name} holds the weights that the unfinished {abridge(children)} started from. "
                "Finish that first, or remove it too."
            )
    return [_whole_run(directory) for directory in dict.fromkeys(directories)]


def plan_gc(root: Path, where: Filter, keep: int, failed: bool) -> list[Removal]:
    """Plan to remove old checkpoints. Runs that are training or are SLURM jobs are left alone.

    Args:
        root: The root to clean.
        where: Which of its runs to consider.
        keep: How many of each run's newest checkpoints stay.
        failed: Remove failed runs entirely, unless they can be resumed or an unfinished child needs their weights.
    """
    runs = {RunDirectory(run.dir): run for run in queries.list_runs(root, where) if run.status != "running"}
    jobs = slurm_queue.queued(runs)
    idle = [directory for directory in runs if directory not in jobs and not lock.is_held(directory.path)]
    leaving = {directory for directory in idle if failed and runs[directory].status == "failed"}
    if resumable := {directory for directory in leaving if directory.read().was_told_to_resume}:
        names = abridge(sorted(directory.path.name for directory in resumable))
        log.warning("These failed runs can be resumed, so they stay: %s. `runner rm` removes them.", names)
        leaving -= resumable
    needed = _files_in_use({root}, leaving)
    while staying := {directory for directory in leaving if needed[runs[directory].id]}:
        leaving -= staying  # these stay, so the runs that they started from must stay too
        needed = _files_in_use({root}, leaving)
    found = [
        _whole_run(directory) if directory in leaving else _old_files(directory, keep, needed[runs[directory].id])
        for directory in idle
    ]
    return [removal for removal in found if removal.files != ()]


def apply_removals(root: Path, removals: Iterable[Removal]) -> list[Removal]:
    """Make the planned `removals`, update MLflow and the index of `root`, and return the removals that were made.

    A run that has been launched since the plan was made is left alone, with a warning.
    """
    done, retired = [], defaultdict(list)
    for removal in removals:
        directory, record = removal.directory, removal.record
        target = choose_sync_target(directory, record) if directory.mlflow_state() else None
        try:
            with lock.holding(directory.path):
                if directory.read() != record:
                    raise LockedError(f"Run {record.id} has been launched since.")
                _remove(removal)
        except LockedError:
            log.warning("Run %s has just been launched, so it is left alone.", record.id)
            continue
        done.append(removal)
        if target and removal.files is None and (target.database is None or target.database.exists()):
            retired[target].append(record.uuid)
    for folder in {root, *(removal.directory.root for removal in done)}:
        shutil.rmtree(folder / TRASH, ignore_errors=True)
    for target, uuids in retired.items():
        if error := mirror.retire(target, uuids):
            log.warning("MLflow at %s still lists the removed runs (%s). Delete them in its UI.", target, error)
    if done:
        database.update(root)
    return done


def _remove(removal: Removal) -> None:
    for path in removal.files or ():
        path.unlink(missing_ok=True)
    if removal.files is None:  # renamed first, so that a kill leaves the run whole or gone
        trash = removal.directory.root / TRASH
        trash.mkdir(exist_ok=True)
        for path in _folders(removal.directory):
            path.rename(trash / uuid.uuid4().hex)


def _folders(directory: RunDirectory) -> list[Path]:
    """The run's directory, and its artifacts in the root's MLflow store, which hold a second best.pt."""
    copy = str(directory.mlflow_state().get("run_id"))
    copies = directory.root.glob(f"mlflow/artifacts/*/{copy}") if re.fullmatch("[0-9a-f]{32}", copy) else ()
    return [directory.path, *copies]


def _whole_run(directory: RunDirectory) -> Removal:
    files = (Path(top, name) for path in _folders(directory) for top, _, names in os.walk(path) for name in names)
    return Removal(directory, directory.read(), None, _size(files))


def _old_files(directory: RunDirectory, keep: int, needed: Iterable[str]) -> Removal:
    record, saved = directory.read(), list(directory.checkpoints().values())
    kept = {*needed, *(path.name for path in saved[-keep:])}
    if len(saved) > keep:  # an older checkpoint is what a damaged file is recovered from
        kept.add(next((path.name for path in reversed(saved) if is_intact(path)), saved[0].name))
        if record.best and not is_intact(directory.best_file):
            kept.add(directory.checkpoint_file(record.best.step).name)
    leftovers = [
        *directory.path.glob("checkpoints/*.damaged"),
        *directory.path.glob("checkpoints/*.withdrawn"),
        *directory.path.rglob(f".*{atomic.PARTIAL}"),
    ]
    files = tuple(path for path in [*saved, *leftovers] if path.name not in kept)
    return Removal(directory, record, files, _size(files))


def _files_in_use(roots: Iterable[Path], leaving: Iterable[RunDirectory]) -> dict[str, dict[str, list[str]]]:
    """The ids of the unfinished children that are not `leaving`, by parent id and by the file they started from."""
    needed: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    gone = set(leaving)
    for run in (run for root in roots for run in queries.list_runs(root)):
        if run.parent and run.status != "finished" and (child := RunDirectory(run.dir)) not in gone:
            needed[run.parent][Path((child.read().source or {}).get("path", "")).name].append(run.id)
    return needed


def _size(files: Iterable[Path]) -> int:
    total = 0
    for path in files:
        with suppress(OSError):
            total += path.lstat().st_size
    return total
