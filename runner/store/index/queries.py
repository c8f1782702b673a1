"""List, rank and find the runs of a root, using the index."""

import json
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from runner.errors import InputError, abridge, suggest
from runner.store import lock
from runner.store.directory import RunDirectory
from runner.store.index import database, recorded
from runner.store.index.filters import ALL_RUNS, Filter
from runner.store.index.tables import records, runs, scores, settings
from runner.store.record import Record
from runner.store.run import Run

_WITH_RECORDS = runs.join(records, records.c.directory == runs.c.directory)


@dataclass(frozen=True)
class Ranking:
    """Runs that were scored on the same validation data by the same metric, best first."""

    metric: str
    runs: list[Run]
    count: int
    """The size of the whole set, of which `runs` are the first."""
    next_best: Run | None
    """The best run that is not among `runs`."""


@dataclass(frozen=True)
class SeedGroup:
    """Comparable runs that differ only in their seed, or in their fold."""

    metric: str
    mode: str
    runs: list[Run]
    """The runs, best first. `values` holds their scores in the same order."""
    values: list[float]

    @property
    def mean(self) -> float:
        """The mean score over the seeds."""
        return statistics.fmean(self.values)

    @property
    def std(self) -> float | None:
        """The sample standard deviation of the scores, or None for a single run."""
        return statistics.stdev(self.values) if len(self.values) > 1 else None


def list_runs(root: Path, where: Filter = ALL_RUNS, limit: int | None = None) -> list[Run]:
    """The runs in `root` that match `where`, newest first, and at most `limit` of them."""
    query = sa.select(runs.c.directory).order_by(runs.c.created.desc())
    with database.opened(root) as connection:
        return _load(connection, root, _matching_rows(connection, root, query, where)[:limit])


def rank(root: Path, metric: str | None = None, top: int = 1, where: Filter = ALL_RUNS) -> list[Ranking]:
    """Rank each set of comparable runs. The set with the newest run comes first.

    Args:
        root: The folder that holds the runs.
        metric: The score to rank by. By default, each run's own `eval/metric`.
        top: How many runs of each set to return.
        where: Which runs to consider.
    """
    rankings = []
    with database.opened(root) as connection:
        for rows, size in _leaders(connection, root, metric, where, top + 1):
            found = _load(connection, root, rows)
            rankings.append(Ranking(rows[0].metric, found[:top], size, next(iter(found[top:]), None)))
    return rankings


def rank_across_seeds(root: Path, metric: str | None, top: int, where: Filter = ALL_RUNS) -> list[list[SeedGroup]]:
    """For each set of comparable runs, rank the configs by their mean score over seeds.

    `root`, `metric` and `where` are as for `rank`. `top` is how many configs of each set to return.
    """
    rankings = []
    with database.opened(root) as connection:
        for rows in _comparable_sets(connection, root, metric, where):
            name, mode, families = rows[0].metric, rows[0].mode, defaultdict(list)
            for row in rows:
                families[row.family].append(row)
            ordered = sorted(
                families.values(), key=lambda group: statistics.fmean(r.value for r in group), reverse=mode == "max"
            )
            rankings.append(
                [
                    SeedGroup(name, mode, _load(connection, root, group), [r.value for r in group])
                    for group in ordered[:top]
                ]
            )
    return rankings


def scored_with_setting(root: Path, key: str, metric: str | None, where: Filter) -> list[tuple[str, str, Run, float]]:
    """The metric, its mode, the run and its score, for each scored run in `root` that gives the setting `key` a value.

    `metric` and `where` are as for `rank`.
    """
    section, _, name = key.partition("/")
    query = sa.select(settings.c.directory).where(settings.c.key == key, settings.c.text.not_in(("", "none")))
    with database.opened(root) as connection:
        with_key = set(connection.scalars(query))
        every = (row for rows in _comparable_sets(connection, root, metric, where) for row in rows)
        rows = {row.directory: row for row in every if row.directory in with_key}
        found = [(run, rows[run.dir.name]) for run in _load(connection, root, rows.values())]
    return [(row.metric, row.mode, run, row.value) for run, row in found if run.config[section][name] is not None]


