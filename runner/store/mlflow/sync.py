"""Bring MLflow's copies of runs up to date, outside training."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from runner.errors import InputError
from runner.store.directory import RunDirectory
from runner.store.mlflow import mirror
from runner.store.mlflow.target import Target, choose_sync_target, is_behind, is_switched_off

log = logging.getLogger(__name__)


def sync_runs(
    directories: Iterable[RunDirectory], uri: str | None = None, stall_seconds: float = mirror.SYNC_STALL_SECONDS
) -> list[dict[str, Any]]:
    """Copy each run to its own store, or to `uri`. Returns, for each, where it went or why it did not."""
    by_target = defaultdict(list)
    for directory in directories:
        by_target[choose_sync_target(directory, directory.read(), uri)].append(directory)
    results = []
    for target, runs in by_target.items():
        done = mirror.copy_runs(target, runs, stall_seconds)
        for run in runs:
            error = None if str(run.path) in done.completed else done.error or "the copy was interrupted"
            results.append(
                {"id": run.path.name, "to": str(target), "mlflow_run_id": run.delivery().get("run_id"), "error": error}
            )
    return results


def runs_behind(directories: Iterable[RunDirectory], only: Target | None = None) -> list[RunDirectory]:
    """The runs that are tracked, and of which their store lacks something."""
    found = []
    for directory in directories:
        with suppress(InputError, OSError):  # removed or damaged since it was listed
            record = directory.read()
            if is_switched_off(directory, record):
                continue
            target = choose_sync_target(directory, record)
            wanted = target == only if only else target.is_usable_here
            if wanted and is_behind(directory, record, target):
                found.append(directory)
    return found


def catch_up_runs(directories: Iterable[RunDirectory]) -> None:
    """As a side effect of another command, which a dead server must neither hold up nor fail."""
    if failed := [
        result for result in sync_runs(runs_behind(directories), None, mirror.STALL_SECONDS) if result["error"]
    ]:
        log.warning(
            "MLflow at %s is not up to date (%s). Run `runner sync` when it is back.",
            failed[0]["to"],
            failed[0]["error"],
        )
