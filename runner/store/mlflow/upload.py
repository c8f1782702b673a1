"""Make the calls to an MLflow store. Only the mirror process loads this module."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from PIL import Image

from runner.config.values import digest
from runner.store import slurm_queue
from runner.store.mlflow import fields
from runner.store.mlflow.failures import CopyError, explain
from runner.store.mlflow.sqlite_file import create_database, relocate_artifacts
from runner.store.mlflow.target import SQLITE, Target
from runner.store.mlflow.traffic import Heartbeat

EXPERIMENTS_IN_A_SEARCH = 100  # Databricks takes no more
RUNS_IN_A_SEARCH = 100
DATABRICKS_FOLDER = "/Shared"  # the one folder that every workspace has
THUMBNAIL_SIZE = (256, 256)
SWEEP_TAG = "runner.group"
"""Marks the MLflow run that stands for a sweep."""


class Point(NamedTuple):
    """One value of a metric. `timestamp` is in milliseconds since the Unix epoch."""

    key: str
    value: float
    timestamp: int
    step: int


@dataclass
class MlflowRun:
    """A run as MLflow has it. The calls of `MlflowStore` that take one keep it up to date."""

    id: str
    experiment_id: str
    active: bool
    """False if it is marked as deleted."""
    status: str
    tags: dict[str, str]
    params: set[str]
    metrics: set[str]
    datasets: set[str]
    """The digests of its datasets."""


class MlflowStore:
    """A client for the MLflow server or database `target`. It calls `heartbeat` as it makes progress.

    A missing SQLite store is created. Opening an SQLite store changes the working directory.
    """

    def __init__(self, target: Target, heartbeat: Heartbeat) -> None:
        self.target, self.heartbeat = target, heartbeat
        self._artifacts: Path | None = None
        uri = target.uri
        if database := target.database:
            database.parent.mkdir(parents=True, exist_ok=True)
            os.chdir(database.parent)  # MLflow misreads a % or ? in a database's path, so it is given none
            uri = SQLITE + database.name
            self._artifacts = database.with_name("artifacts" if target.uri is None else "mlartifacts")
            create_database(database, partial(_initialise, artifacts=self._artifacts), heartbeat)
            if target.uri is None:
                relocate_artifacts(database, self._artifacts)
        self._client = MlflowClient(uri)
        self._sweeps: dict[tuple[str, str], str] = {}

    def experiment_id(self, name: str) -> str:
        """The id of the experiment `name`, which is created or restored if necessary.

        Databricks names an experiment by its path, so there a plain name is put into `DATABRICKS_FOLDER`.
        """
        if name.startswith("/"):
            return self._experiment_id(name)
        if not str(self.target.uri).startswith("databricks"):
            try:
                return self._experiment_id(name)
            except MlflowException as error:
                if "must be an absolute path" not in error.message:  # a workspace can also be named by its URL
                    raise
        return self._experiment_id(f"{DATABRICKS_FOLDER}/{name}")

    def get_run(self, run_id: str) -> MlflowRun | None:
        """The MLflow run `run_id`, or None if the store has none."""
        try:
            return _plain(self._client.get_run(run_id))
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        return None

    def find_runs(self, uuid: str) -> list[MlflowRun]:
        """The MLflow runs tagged with a run's `uuid`, active ones first, in all experiments that may be read."""
        return self._search(uuid, [])

    def get_runs(self, experiment: str, run_ids: Sequence[str]) -> Iterator[MlflowRun]:
        """Those of the runs `run_ids` that are active in the `experiment` with that id."""
        for start in range(0, len(run_ids), RUNS_IN_A_SEARCH):
            listed = ", ".join(f"'{_hex(run_id)}'" for run_id in run_ids[start : start + RUNS_IN_A_SEARCH])
            search = partial(self._client.search_runs, [experiment], f"attributes.run_id IN ({listed})")
            yield from map(_plain, self._pages(search))

    def first_run(self, experiment: str, tags: dict[str, str], order: str) -> MlflowRun | None:
        """The first active run with these `tags` in the `experiment` with that id, or None if there is none.

        The tags' values are in hex. `order` is a clause of MLflow's, such as "attributes.start_time ASC".
        """
        query = " AND ".join(f"tags.`{key}` = '{_hex(value)}'" for key, value in tags.items())
        search = partial(self._client.search_runs, [experiment], query, max_results=1, order_by=[order])
        return next(map(_plain, self._pages(search)), None)

    def retire(self, uuid: str) -> list[MlflowRun]:
        """Mark the MLflow runs tagged with `uuid` as deleted, and return them."""
        denied: list[CopyError] = []
        runs = self._search(uuid, denied)
        if denied and not runs:  # it may be where we could not look
            raise denied[0]
        for run in runs:
            self.delete_run(run)
        return runs

    def create_run(self, experiment: str, created: float, name: str, tags: dict[str, str]) -> MlflowRun:
        """Create a run with this `name` and these `tags` in the `experiment` of that name. `created` is a Unix time."""
        return _plain(self._client.create_run(self.experiment_id(experiment), int(created * 1000), tags, name))

    def delete_run(self, run: MlflowRun) -> None:
        """Mark `run` as deleted, unless it is."""
        if run.active:
            self._client.delete_run(run.id)
            run.active = False

    def restore_run(self, run: MlflowRun) -> None:
        """Bring back `run` and its experiment, if it is marked as deleted."""
        if run.active:
            return
        if self._client.get_experiment(run.experiment_id).lifecycle_stage == "deleted":
            self._client.restore_experiment(run.experiment_id)
        if self._client.get_run(run.id).info.lifecycle_stage == "deleted":
            self._client.restore_run(run.id)
        run.active = True

    def sweep_parent(self, experiment: str, name: str) -> str:
        """The id of the MLflow run under which the sweep `name` is nested, in the `experiment` with that id.

        The run is created if necessary. If two processes create one at once, the older stays.
        """
        key = digest(name)[:16]
        search = partial(self._client.search_runs, [experiment], f"tags.`{SWEEP_TAG}` = '{key}'")
        if (experiment, name) not in self._sweeps:
            with self._sweep_lock():
                mine = None
                if not (found := list(self._pages(search))):
                    mine = self._client.create_run(experiment, tags={SWEEP_TAG: key}, run_name=name[:250])
                    self._client.set_terminated(mine.info.run_id)
                    found = [mine, *self._pages(search)]
                oldest = min((run.info.start_time, run.info.run_id) for run in found)[1]
                if mine and mine.info.run_id != oldest:
                    self._client.delete_run(mine.info.run_id)
            self._sweeps[experiment, name] = oldest
        return self._sweeps[experiment, name]

    def set_status(self, run: MlflowRun, status: str, when: float) -> None:
        """Give `run` one of MLflow's statuses. Unless `status` is RUNNING, it ended at the Unix time `when`."""
        if status == run.status:
            return
        if status == "RUNNING":
            self._client.update_run(run.id, status=status)
        else:
            self._client.set_terminated(run.id, status, int(when * 1000))
        run.status = status

    def set_tags(self, run: MlflowRun, tags: list[tuple[str, str]]) -> None:
        """Give `run` these `tags`, as pairs of key and value."""
        self._client.log_batch(run.id, tags=[RunTag(*tag) for tag in tags], synchronous=True)
        run.tags.update(tags)

    def delete_tag(self, run: MlflowRun, key: str) -> None:
        """Take the tag `key` from `run`."""
        self._client.delete_tag(run.id, key)
        del run.tags[key]

    def log_params(self, run: MlflowRun, params: list[tuple[str, str]]) -> None:
        """Give `run` these `params`, as pairs of key and value."""
        self._client.log_batch(run.id, params=[Param(*param) for param in params], synchronous=True)
        run.params.update(key for key, _ in params)

    def log_dataset(self, run: MlflowRun, data: fields.Dataset) -> None:
        """Add `data` to the inputs of `run`. An input can never be taken away."""
        dataset = Dataset(data.name, data.digest, data.source_type, data.source, profile=data.profile)
        self._client.log_inputs(run.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", data.context)])])
        run.datasets.add(data.digest)

    def set_experiment_tag(self, experiment: str, key: str, value: str) -> None:
        """Give the `experiment` with that id the tag `key` with this `value`."""
        self._client.set_experiment_tag(experiment, key, value)

    def log_points(self, run_id: str, points: list[Point]) -> None:
        """Add `points` to the run `run_id`."""
        self._client.log_batch(run_id, metrics=[Metric(*point) for point in points], synchronous=True)
        self.heartbeat(0)

    def points(self, run: MlflowRun) -> Iterator[Point]:
        """Every point that `run` has."""
        for key in run.metrics:
            yield from (Point(key, p.value, p.timestamp, p.step) for p in self._client.get_metric_history(run.id, key))
            self.heartbeat(0)

    def artifact_sizes(self, run_id: str, folder: str | None = None) -> dict[str, int]:
        """The size in bytes of each artifact of the run `run_id`, by path. `folder` narrows them to those in it."""
        sizes: dict[str, int] = {}
        for file in self._client.list_artifacts(run_id, folder):
            sizes |= self.artifact_sizes(run_id, file.path) if file.is_dir else {file.path: file.file_size or 0}
        return sizes

    def log_file(self, run_id: str, path: Path, folder: str | None) -> None:
        """Upload the file at `path` into the artifact `folder` of the run `run_id`."""
        self._client.log_artifact(run_id, str(path), folder)

    def log_image(self, run_id: str, image: Image.Image, key: str, step: int, timestamp: int) -> None:
        """Add `image` to the run `run_id`, as `key` at `step`. `timestamp` is in milliseconds."""
        self._client.log_image(run_id, image, key=key, step=step, timestamp=timestamp, synchronous=True)

    def replace_image(self, run_id: str, image: Image.Image, thumbnail: str) -> None:
        """Overwrite with `image` the image of the run `run_id` whose `thumbnail` has this artifact path."""
        self._client.log_image(run_id, image, thumbnail.removesuffix("+compressed.webp") + ".png")
        image.thumbnail(THUMBNAIL_SIZE)
        self._client.log_image(run_id, image, thumbnail)

    def model_versions(self, name: str) -> dict[int, dict[str, str]]:
        """The tags of each version of the registered model `name`, which is created if necessary."""
        try:
            self._client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        # A filter has no way to escape a quote, so there each is matched by a wildcard.
        query = "name LIKE '{}'".format(re.sub(r"[^\w .-]", "_", name))
        found = self._pages(partial(self._client.search_model_versions, query))
        return {int(version.version): dict(version.tags) for version in found if version.name == name}

    def create_model_version(self, name: str, run_id: str, folder: str, tags: dict[str, str]) -> int:
        """Register the artifact `folder` of the run `run_id` as a new version of the model `name`, with `tags`."""
        return int(self._client.create_model_version(name, f"runs:/{run_id}/{folder}", run_id, tags).version)

    def _experiment_id(self, name: str) -> str:
        if (found := self._client.get_experiment_by_name(name)) is None:
            folder = hashlib.sha256(name.encode()).hexdigest()[:8]
            location = (self._artifacts / folder).as_uri() if self._artifacts else None
            try:
                # The tag makes MLflow's UI open the experiment as one of training runs.
                tags = {"mlflow.experimentKind": "custom_model_development"}
                return str(self._client.create_experiment(name, location, tags))
            except MlflowException as error:
                if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "BAD_REQUEST"):
                    raise
                if (found := self._client.get_experiment_by_name(name)) is None:  # else another run was quicker
                    raise
        if found.lifecycle_stage == "deleted":
            self._client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def _search(self, uuid: str, denied: list[CopyError]) -> list[MlflowRun]:
        """As `find_runs`. The error for each experiment that is listed but may not be read is added to `denied`."""
        experiments = self._pages(partial(self._client.search_experiments, ViewType.ALL))
        ids = list(dict.fromkeys(experiment.experiment_id for experiment in experiments))
        query = f"tags.`runner.uuid` = '{_hex(uuid)}'"
        groups = [ids[start : start + EXPERIMENTS_IN_A_SEARCH] for start in range(0, len(ids), EXPERIMENTS_IN_A_SEARCH)]
        runs: list[MlflowRun] = []
        while groups:
            group = groups.pop()
            try:
                runs += map(_plain, self._pages(partial(self._client.search_runs, group, query, ViewType.ALL)))
            except MlflowException as raised:
                if (error := explain(raised)).status != 403:
                    raise error from None
                if len(group) > 1:
                    groups += [group[::2], group[1::2]]
                else:
                    denied.append(error)
        return sorted({run.id: run for run in runs}.values(), key=lambda run: (not run.active, run.id))

    def _pages(self, search: Callable[..., Any]) -> Iterable[Any]:
        """All that `search` finds. A page may be short or empty without being the last."""
        token: str | None = None
        seen: set[str | None] = set()
        while token not in seen:
            seen.add(token)
            page = search(page_token=token)
            self.heartbeat(0)
            yield from page
            if not (token := page.token):
                return
        raise CopyError("its search gives the same page again and again")

    def _sweep_lock(self) -> AbstractContextManager[Any]:
        """A lock for the mirrors of this root. A cluster job gets none: it may write only inside its run."""
        return nullcontext() if slurm_queue.in_job() else FileLock(self.target.root / ".sweeps.lock", timeout=60)


def _plain(run: Run) -> MlflowRun:
    info, data = run.info, run.data
    active = info.lifecycle_stage != "deleted"
    datasets = {found.dataset.digest for found in run.inputs.dataset_inputs} if run.inputs else set()
    tags, params, metrics = dict(data.tags), set(data.params), set(data.metrics)
    return MlflowRun(info.run_id, info.experiment_id, active, info.status, tags, params, metrics, datasets)


def _hex(text: str) -> str:
    """`text` without anything that could break out of a search's quotes."""
    return re.sub("[^0-9a-f]", "", text)


def _initialise(name: str, artifacts: Path) -> None:
    """Make MLflow's tables in a new SQLite file of this `name` in the working directory."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(SQLITE + name, artifacts.as_uri()).engine.dispose()