def find(root: Path, reference: str) -> RunDirectory:
    """The run in `root` that `reference` names: an id, a directory, a name or a unique prefix of an id.

    Raises InputError if no run matches, or if several do.
    """
    for path in (root / reference, Path(reference).expanduser()):
        if reference and RunDirectory(path).exists():
            return RunDirectory(path.resolve())
    with database.opened(root) as connection:
        known = connection.execute(sa.select(runs.c.directory, runs.c.id, runs.c.name)).all()
    matches = [row for row in known if row.name == reference]
    matches = matches or [row for row in known if reference and row.id.startswith(reference.lower())]
    if len(matches) == 1:
        return RunDirectory(root / matches[0].directory)
    if matches:
        ids = abridge((row.directory for row in matches), 10)
        raise InputError(f"{reference!r} fits {len(matches)} runs: {ids}. Give one of these ids.")
    if not known:
        raise InputError(f"There is no run {reference!r}: {root} holds no runs. Name another root with --root.")
    hint = suggest(reference, {word for row in known for word in (row.id, row.name) if word})
    raise InputError(f"There is no run {reference!r} in {root}. {hint}")


def other_seeds(directory: RunDirectory) -> list[Path]:
    """The finished runs beside the one in `directory` that differ from it only in their seed, oldest first."""
    family = sa.select(runs.c.family).where(runs.c.directory == directory.path.name).scalar_subquery()
    query = sa.select(runs.c.directory).where(runs.c.family == family, runs.c.status == "finished")
    with database.opened(directory.root) as connection:
        names = connection.scalars(query.order_by(runs.c.created)).all()
    return [directory.root / name for name in names if name != directory.path.name]


def named(root: Path, name: str) -> list[str]:
    """The ids of the runs in `root` that are called `name`. Names need not be unique."""
    with database.opened(root) as connection:
        return list(connection.scalars(sa.select(runs.c.id).where(runs.c.name == name)))


def identities(root: Path, task: str) -> dict[str, dict[str, dict[str, Any]]]:
    """The hashed settings of the latest 500 runs of `task` in `root`, by run id."""
    query = sa.select(runs.c.id, records.c.record["identity"]).select_from(_WITH_RECORDS).where(runs.c.task == task)
    with database.opened(root) as connection:
        return dict(connection.execute(query.order_by(runs.c.created.desc()).limit(500)).all())


def completions(root: Path, start: str) -> list[tuple[str, str]]:
    """The ids and names in `root` that begin with `start`, each with a hint for the shell to show beside it."""
    query = sa.select(runs.c.id, runs.c.name, runs.c.task, runs.c.status).order_by(runs.c.created.desc())
    with database.opened(root) as connection:
        rows = connection.execute(query).all()
    words = ((word, row) for row in rows for word in (row.id, row.name))
    return [(word, f"{row.task}, {row.status}") for word, row in words if word and word.startswith(start)]


def _comparable_sets(connection: sa.Connection, root: Path, metric: str | None, where: Filter) -> list[list[Any]]:
    """Group the runs by validation data and metric. Each group's rows are sorted best first."""
    metric = metric and metric.removeprefix("val/")
    if metric and recorded.is_recorded(metric):
        found: Sequence[Any] = _recorded_rows(connection, root, metric, where)
    else:
        found = _matching_rows(connection, root, _scored(metric).order_by(runs.c.created.desc()), where)
    sets: dict[tuple[str, str, str], deque[Any]] = defaultdict(deque)
    for row in found:
        _, data, _, name, mode, *_ = row
        sets[data, name, mode].appendleft(row)
    if metric and not sets:
        known = connection.scalars(sa.select(scores.c.metric).distinct()).all()
        if known and metric not in known:
            raise InputError(f"No run has the score {metric}. {suggest(metric, known)}")
    # The sort is stable, so of equal scores the oldest run stays ahead.
    return [sorted(rows, key=lambda row: row[-1], reverse=mode == "max") for (_, _, mode), rows in sets.items()]


