"""Bring MLflow's copies of runs up to date, outside training."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from runner.store import mirror, tracking
from runner.store.directory import RunDirectory


def sync(directories: Iterable[RunDirectory], uri: str | None = None) -> list[dict[str, Any]]:
    """Copy each run to its own store, or to `uri`. Returns, for each, where it went or why it did not."""
    by_target = defaultdict(list)
    for directory in directories:
        by_target[tracking.choose_for_sync(directory, directory.read(), uri)].append(directory)
    results = []
    for target, runs in by_target.items():
        done = mirror.deliver(target, runs)
        for run in runs:
            error = None if str(run.path) in done.delivered else done.trouble or "the copy was interrupted"
            results.append(
                {"id": run.path.name, "to": str(target), "mlflow_run_id": run.delivery().get("run_id"), "error": error}
            )
    return results
