"""Upload a run directory to MLflow. Only this module imports mlflow, and only the mirror process loads it.

Every write can be repeated: a point that is sent again has the same timestamp, so MLflow takes it for the same point.
"""

import hashlib
import os
import re
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from PIL import Image

from runner.config.values import as_text, digest
from runner.store import slurm_queue
from runner.store.directory import RunDirectory
from runner.store.metrics import read_metrics
from runner.store.mlflow.fields import key_for, name_of, params_of, tags_of
from runner.store.mlflow.target import SQLITE, Target, sync_stamp
from runner.store.record import Record
from runner.system import atomic

Heartbeat = Callable[[], None]
"""A function that is called after each bit of progress, so that a slow store can be told from a dead one."""

BATCH = 900  # MLflow takes 1,000 items in a call, of which 100 may be params or tags
REFRESH_SECONDS = 30  # how often a file that keeps changing, such as best.pt, is sent while the run trains
STATUSES = {"running": "RUNNING", "finished": "FINISHED", "paused": "KILLED", "failed": "FAILED", "crashed": "FAILED"}


class MlflowStore:
    """A client for the MLflow server or database `target`.

    A missing SQLite store is created, and `heartbeat` is called while another process does so. Opening an SQLite store
    changes the working directory.
    """

    def __init__(self, target: Target, heartbeat: Heartbeat) -> None:
        self.target = target
        self.artifacts: Path | None = None
        uri = target.uri
        if database := target.database:
            database.parent.mkdir(parents=True, exist_ok=True)
            os.chdir(database.parent)  # MLflow misreads a % or ? in a database's path, so it is given none
            uri = SQLITE + database.name
            self.artifacts = database.with_name("artifacts" if target.uri is None else "mlartifacts")
            _create_database(database, self.artifacts, heartbeat)
            if target.uri is None:
                _relocate_artifacts(database, self.artifacts)
        self.client = MlflowClient(uri)
        self._sweeps: dict[tuple[str, str], str] = {}

    def experiment_id(self, name: str) -> str:
        """The id of the experiment `name`, which is created or restored if necessary."""
        if (found := self.client.get_experiment_by_name(name)) is None:
            folder = hashlib.sha256(name.encode()).hexdigest()[:8]
            location = (self.artifacts / folder).as_uri() if self.artifacts else None
            try:
                # The tag makes MLflow's UI open the experiment as one of training runs.
                tags = {"mlflow.experimentKind": "custom_model_development"}
                return str(self.client.create_experiment(name, location, tags))
            except MlflowException:
                if (found := self.client.get_experiment_by_name(name)) is None:  # else another run was quicker
                    raise
        if found.lifecycle_stage == "deleted":
            self.client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def find_runs(self, uuid: str, view: int) -> list[Run]:
        """The MLflow runs tagged with a run's `uuid`, active ones first. `view` is an MLflow `ViewType`."""
        experiments = [found.experiment_id for found in self.client.search_experiments(ViewType.ALL)]
        runs = self.client.search_runs(experiments, f"tags.`runner.uuid` = '{re.sub(r'[^0-9a-f]', '', uuid)}'", view)
        return sorted(runs, key=lambda run: (run.info.lifecycle_stage != "active", run.info.run_id))

    def retire(self, uuid: str) -> None:
        """Mark the MLflow runs tagged with `uuid` as deleted."""
        for run in self.find_runs(uuid, ViewType.ACTIVE_ONLY):
            self.client.delete_run(run.info.run_id)

    def sweep_parent(self, experiment: str, name: str) -> str:
        """The id of the MLflow run under which the sweep `name` is nested, in the `experiment` with that id.

        The run is created if necessary. If two processes create one at once, the older stays.
        """
        key = digest(name)[:16]
        query = [experiment], f"tags.`runner.group` = '{key}'"
        if (experiment, name) not in self._sweeps:
            with self._sweep_lock():
                mine = None
                if not (found := self.client.search_runs(*query)):
                    mine = self.client.create_run(experiment, tags={"runner.group": key}, run_name=name[:250])
                    self.client.set_terminated(mine.info.run_id)
                    found = self.client.search_runs(*query)
                oldest = min((run.info.start_time, run.info.run_id) for run in found)[1]
                if mine and mine.info.run_id != oldest:
                    self.client.delete_run(mine.info.run_id)
            self._sweeps[experiment, name] = oldest
        return self._sweeps[experiment, name]

    def _sweep_lock(self) -> AbstractContextManager[Any]:
        """A lock for the mirrors of this root. A cluster job gets none: it may write only inside its run."""
        return nullcontext() if slurm_queue.in_job() else FileLock(self.target.root / ".sweeps.lock", timeout=60)