def _recorded_rows(connection: sa.Connection, root: Path, metric: str, where: Filter) -> list[recorded.Row]:
    query = sa.select(runs.c.directory, runs.c.family).order_by(runs.c.created.desc())
    families = {row.directory: row for row in _matching_rows(connection, root, query, where)}
    found = _load(connection, root, families.values())
    return recorded.rows_of(root, metric, [(run, families[run.dir.name].family) for run in found])


def _leaders(
    connection: sa.Connection, root: Path, metric: str | None, where: Filter, count: int
) -> list[tuple[Sequence[Any], int]]:
    """The first `count` rows of each of the `_comparable_sets`, and its size. SQLite leaves the other rows unread."""
    metric = metric and metric.removeprefix("val/")
    query = _scored(metric).where(*_clauses(connection, root, where))
    columns = query.selected_columns
    keys = columns.data, columns.metric, columns.mode
    sizes = query.with_only_columns(*keys, sa.func.count()).group_by(*keys).order_by(sa.func.max(runs.c.created).desc())
    leaders: list[tuple[Sequence[Any], int]] = []
    for data, name, mode, size in [] if metric and recorded.is_recorded(metric) else connection.execute(sizes).all():
        own = query.where(columns.data.is_(data), columns.metric == name, columns.mode == mode)
        ordered = own.order_by(columns.value.desc() if mode == "max" else columns.value, runs.c.created)
        if rows := connection.execute(ordered.limit(min(count, size))).all():
            leaders.append((rows, size))
    # The long way finds the scores that are not in the index, and says why there are none.
    return leaders or [(rows[:count], len(rows)) for rows in _comparable_sets(connection, root, metric, where)]


def _scored(metric: str | None) -> sa.Select[Any]:
    """The query for each run's score by `metric`, or by its own metric, and for what makes it comparable."""
    score = scores.c if metric else runs.c
    query = sa.select(runs.c.directory, runs.c.data, runs.c.family, score.metric, score.mode, score.value)
    if metric:
        return query.join_from(runs, scores, scores.c.directory == runs.c.directory).where(scores.c.metric == metric)
    return query.where(runs.c.value.is_not(None))


def _clauses(connection: sa.Connection, root: Path, where: Filter) -> list[Any]:
    """The clauses of `where`, and one for what only a run's lock tells: whether it is running or has crashed."""
    if ("running" in where.statuses) == ("crashed" in where.statuses):
        return where.clauses()
    running = connection.scalars(sa.select(runs.c.directory).where(runs.c.status == "running"))
    others = [name for name in running if lock.is_held(root / name) == ("crashed" in where.statuses)]
    listed = sa.func.json_each(json.dumps(others)).table_valued("value")  # SQLite limits the number of parameters
    return [*where.clauses(), runs.c.directory.not_in(sa.select(listed.c.value))]


def _matching_rows(connection: sa.Connection, root: Path, query: sa.Select[Any], where: Filter) -> Sequence[Any]:
    rows = connection.execute(query.where(*_clauses(connection, root, where))).all()
    for condition in () if rows else where.conditions:
        condition.require_known(connection)
    return rows


def _load(connection: sa.Connection, root: Path, rows: Iterable[Any]) -> list[Run]:
    rows = list(rows)
    names, found = [row.directory for row in rows], {}
    for start in range(0, len(names), 500):
        query = sa.select(runs.c.directory, records.c.record, runs.c.mlflow_run_id).select_from(_WITH_RECORDS)
        for name, record, mlflow_run_id in connection.execute(
            query.where(runs.c.directory.in_(names[start : start + 500]))
        ):
            found[name] = Run.of(RunDirectory(root / name), Record.from_dict(record), mlflow_run_id)
    for row in rows:
        if isinstance(row, recorded.Row) and row.directory in found and (best := found[row.directory].best):
            best["recorded"] = {key: getattr(row, key) for key in ("metric", "value", "data", "seen")}
    return [found[name] for name in names if name in found]  # another process may have dropped a row meanwhile
