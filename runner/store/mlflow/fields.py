"""Convert a run's record to MLflow's run name, params and tags."""

import hashlib
import re
from typing import Any

from runner.config.keys import outside_the_id
from runner.config.settings import flatten
from runner.config.values import as_text
from runner.store.directory import RunDirectory
from runner.store.record import Record


def key_for(name: str) -> str:
    """Turn `name` into a key that MLflow accepts. A changed name ends in a digest, so that two never collide."""
    parts = [re.sub(r"[^\w.\- :]", "_", part) for part in name.split("/")]
    key = "/".join(part if part.strip(".") else "_" for part in parts).lstrip(".")
    if key == name and len(key) <= 250:
        return key
    return f"{key[:240]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def name_of(record: Record) -> str:
    """The MLflow run name for `record`: the run's name, or else its id."""
    return str(record.config["run"]["name"] or record.id)[:250]


def params_of(record: Record) -> dict[str, Any]:
    """The settings of `record` that become MLflow params. Params are immutable, so only those in the id do."""
    patience = record.config["eval"]["patience"] is not None
    return {key: value for key, value in flatten(record.config).items() if not outside_the_id(key, patience)}


def tags_of(record: Record, status: str, directory: RunDirectory) -> dict[str, str]:
    """The MLflow tags of the run in `directory`, given its `record` and its current `status`.

    They hold the settings outside the id, the run's own tags, and whatever else may change later.
    """
    params, attempt = params_of(record), record.attempts[-1] if record.attempts else {}
    git = (record.attempts[0].get("git") if record.attempts else None) or {}
    tags = {key: value for key, value in flatten(record.config).items() if key not in params}
    tags |= {key: value or "true" for key, _, value in (tag.partition("=") for tag in record.config["run"]["tags"])}
    tags |= {
        "mlflow.runName": name_of(record),
        "mlflow.note.content": record.config["run"].get("note"),
        "mlflow.source.name": attempt.get("command"),
        "mlflow.source.type": "LOCAL",
        "mlflow.source.git.commit": git.get("commit"),
        "mlflow.source.git.branch": git.get("branch"),
        "runner.id": record.id,
        "runner.uuid": record.uuid,
        "runner.status": status,
        "runner.error": record.error,
        "runner.parent": record.parent,
        "runner.directory": str(directory.path),
        "runner.host": attempt.get("host"),
        **{f"runner.best.{key}": getattr(record.best, key, None) for key in ("metric", "value", "step")},
    }
    return {key_for(key): as_text(value)[:5000] for key, value in tags.items() if value not in (None, [], "")}