class RunUploader:
    """Uploads the run in `directory` to `store`, and calls `heartbeat` as it makes progress.

    Constructing it finds or creates the MLflow run, and sends the params.
    """

    def __init__(self, store: MlflowStore, directory: RunDirectory, heartbeat: Heartbeat) -> None:
        self.store, self.client, self.directory, self.heartbeat = store, store.client, directory, heartbeat
        record = directory.read_with_edits()
        with self._run_lock():
            state = directory.mlflow_state()
            run = self._find_or_create(store, record, state.get("run_id"))
            self.run_id: str = run.info.run_id
            known = state if state.get("run_id") == self.run_id else {}
            self.state: dict[str, Any] = {
                "target": store.target.public_uri,
                "experiment_id": run.info.experiment_id,
                "run_id": self.run_id,
                "files": known.get("files", {}),
                "tags": known.get("tags", ["runner.error"]),
            }
            self._save()
        # The store itself says what it has, so a store that was emptied or restored from a backup is filled again.
        self.offset = int(run.data.tags.get("runner.journal", 0))
        self.tags = dict(run.data.tags)
        self.status = run.info.status
        self.sent_at: dict[str, float] = {}
        params = [Param(key_for(key), as_text(value)[:6000]) for key, value in params_of(record).items()]
        for chunk in _chunks([param for param in params if param.key not in run.data.params], 100):
            self.client.log_batch(self.run_id, params=chunk)
        for uuid in record.retired:
            store.retire(uuid)

    def push(self, final: bool) -> None:
        """Send the metrics, tags, files and status that are new.

        Unless this is the `final` push, a file that was sent in the last `REFRESH_SECONDS` is not sent again yet.
        """
        record = self.directory.read_with_edits()
        status, stamp = self.directory.status(record), sync_stamp(self.directory, record)
        if self.state.get("stamp") == stamp:
            return
        if status == "running":
            self._set_status(status, record)
        self._send_metrics()
        self._update_tags(record, status)
        with self._run_lock():
            try:
                self._send_files(final)
            finally:  # the artifacts may be in a store of their own, which can fail alone
                self._set_status(status, record)
            if final:
                self.state["stamp"] = stamp
            self._save()

    def _find_or_create(self, store: MlflowStore, record: Record, known_id: str | None) -> Run:
        run = None
        if known_id:
            try:
                run = self.client.get_run(known_id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        if run is None or run.data.tags.get("runner.uuid") != record.uuid:
            # A mirror may have been killed between creating the run and writing down its id.
            run = next(iter(store.find_runs(record.uuid, ViewType.ALL)), None)
        if run is None:
            experiment = store.experiment_id(record.config["run"]["experiment"])
            tags = {"runner.uuid": record.uuid, "runner.id": record.id}
            return self.client.create_run(experiment, int(record.created * 1000), tags, name_of(record))
        if self.client.get_experiment(run.info.experiment_id).lifecycle_stage == "deleted":
            self.client.restore_experiment(run.info.experiment_id)
            run = self.client.get_run(run.info.run_id)
        if run.info.lifecycle_stage == "deleted":
            self.client.restore_run(run.info.run_id)
        return run

    def _send_metrics(self) -> None:
        points: list[Metric] = []
        end = self.offset
        for entry in read_metrics(self.directory.metrics_file, self.offset):
            timestamp = round(entry.time * 1000)
            points += [Metric(key_for(key), value, timestamp, entry.step) for key, value in entry.metrics.items()]
            end = entry.end
            if len(points) >= BATCH:
                self._send_points(points, end)
                points = []
        if points:
            self._send_points(points, end)

    def _send_points(self, points: list[Metric], end: int) -> None:
        for chunk in _chunks(points, 1000):
            self.client.log_batch(self.run_id, metrics=chunk)
        self.client.set_tag(self.run_id, "runner.journal", end)
        self.offset = end
        self.heartbeat()

    def _update_tags(self, record: Record, status: str) -> None:
        """Send the run's tags, and delete those that it no longer has. Tags that people added in MLflow stay."""
        tags = tags_of(record, status, self.directory)
        if sweep := record.config["run"].get("sweep"):
            tags["mlflow.parentRunId"] = self.store.sweep_parent(self.state["experiment_id"], sweep)
        for key in [key for key in self.state["tags"] if key in self.tags and key not in tags]:
            self.client.delete_tag(self.run_id, key)
            del self.tags[key]
        self.state["tags"] = sorted(tags)
        self._send_tags(tags)

    def _send_tags(self, tags: dict[str, str]) -> None:
        for chunk in _chunks([RunTag(key, value) for key, value in tags.items() if self.tags.get(key) != value], 100):
            self.client.log_batch(self.run_id, tags=chunk)
        self.tags |= tags

    @cached_property
    def remote_sizes(self) -> dict[str, int]:
        """The size in bytes of each artifact that the store has, by path."""
        return dict(self._listing(None))

    def _send_files(self, final: bool) -> None:
        directory = self.directory
        images = directory.images()
        # MLflow names an image itself, and writes the thumbnail last.
        shown = {file.partition("+timestamp+")[0] for file in self.remote_sizes if file.endswith(".webp")}
        for name, step, path in images:
            if (stem := f"images/{name}+step+{step}") not in shown and (image := _open_for_upload(path)):
                self.client.log_image(self.run_id, image, key=name, step=step, synchronous=True)
                self.remote_sizes[f"{stem}+timestamp+.webp"] = 0
                self.heartbeat()
        if images:
            self._send_tags(self.tags | {"mlflow.loggedImages": "True"})
        own = (directory.config_file, directory.record_file, directory.log_file, directory.best_file)
        files = {path.name: path for path in own}
        others = set(directory.artifacts.rglob("[!.]*")) - {path for _, _, path in images}
        files |= {str(path.relative_to(directory.artifacts)): path for path in sorted(others)}
        # MLflow's own viewer opens at step 0, so each image's latest version is also a plain artifact.
        files |= {f"pictures/{name}.png": path for name, _, path in images}
        for name, path in files.items():
            if path.is_file() and (final or time.monotonic() - self.sent_at.get(name, -1e9) > REFRESH_SECONDS):
                self._send_file(name, path)

    def _send_file(self, name: str, path: Path) -> None:
        stat = path.stat()
        version = [stat.st_size, stat.st_mtime_ns]
        if self.state["files"].get(name) != version or self.remote_sizes.get(name) != stat.st_size:
            folder, _, file_name = name.rpartition("/")
            with tempfile.TemporaryDirectory() as scratch:  # MLflow names an artifact after its file
                Path(scratch, file_name).symlink_to(path)
                self.client.log_artifact(self.run_id, str(Path(scratch, file_name)), folder or None)
            self.state["files"][name], self.remote_sizes[name] = version, stat.st_size
            self.sent_at[name] = time.monotonic()
            self.heartbeat()

    def _set_status(self, status: str, record: Record) -> None:
        if STATUSES[status] != self.status:
            if status == "running":
                self.client.update_run(self.run_id, status="RUNNING")
            else:
                self.client.set_terminated(self.run_id, STATUSES[status], int(record.updated * 1000))
            self.status = STATUSES[status]

    def _listing(self, folder: str | None) -> Iterator[tuple[str, int]]:
        for file in self.client.list_artifacts(self.run_id, folder):
            yield from self._listing(file.path) if file.is_dir else [(file.path, file.file_size or 0)]

    def _run_lock(self) -> FileLock:
        """The lock that keeps `runner sync` and a training run's own mirror from uploading the same thing twice."""
        return FileLock(self.directory.path / ".mlflow.lock", timeout=60)

    def _save(self) -> None:
        if self.state != self.directory.mlflow_state():
            atomic.write_json(self.directory.mlflow_state_file, self.state)


def _open_for_upload(path: Path) -> Image.Image | None:
    """Open an image, or return None if it is damaged. A thin strip is padded, or MLflow's thumbnailer would fail."""
    try:
        with Image.open(path) as file:
            image = file.convert("RGB")
    except (OSError, Image.DecompressionBombError):
        return None
    least = max(image.size) // 100 + 1
    return image.crop((0, 0, max(image.width, least), max(image.height, least)))


def _chunks(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _create_database(database: Path, artifacts: Path, heartbeat: Heartbeat) -> None:
    """Create a missing SQLite store, under a lock and under a temporary name.

    MLflow's own way to create a store survives neither a second creator nor a kill.
    """
    lock = FileLock(database.with_name(f".{database.name}.lock"))
    while not database.exists():
        try:
            with lock.acquire(timeout=1):
                if not database.exists():
                    _create_and_rename(database, artifacts)
        except Timeout:
            heartbeat()


def _create_and_rename(database: Path, artifacts: Path) -> None:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    partial = f".{database.name}{atomic.PARTIAL}"
    for leftover in (partial, f"{partial}-journal"):
        database.with_name(leftover).unlink(missing_ok=True)
    SqlAlchemyStore(SQLITE + partial, artifacts.as_uri()).engine.dispose()
    database.with_name(partial).replace(database)


def _relocate_artifacts(database: Path, artifacts: Path) -> None:
    """Rewrite the store's artifact paths after the root has moved. They are absolute, and MLflow has no call for it."""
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
