"""Where a run came from, what came from it, and how to make it again."""

import shlex
from collections import Counter
from contextlib import suppress
from typing import Any

from runner.config.settings import flatten
from runner.errors import InputError
from runner.store import provenance, queries
from runner.store.directory import RunDirectory
from runner.store.filters import Filter
from runner.store.record import Record


def ancestors(directory: RunDirectory) -> list[dict[str, Any]]:
    """The parent first. The last may be a file, or a run that has been removed."""
    found: list[dict[str, Any]] = []
    child = directory.read()
    while child.parent and all(child.parent != known["id"] for known in found):
        how = f"forked at step {child.config['fork']['step']}" if child.is_fork else "finetuned"
        found.append({"id": child.parent, "name": None, "status": None, "how": how})
        parent = RunDirectory(directory.root / child.parent)
        try:
            child = parent.labelled()
        except InputError:
            break
        found[-1] |= {"name": child.config["run"]["name"], "status": parent.status(child)}
    return found


def children(directory: RunDirectory) -> list[str]:
    return [run.id for run in queries.list_runs(directory.root, Filter(parent=directory.read().id))]


def reproduction(directory: RunDirectory) -> list[str]:
    """Shell lines that restore the code, and end in the command that has this run's id."""
    record, lines = directory.read(), []
    if record.attempts:
        attempt, count = record.attempts[-1], len(record.attempts)
        # Relative paths start where the command was first given, wherever it was resumed from.
        places = Counter(record.bases.values()).most_common(1)
        lines.append(["cd", places[0][0] if places else attempt["directory"]])
        if git := attempt["git"]:
            top = ["-C", git["top"]] if "top" in git else []
            lines.append(["git", *top, "checkout", git["commit"]])
            if git["dirty"] and (diff := provenance.kept(directory, "git.diff", count)):
                lines.append(["git", *top, "apply", str(diff)])
    lines.append(["runner", *_command(directory, record), "--root", str(directory.root)])
    return [shlex.join(line) for line in lines]


def _command(directory: RunDirectory, record: Record) -> list[str]:
    config = ["-c", str(directory.config_file)]
    if not (record.parent and record.source):
        return ["train", *config]
    # The config is laid over the parent's, so what the run left out of that has to be left out again.
    dropped = flatten(record.source["inherited"]["config"]).keys() - flatten(record.config).keys()
    removals = [f"{key}=" for key in sorted(dropped) if key.startswith(("optim", "loss/", "callbacks/"))]
    config += ["-m", *removals] if removals else []
    if record.is_fork:
        return ["fork", str(directory.root / record.parent), "--at", str(record.config["fork"]["step"]), *config]
    source = record.source["path"]
    with suppress(ValueError):  # the root may have moved since
        source = str(directory.root / source[source.rindex(f"/{record.parent}/") + 1 :])
    return ["finetune", "--from", source, *config]
