"""Open, refresh and rebuild the SQLite index. It is brought up to date with the run directories when it is opened."""

import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

from runner.config.settings import flatten
from runner.config.values import as_text, digest
from runner.errors import InputError, RunnerError
from runner.resources import SHIPPED
from runner.store import slurm_queue
from runner.store.directory import RunDirectory
from runner.store.index import tables
from runner.store.record import Record
from runner.store.tags import read_edits

log = logging.getLogger(__name__)

BUSY_SECONDS = 3.0
_NOT_INDEXED = ("attempts", "accepted", "code", "source")  # long, and of no use in a listing


class UnusableIndexError(RunnerError):
    """The index at `path` is locked, read-only, damaged or from a later release.

    `reason` goes into the message. `damaged` says that rebuilding the index would help.
    """

    def __init__(self, path: Path, reason: str, damaged: bool = False) -> None:
        super().__init__(f"The index {path} cannot be used: {reason}.")
        self.damaged = damaged


@contextmanager
def opened(root: Path) -> Iterator[sa.Connection]:
    """Yield a connection to an up-to-date index of `root`.

    If the root's index.db cannot be used, as in a cluster job, a temporary index is built in memory.
    """
    engine = None
    if not slurm_queue.in_job() and ((root / "index.db").exists() or _stamps(root)):
        try:
            engine = _open_or_rebuild(root, BUSY_SECONDS)
        except UnusableIndexError as error:
            log.warning("%s Reading the run directories instead; `runner reindex` rebuilds it.", error)
    engine = engine or _open_and_refresh(root, ":memory:", 0)
    try:
        with engine.connect() as connection:
            yield connection
    finally:
        engine.dispose()


def update(root: Path) -> None:
    """Bring the index of `root` up to date. A failure is only a warning, because the index must never fail a run."""
    if slurm_queue.in_job() or not root.is_dir():
        return
    try:
        _open_or_rebuild(root, BUSY_SECONDS).dispose()
    except (UnusableIndexError, OSError) as error:
        log.warning("%s The run is safe in its directory; `runner reindex` rebuilds the index.", error)


def rebuild(root: Path) -> int:
    """Replace the index of `root` with a new one, and return the number of runs in it."""
    if not root.is_dir():
        raise InputError(f"There is no root at {root}. Name yours with --root.")
    fresh = root / f".index.{os.getpid()}.db"
    try:
        engine = _open_and_refresh(root, str(fresh), 0)
        with engine.connect() as connection:
            count = connection.scalar(sa.select(sa.func.count()).select_from(tables.runs))
        engine.dispose()
        for suffix in ("-journal", "-wal", "-shm"):  # SQLite would apply the old file's journal to the new one
            (root / f"index.db{suffix}").unlink(missing_ok=True)
        fresh.replace(root / "index.db")
    finally:
        fresh.unlink(missing_ok=True)
    return int(count or 0)


def _open_or_rebuild(root: Path, busy_seconds: float) -> sa.Engine:
    try:
        return _open_and_refresh(root, str(root / "index.db"), busy_seconds)
    except UnusableIndexError as error:
        if not error.damaged:
            raise
        log.warning("%s Rebuilding it from the run directories.", error)
    rebuild(root)
    return _open_and_refresh(root, str(root / "index.db"), busy_seconds)


def _open_and_refresh(root: Path, database: str, busy_seconds: float) -> sa.Engine:
    # Transactions are begun by hand: only BEGIN IMMEDIATE makes writers wait for each other instead of failing.
    engine = sa.create_engine(
        "sqlite://",
        creator=lambda: sqlite3.connect(database, timeout=busy_seconds, isolation_level=None),
        poolclass=sa.StaticPool,
    )
    try:
        with engine.connect() as connection:
            stamps = _stamps(root)
            if _revision(connection) != tables.REVISION or _indexed(connection) != stamps:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                _migrate(connection, Path(database))
                _copy_changes(connection, root, stamps)
                connection.commit()
    except (sa.exc.DBAPIError, sqlite3.Error) as error:
        engine.dispose()
        code = getattr(cause := getattr(error, "orig", error), "sqlite_errorcode", 0) & 0xFF
        damaged = code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
        raise UnusableIndexError(Path(database), str(cause), damaged) from None
    return engine


def _revision(connection: sa.Connection) -> str | None:
    if not connection.scalar(sa.text("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'")):
        return None
    return str(connection.scalar(sa.text("SELECT version_num FROM alembic_version")))


def _migrate(connection: sa.Connection, path: Path) -> None:
    revision = _revision(connection)
    if revision == tables.REVISION:
        return
    from alembic import command  # slow to import, and seldom needed
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(SHIPPED / "migrations").replace("%", "%%"))
    try:
        command.upgrade(config, "head")
    except CommandError:
        raise UnusableIndexError(path, f"its revision {revision} is from a later release of runner") from None


