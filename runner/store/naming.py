"""Short names for a run's task and its data, as tables and MLflow show them."""

import re
from collections.abc import Iterable
from os.path import normpath
from pathlib import PurePosixPath

from runner.config.keys import names_code
from runner.config.settings import flatten
from runner.store.record import Record

_DESCRIPTIONS = (".yaml", ".yml", ".data", ".json")  # files that describe the data set in their folder


def task_name(record: Record) -> str:
    """The task of the run with this `record`, without the file or module that holds it."""
    return str(record.config["task"]["name"]).rpartition(":")[2]


def data_location(record: Record) -> str | None:
    """Where the data of the run with this `record` is: a path, a URL or `generated:shapes`.

    That is `data/root`. In a task of one's own, it may be another path of `[data]` or `[task]`, or there may be none.
    """
    flat = {key.lower(): value for key, value in flatten(record.config).items() if value and isinstance(value, str)}
    paths = [key for key in record.bases if key.startswith(("data/", "task/")) and not names_code(key)]
    paths = [key for key in paths if key.startswith("data/") or re.search("data|root|val|images", key)]
    for key in ["data/root", *sorted(paths, key=lambda key: "val" not in key)]:
        if key in flat:
            is_relative = key in record.bases and not flat[key].startswith(("~", "$"))
            return normpath(PurePosixPath(record.bases[key], flat[key])) if is_relative else flat[key]
    return None


def data_name(record: Record, folders: int = 1) -> str:
    """A name for the data of the run with this `record`: the last so many `folders` of its location.

    Data with no location is named after the task.
    """
    if (location := data_location(record)) is None:
        return f"{task_name(record)}'s data"
    if "://" in location:
        location = re.sub(r"^.*?://([^/]*@)?|[?#].*", "", location)
    path = PurePosixPath(location)
    if path.suffix.lower() in _DESCRIPTIONS and path.parent.name:
        path = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
    return str(PurePosixPath(*path.parts[-folders:]))


def data_names(records: Iterable[Record]) -> dict[str, str]:
    """A different name for each set of validation data that the scored runs with these `records` have, by its digest.

    Folders of the same name get as many of their parents as tell them apart. Sets from one folder get their
    number of samples or, if that is the same too, their digests.
    """
    by_digest: dict[str, Record] = {}
    for record in records:
        if record.best:
            by_digest.setdefault(record.best.data, record)
    names = {}
    for digest, record in by_digest.items():
        others = [other for other in by_digest.values() if other is not record]
        whole = data_name(record, 99)
        elsewhere = [other for other in others if data_name(other, 99) != whole]
        folders = next(n for n in range(1, 100) if all(data_name(o, n) != data_name(record, n) for o in elsewhere))
        names[digest] = data_name(record, folders)
        if sizes := [other.scored_samples for other in others if data_name(other, 99) == whole]:
            names[digest] += (
                f" ({digest})" if record.scored_samples in sizes else f" ({record.scored_samples:,} samples)"
            )
    return names
