"""Look after the file of an MLflow store in SQLite: create it safely, and mend it after a move."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from runner.store.mlflow.traffic import Heartbeat
from runner.system import atomic

CREATION_SECONDS = 120  # how long to wait for another process that is creating the store


def create_database(database: Path, initialise: Callable[[str], None], heartbeat: Heartbeat) -> None:
    """Create the store `database` if it is missing, under a lock and under a temporary name.

    MLflow's own way to create a store survives neither a second creator nor a kill. `initialise` makes the tables in
    the file of the name that it is given, and `heartbeat` is told of the wait for the lock.
    """
    if database.exists():
        return
    heartbeat(CREATION_SECONDS)
    with FileLock(database.with_name(f".{database.name}.lock"), timeout=CREATION_SECONDS):
        heartbeat(0)
        if database.exists():
            return
        aside = f".{database.name}{atomic.PARTIAL}"
        for leftover in (aside, f"{aside}-journal"):
            database.with_name(leftover).unlink(missing_ok=True)
        initialise(aside)
        database.with_name(aside).replace(database)


def relocate_artifacts(database: Path, artifacts: Path) -> None:
    """Point the paths in `database` at `artifacts` after a move. They are absolute, and MLflow has no call for it."""
    here = artifacts.as_uri()
    with closing(sqlite3.connect(database, timeout=20)) as connection, connection:
        (default,) = connection.execute("SELECT artifact_location FROM experiments WHERE experiment_id = 0").fetchone()
        if (before := default.rpartition("/")[0]) != here:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                connection.execute(
                    f"UPDATE {table} SET {column} = :here || substr({column}, length(:before) + 1) "
                    f"WHERE substr({column}, 1, length(:before)) = :before",
                    {"here": here, "before": before},
                )