def _stamps(root: Path) -> dict[str, str]:
    """For each run directory's name, a text that changes whenever its row in the index has to."""
    if not root.is_dir():
        return {}
    stamps: dict[str, str] = {}
    opened_root = os.open(root, os.O_RDONLY)  # so that its path is looked up once, and not twice for each run
    try:
        for name in os.listdir(root):  # noqa: PTH208 (a Path for each would double the time)
            try:
                # labels.json and mlflow.json are replaced by renaming, which changes the directory's own time.
                file = os.stat(f"{name}/run.json", dir_fd=opened_root)
                changed = os.stat(name, dir_fd=opened_root).st_mtime_ns
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                if re.fullmatch("[0-9a-f]{12}", name):  # and not, say, lost+found
                    log.warning("Leaving out a run: %s cannot be read (%s).", root / name, error.strerror)
                continue
            stamps[name] = f"{file.st_ino}:{file.st_mtime_ns}:{file.st_size}:{changed}"
            if changed % 1_000_000 == 0:  # coarse times, as on Lustre, hide a second change within a second
                stamps[name] += _edits_stamp(RunDirectory(root / name))
    finally:
        os.close(opened_root)
    return stamps


def _edits_stamp(directory: RunDirectory) -> str:
    return ":" + digest([read_edits(directory.tags_file), directory.mlflow_state().get("run_id")])[:8]


def _indexed(connection: sa.Connection) -> dict[str, str]:
    with closing(connection.connection.cursor()) as cursor:  # SQLAlchemy's rows would take three times as long
        cursor.execute("SELECT directory, stamp FROM runs")
        return dict(cursor.fetchall())


def _copy_changes(connection: sa.Connection, root: Path, stamps: dict[str, str]) -> None:
    indexed = _indexed(connection)
    if outdated := [name for name, stamp in indexed.items() if stamps.get(name) != stamp]:
        _delete(connection, outdated)
    # In the order of the tables' keys, so that SQLite appends.
    for name, stamp in sorted(item for item in stamps.items() if indexed.get(item[0]) != item[1]):
        directory = RunDirectory(root / name)
        try:
            _insert(connection, directory, directory.read_with_edits(), stamp)
        except InputError as error:
            log.warning("Leaving out a run: %s", error)
        except (LookupError, TypeError, ValueError, AttributeError, sa.exc.IntegrityError) as error:
            _delete(connection, [name])
            reason = getattr(error, "orig", error)
            log.warning("Leaving out a run: run.json or labels.json in %s is damaged (%r).", directory.path, reason)


def _delete(connection: sa.Connection, names: list[str]) -> None:
    for table in tables.metadata.tables.values():
        connection.execute(
            table.delete().where(table.c.directory == sa.bindparam("gone")), [{"gone": n} for n in names]
        )


def _insert(connection: sa.Connection, directory: RunDirectory, record: Record, stamp: str) -> None:
    name, best = directory.path.name, record.best
    row = {
        "directory": name,
        "stamp": stamp,
        "id": record.id,
        "name": record.config["run"]["name"],
        "status": record.status,
        "step": record.step,
        "task": record.config["task"]["name"],
        "experiment": record.config["run"]["experiment"],
        "parent": record.parent,
        **{key: getattr(best, key, None) for key in ("metric", "mode", "value", "data")},
        "created": record.created,
        "mlflow_run_id": directory.mlflow_state().get("run_id"),
        "finetuned": record.is_finetuned,
        "family": digest({key: value for key, value in flatten(record.identity).items() if key != "train/seed"})[:16],
        "tags": record.config["run"]["tags"],
    }
    connection.execute(tables.runs.insert(), row)
    brief = {key: value for key, value in vars(record).items() if key not in _NOT_INDEXED} | {
        "best": best and vars(best)
    }
    connection.execute(tables.records.insert(), {"directory": name, "record": brief})
    settings = [
        (name, key.lower(), _storable(as_text(value)), float(value) if type(value) in (int, float) else None)
        for key, value in flatten(record.config).items()
    ]
    connection.exec_driver_sql("INSERT OR IGNORE INTO settings VALUES (?, ?, ?, ?)", settings)  # faster than insert()
    if best and best.scores:
        scores = [
            {
                "directory": name,
                "metric": metric,
                "mode": "min" if metric in best.lower_is_better else "max",
                "value": value,
            }
            for metric, value in best.scores.items()
        ]
        connection.execute(tables.scores.insert(), scores)


def _storable(text: str) -> str:
    """Escape the characters that SQLite refuses. They come from file names that are not UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
