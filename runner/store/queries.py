"""Questions about the runs of a root, answered from the index."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from runner.errors import InputError, abridge, suggest
from runner.store import index
from runner.store.directory import RunDirectory
from runner.store.record import Best, Record
from runner.store.run import Run
from runner.store.tables import runs, scores


@dataclass(frozen=True)
class Filter:
    """Which runs a query is about. What is None does not narrow it."""

    status: str | None = None
    experiment: str | None = None
    task: str | None = None
    finetuned: bool | None = None
    like: Best | None = None
    """Only runs whose scores can be compared with this one."""

    def clauses(self) -> list[Any]:
        stored_status = "running" if self.status == "crashed" else self.status
        wanted = {runs.c.status: stored_status, runs.c.experiment: self.experiment, runs.c.task: self.task}
        clauses = [column == value for column, value in wanted.items() if value is not None]
        if self.finetuned is not None:
            clauses.append(runs.c.parent.is_not(None) if self.finetuned else runs.c.parent.is_(None))
        if self.like:
            clauses += [runs.c.data == self.like.data, runs.c.metric == self.like.metric]
        return clauses


EVERY = Filter()


@dataclass(frozen=True)
class Ranking:
    """Runs that were scored on the same validation data by the same metric, best first."""

    metric: str
    runs: list[Run]


def list_runs(root: Path, where: Filter = EVERY) -> list[Run]:
    """Newest first."""
    with index.opened(root) as connection:
        rows = connection.execute(sa.select(runs).where(*where.clauses()).order_by(runs.c.created.desc())).all()
    return [run for row in rows if where.status in (None, (run := _run(root, row)).status)]


def rank(root: Path, metric: str | None = None, top: int = 1, where: Filter = EVERY) -> list[Ranking]:
    """The best of each set of comparable runs, by each run's own metric unless one is named. Newest set first."""
    query = (
        sa.select(runs.c.directory, runs.c.data, scores.c.metric, scores.c.mode, scores.c.value)
        .join(scores, scores.c.directory == runs.c.directory)
        .where(scores.c.metric == (metric.removeprefix("val/") if metric else runs.c.metric), *where.clauses())
        .order_by(runs.c.created.desc())
    )
    with index.opened(root) as connection:
        sets = defaultdict(list)
        for row in connection.execute(query):
            sets[row.data, row.metric, row.mode].append(row)
        if metric and not sets:
            known = connection.scalars(sa.select(scores.c.metric).distinct()).all()
            if known and metric not in known:
                raise InputError(f"No run has the score {metric}. {suggest(metric, known)}")
        rankings = []
        for (_, name, mode), rows in sets.items():
            ranking = Ranking(name, [])
            rows.reverse()  # the sort is stable, so of equal scores the oldest run stays ahead
            for row in sorted(rows, key=lambda row: row.value, reverse=mode == "max"):
                run = _run(root, connection.execute(sa.select(runs).where(runs.c.directory == row.directory)).one())
                if where.status in (None, run.status):
                    ranking.runs.append(run)
                if len(ranking.runs) == top:
                    break
            rankings.append(ranking)
    return [ranking for ranking in rankings if ranking.runs]


def find(root: Path, reference: str) -> RunDirectory:
    """The run with this id, directory, name or start of an id."""
    for path in (root / reference, Path(reference).expanduser()):
        if reference and RunDirectory(path).exists():
            return RunDirectory(path.resolve())
    with index.opened(root) as connection:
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
    hint = suggest(reference, {label for row in known for label in (row.id, row.name) if label})
    raise InputError(f"There is no run {reference!r} in {root}. {hint}")


def named(root: Path, name: str) -> list[str]:
    with index.opened(root) as connection:
        return list(connection.scalars(sa.select(runs.c.id).where(runs.c.name == name)))


def identities(root: Path, task: str) -> dict[str, dict[str, dict[str, Any]]]:
    """By run id, the hashed settings of the task's latest 500 runs."""
    query = sa.select(runs.c.id, runs.c.record["identity"]).where(runs.c.task == task)
    with index.opened(root) as connection:
        return dict(connection.execute(query.order_by(runs.c.created.desc()).limit(500)).all())


def _run(root: Path, row: Any) -> Run:
    return Run.of(RunDirectory(root / row.directory), Record.from_dict(row.record), row.mlflow_run_id)
