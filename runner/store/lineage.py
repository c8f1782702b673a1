"""A run's ancestors and children, and the command that reproduces it."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from runner.config.settings import flatten
from runner.errors import InputError
from runner.store import provenance
from runner.store.directory import RunDirectory
from runner.store.index import queries
from runner.store.index.filters import Filter
from runner.store.record import Record


def ancestors(directory: RunDirectory) -> list[dict[str, Any]]:
    """The runs that the one in `directory` was finetuned or forked from, its parent first.

    The last may be a file or a removed run, whose `name` and `status` are None.
    """
    found: list[dict[str, Any]] = []
    child = directory.read()
    while child.parent and all(child.parent != known["id"] for known in found):
        how = f"forked at step {child.config['fork']['step']}" if child.is_fork else "finetuned"
        found.append({"id": child.parent, "name": None, "status": None, "how": how})
        parent = RunDirectory(directory.root / child.parent)
        try:
            child = parent.read_with_edits()
        except InputError:
            break
        found[-1] |= {"name": child.config["run"]["name"], "status": parent.status(child)}
    return found


def children(directory: RunDirectory) -> list[str]:
    """The ids of the runs in the same root that were finetuned or forked from the one in `directory`."""
    return [run.id for run in queries.list_runs(directory.root, Filter(parent=directory.read().id))]


def reproduce_command(directory: RunDirectory) -> str:
    """A shell command that gives the same id as the run in `directory`, and imports the code that it recorded.

    Running the command changes none of the project's files.
    """
    record = directory.read()
    modules = {file.module for file in provenance.sources(directory).values()}
    code = ["--code-of", str(directory.path)] if modules and "__main__" not in modules else []
    command = ["runner", *_command(directory, record), *code]
    line = shlex.join([*command, "--root", str(directory.root)])
    # Relative paths start where the command was first given, wherever it was resumed from.
    for place, _ in Counter(record.bases.values()).most_common(1):
        line = f"{shlex.join(['cd', place])} && {line}"
    if "__main__" in modules:
        line += "  # its classes were defined in a notebook or a script, so run that instead"
    if record.source and not Path(_source(directory, record)).exists():
        line += "  # the weights that it began from are gone"
    return line


def _command(directory: RunDirectory, record: Record) -> list[str]:
    config = ["-c", str(directory.config_file)]
    if not (record.parent and record.source):
        return ["train", *config]
    # The config is layered over the parent's, so the settings that this run removed have to be removed again.
    dropped = flatten(record.source["inherited"]["config"]).keys() - flatten(record.config).keys()
    removals = [f"{key}=" for key in sorted(dropped) if key.startswith(("optim", "loss/", "callbacks/"))]
    config += ["-m", *removals] if removals else []
    if record.is_fork:
        return [
            "fork",
            str(Path(_source(directory, record)).parents[1]),
            "--at",
            str(record.config["fork"]["step"]),
            *config,
        ]
    return ["finetune", "--from", _source(directory, record), *config]


def _source(directory: RunDirectory, record: Record) -> str:
    """The path of the weights that the run began from. If the root has moved, they are looked for in the new one."""
    path = str((record.source or {})["path"])
    within = path.rfind(f"/{record.parent}/")
    return path if within < 0 or Path(path).exists() else str(directory.root / path[within + 1 :])
