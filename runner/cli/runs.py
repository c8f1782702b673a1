"""ls, best and show."""

import time
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runner.cli import options
from runner.cli.options import Function
from runner.cli.printing import note, print_json, print_run, print_table
from runner.errors import InputError

if TYPE_CHECKING:
    from runner.store.queries import Filter
    from runner.store.run import Run


def filters(function: Function) -> Function:
    statuses = click.Choice(["running", "finished", "paused", "failed", "crashed"])
    function = click.option("--like", metavar="RUN", help="Only runs with this one's validation data and metric.")(
        function
    )
    function = click.option("--task", metavar="NAME", help="Only runs of this task.")(function)
    function = click.option("--experiment", metavar="NAME", help="Only runs of this experiment.")(function)
    return click.option("--status", type=statuses, help="Only runs with this status.")(function)


@options.command()
@filters
@options.as_json
def ls(root: Path, as_json: bool, **where: Any) -> None:
    """List the runs, newest first."""
    from runner.store import queries

    found = queries.list_runs(root, _filter(root, **where))
    if as_json:
        print_json([run.to_json() for run in found])
    elif found:
        _table(found, None)
    else:
        note(f"No runs in {root}{' fit' if any(where.values()) else ''}.")


@options.command()
@click.option("--metric", metavar="M", help="Rank by this score of each run's best weights.  [default: eval/metric]")
@click.option(
    "--top", type=click.IntRange(min=1), default=1, metavar="N", help="How many runs of each set.  [default: 1]"
)
@click.option("--path", "only_path", is_flag=True, help="Print only the path of the best checkpoint.")
@filters
@options.as_json
def best(root: Path, metric: str | None, top: int, only_path: bool, as_json: bool, **where: Any) -> None:
    """Show the best run of each set that has the same validation data and metric."""
    from runner.store import queries

    rankings = queries.rank(root, metric, top, _filter(root, **where))
    if only_path:
        if not rankings:
            raise InputError(f"No scored run in {root} fits, so there is no best checkpoint. See `runner ls`.")
        if len(rankings) > 1:
            tops = ", ".join(f"{ranking.runs[0].id} ({ranking.metric})" for ranking in rankings)
            raise InputError(
                f"There are {len(rankings)} sets of runs that cannot be compared, led by {tops}. "
                "Narrow them to one with --like RUN, --experiment or --task."
            )
        click.echo((rankings[0].runs[0].best or {})["path"])
    elif as_json:
        print_json([run.to_json() for ranking in rankings for run in ranking.runs])
    elif not rankings:
        note(f"No scored runs in {root}{' fit' if any(where.values()) else ''}.")
    else:
        for number, ranking in enumerate(rankings):
            if number:
                click.echo()
            _table(ranking.runs, ranking.metric)


@options.command()
@options.run_argument
@options.as_json
def show(root: Path, reference: str, as_json: bool) -> None:
    """Show a run: its scores, its launches and its config."""
    from runner.config.merged import as_text
    from runner.config.settings import flatten
    from runner.store import evaluations, queries
    from runner.store.run import Run

    directory = queries.find(root, reference)
    run, record, evaluated = Run.read(directory), directory.read(), evaluations.recorded(directory)
    if as_json:
        details = {key: getattr(record, key) for key in ("precision", "source", "attempts", "accepted")}
        print_json(run.to_json() | details | {"evaluations": evaluated})
        return
    print_run(run, False, [("directory", run.dir), ("MLflow run", run.mlflow_run_id)])
    launches = [
        (
            _moment(a["time"]),
            a["step"],
            a["host"],
            f"{a['processes']} x {a['hardware']['device']}",
            _commit(a["git"]),
            a["command"],
        )
        for a in record.attempts
    ]
    accepted = [(_moment(change["time"]), change["step"], "; ".join(change["changes"])) for change in record.accepted]
    tables: list[tuple[list[str], list[Any]]] = [
        _scores(run, evaluated),
        (["launched", "at step", "host", "processes", "commit", "command"], launches),
        (["accepted", "at step", "change"], accepted),
        (["setting", "value"], [(key, as_text(value)) for key, value in flatten(run.config).items()]),
    ]
    for headers, rows in tables:
        if rows:
            click.echo()
            print_table(headers, rows)


def _scores(run: "Run", evaluated: list[dict[str, Any]]) -> tuple[list[str], list[Any]]:
    """A column for the best weights' validation scores, and one for each `runner eval`."""
    columns = {f"best: val, step {run.best['step']}": run.best["scores"]} if run.best else {}
    columns |= {f"{result['split']}, step {result['step']}": result["metrics"] for result in evaluated}
    names = dict.fromkeys(name for scores in columns.values() for name in scores)
    return ["score", *columns], [[name, *(scores.get(name) for scores in columns.values())] for name in names]


def _filter(root: Path, like: str | None, **where: Any) -> "Filter":
    from runner.store import queries

    best = queries.find(root, like).read().best if like else None
    if like and not best:
        raise InputError(f"--like {like}: that run has no score yet, so none can be compared with it.")
    return queries.Filter(like=best, **where)


def _table(found: "list[Run]", metric: str | None) -> None:
    """With a metric, that score and the checkpoint; without, each run's own best score and its age."""
    import humanize

    def ending(run: "Run") -> list[Any]:
        if metric and run.best:
            return [run.best["scores"][metric], run.best["path"]]
        score = run.best and f"{run.best['metric']} {run.best['value']:.4g}"
        return [score, run.parent, humanize.naturaltime(time.time() - run.created)]

    print_table(
        [
            "id",
            "name",
            "task",
            "status",
            "step",
            *([metric, "checkpoint"] if metric else ["best", "parent", "started"]),
        ],
        [[r.id, r.name, r.config["task"]["name"], r.status, f"{r.step}/{r.total_steps}", *ending(r)] for r in found],
    )


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).isoformat(sep=" ", timespec="seconds")


def _commit(git: dict[str, Any] | None) -> str | None:
    return f"{git['commit'][:10]}{' + diff' if git['dirty'] else ''}" if git else None
