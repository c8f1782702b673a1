"""Which MLflow a run is copied to, and whether that copy is up to date."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.secrets import MASK, redact
from runner.config.values import digest
from runner.errors import InputError
from runner.store import slurm_queue
from runner.store.directory import RunDirectory
from runner.store.record import Record
from runner.store.tags import read_edits

SQLITE = "sqlite:///"
OFF = ("off", "false", "no")

MLFLOW_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_CONFIGURE_LOGGING": "false"}
"""For every process that imports mlflow. What the user has set wins."""


@dataclass(frozen=True)
class Target:
    root: Path
    uri: str | None
    """None for the store inside the root."""

    @property
    def public_uri(self) -> str | None:
        return None if self.uri is None else str(redact(self.uri))

    @property
    def database(self) -> Path | None:
        """The file, where the store is SQLite."""
        if self.uri is None:
            return self.root / "mlflow" / "mlflow.db"
        return Path(self.uri.removeprefix(SQLITE)) if self.uri.startswith(SQLITE) and "?" not in self.uri else None

    @property
    def is_usable_here(self) -> bool:
        """SQLite is unsafe from several hosts, so a cluster job copies its run only to a server."""
        return not (slurm_queue.in_job() and (self.uri is None or self.uri.startswith("sqlite")))

    def __str__(self) -> str:
        return str(self.public_uri or self.database)


def choose_target(root: Path, configured: str | None, remembered: str | None = None) -> Target | None:
    """The config's URI, else the environment's, else the one that the run last used, else the root's store."""
    from_environment = os.environ.get("MLFLOW_TRACKING_URI")
    uri = configured or from_environment or remembered
    if uri is None:
        return Target(root, None)
    if uri.lower() in OFF:
        return None
    if MASK in uri and from_environment and redact(from_environment) == uri:
        uri = from_environment
    elif MASK in uri:  # stored without its password, which MLflow can also take from MLFLOW_TRACKING_PASSWORD
        uri = re.sub(rf"(?<=://)[^/]*:{re.escape(MASK)}@", "", uri)
    if not re.match(r"(?!file:)[a-z][\w+.-]*://|databricks", uri, re.IGNORECASE):
        raise InputError(
            f"{'tracking/mlflow' if configured else 'MLFLOW_TRACKING_URI'} = {redact(uri)}: MLflow needs a server or "
            "a database. Write http://host:port, sqlite:///path/mlflow.db or off."
        )
    if uri.startswith(SQLITE):
        uri = SQLITE + str(Path(os.path.expandvars(uri.removeprefix(SQLITE))).expanduser().absolute())
    return Target(root, uri)


def choose_sync_target(directory: RunDirectory, record: Record, uri: str | None = None) -> Target:
    """As for training, except that `off` no longer holds."""
    configured = record.config["tracking"]["mlflow"]
    if configured and (configured.lower() in OFF or configured.startswith(SQLITE)):
        configured = record.tracking  # an SQLite path is absolute there
    return choose_target(directory.root, uri or configured, record.tracking) or Target(directory.root, None)


def is_switched_off(directory: RunDirectory, record: Record) -> bool:
    """Whether the run is to stay out of MLflow until someone syncs it."""
    return not directory.delivery() and (record.untracked or str(record.config["tracking"]["mlflow"]).lower() in OFF)


def sync_stamp(directory: RunDirectory, record: Record) -> list[Any]:
    """Changes whenever there is something new to copy."""
    files = [directory.metrics_file, directory.log_file, *directory.artifacts.rglob("[!.]*")]
    sizes = [path.stat().st_size for path in files if path.is_file()]
    edits = digest(read_edits(directory.tags_file))[:8]
    return [record.uuid, record.updated, directory.status(record), len(sizes), sum(sizes), edits]


def is_behind(directory: RunDirectory, record: Record, target: Target) -> bool:
    state = directory.delivery()
    missing = target.database is not None and not target.database.exists()
    return missing or state.get("target") != target.public_uri or state.get("stamp") != sync_stamp(directory, record)
