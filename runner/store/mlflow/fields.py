"""Convert a run's record to MLflow's run name, params, tags and dataset."""

import hashlib
import json
import re
import shlex
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from runner.config.keys import evaluations_steer, outside_the_id
from runner.config.settings import flatten
from runner.config.values import as_text
from runner.store.directory import RunDirectory
from runner.store.naming import data_location, data_name, task_name
from runner.store.record import Record

BEST_TAG = "runner.best"
"""The best score for the eye, such as "map 0.6817"."""
ORDER_TAG = "runner.order"
"""Sorts runs best first. `ranking` says how."""
LABEL_TAG = "runner.label"
"""The settings that tell an unnamed run from the others. The overview writes it, and it becomes part of the name."""


class Dataset(NamedTuple):
    """A run's data, with the fields of MLflow's `Dataset`. `context` says what the run uses it for."""

    name: str
    digest: str
    source_type: str
    source: str
    profile: str
    context: str


def key_for(name: str) -> str:
    """Turn `name` into a key that MLflow accepts. A changed name ends in a digest, so that two never collide."""
    parts = [re.sub(r"[^\w.\- :]", "_", part) for part in name.split("/")]
    key = "/".join(part if part.strip(".") else "_" for part in parts).lstrip(".")
    if key == name and len(key) <= 250:
        return key
    return f"{key[:240]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def name_of(record: Record, label: str = "") -> str:
    """The MLflow run name for `record`.

    An unnamed run is called by its task, its data, the settings in `label`, and the start of its id.
    """
    if name := record.config["run"]["name"]:
        return str(name)[:250]
    origin = "fork" if record.is_fork else record.parent and "finetune"
    words = [task_name(record), data_location(record) and data_name(record), origin, label]
    return f"{_encodable(' '.join(filter(None, words)))[:240]} {record.id[:6]}"


def dataset_of(record: Record) -> Dataset | None:
    """The data of `record`, or None before the run has looked at it.

    Runs whose scores can be compared get the same digest. That of a run with no validation is its training split's.
    """
    if record.scored_samples:
        digest, samples, context = record.validation_key, record.scored_samples, "eval"
    elif train := record.fingerprints.get("train"):
        digest, samples, context = train["digest"][:12], train["samples"], "training"
    else:
        return None
    location = data_location(record) or record.config["task"]["name"]
    kind, field = ("http", "url") if re.match("https?://", location) else ("local", "uri")
    source, profile = json.dumps({field: location[:5000]}), json.dumps({"num_rows": samples})
    return Dataset(_encodable(data_name(record))[:250], digest, kind, source, profile, context)


def source_of(command: str) -> str:
    """What MLflow's Source column shows for a run that `command` began: the program, and the configs' file names.

    MLflow takes the text for a path and shows only its last part, so it has no slash.
    """
    program, *arguments = shlex.split(command) or [""]
    if program == "ipykernel_launcher.py":
        return "notebook"
    if program != "runner":
        return program
    files = [word.removeprefix("--config=") for word in arguments]
    files = [PurePosixPath(word).name for word in files if re.fullmatch(r"(?i)[^=]*\.(ini|cfg|ya?ml)", word)]
    return " ".join([program, *arguments[:1], *(["-c", *files] if files else [])])


def params_of(record: Record) -> dict[str, Any]:
    """The settings of `record` that become MLflow params. Params are immutable, so only those in the id do."""
    patience = evaluations_steer(record.config)
    return {key: value for key, value in flatten(record.config).items() if not outside_the_id(key, patience)}


def tags_of(record: Record, status: str, directory: RunDirectory, label: str) -> dict[str, str]:
    """The MLflow tags of the run in `directory`, given its `record`, its current `status` and its `label`.

    They hold the settings outside the id, the run's own tags, and whatever else may change later.
    """
    params, attempt = params_of(record), record.attempts[-1] if record.attempts else {}
    first = record.attempts[0] if record.attempts else {}
    git, best = first.get("git") or {}, record.best
    tags = {key: value for key, value in flatten(record.config).items() if key not in params}
    tags |= {key: value or "true" for key, _, value in (tag.partition("=") for tag in record.config["run"]["tags"])}
    tags |= {
        "mlflow.runName": name_of(record, label),
        "mlflow.note.content": record.config["run"].get("note"),
        "mlflow.source.name": source_of(first.get("command", "")),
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
        "runner.command": attempt.get("command"),
        BEST_TAG: best and f"{best.metric} {best.value:.4g}" + f" ({record.seen} trained on)" * bool(record.seen),
        **{f"{BEST_TAG}.{key}": getattr(best, key, None) for key in ("metric", "value", "step")},
    }
    return {key_for(key): as_text(value)[:5000] for key, value in tags.items() if value not in (None, [], "")}


def _encodable(text: str) -> str:
    """Replace what a database refuses in `text`. It comes from folder names that are not UTF-8."""
    return text.encode(errors="replace").decode()
