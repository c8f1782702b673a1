"""The commands `ls` and `best`."""

import sys
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runner.cli import options
from runner.cli.options import filters
from runner.cli.output import Row, best_score, escape_unprintable, marked, note, print_csv, print_json
from runner.cli.run_table import print_runs, score_heading
from runner.errors import InputError

if TYPE_CHECKING:
    from runner.store.index.filters import Filter
    from runner.store.index.queries import Ranking, SeedGroup
    from runner.store.run import Run

SEED_GROUPS = 10


@options.command()
@filters
@click.option("-n", "--limit", type=click.IntRange(min=1), metavar="N", help="Only the newest N.")
@click.option("--metric", metavar="M", help="Show this score, such as map50 or test/map, and sort by it.")
@options.table_formats
def ls(root: Path, where: "Filter", limit: int | None, output_format: str, metric: str | None = None) -> None:
    """List the runs, newest first.

    The table also shows the settings in which they differ, first those that tell them apart.
    """
    import humanize

    from runner.store.index import queries

    metric = metric and metric.removeprefix("val/")
    found = _sorted_by(root, metric, where)[:limit] if metric else queries.list_runs(root, where, limit)
    if output_format == "json":
        print_json([run.to_json() for run in found])
    elif output_format == "csv":
        print_csv(
            [(_all_columns(run, metric or (run.best and run.best["metric"])), run.config) for run in found], ["id"]
        )
    elif not found:
        _note_no_runs("runs", root, where)
    else:
        now = time.time()
        rows = [
            _columns(run)
            | {
                "best": best_score(run),
                **(_score_column(run, metric) if metric else {}),
                "parent": run.parent,
                "started": humanize.naturaltime(now - run.created),
            }
            for run in found
        ]
        errors = [run.error and " ".join(run.error.split()) for run in found]
        print_runs([(row, run.config) for row, run in zip(rows, found, strict=True)], errors)


@options.command()
@click.option(
    "--metric",
    metavar="M",
    help="Rank by this score of each run's best weights, such as map50 or test/map.  [default: eval/metric]",
)
@click.option(
    "--top",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"How many to show of each set.  [default: 1, or {SEED_GROUPS} across seeds or folds]",
)
@click.option("--across-seeds", is_flag=True, help="Rank configs by their mean over runs that differ only in the seed.")
@click.option(
    "--across-folds", is_flag=True, help="Rank configs by their mean over runs that differ only in data/fold."
)
@click.option("--path", "only_path", is_flag=True, help="Print only the path of the best checkpoint.")
@filters
@options.table_formats
def best(
    root: Path,
    metric: str | None,
    top: int | None,
    across_seeds: bool,
    only_path: bool,
    where: "Filter",
    output_format: str,
    across_folds: bool = False,
) -> None:
    """Show the best run of each set of comparable runs.

    Runs are comparable if they have the same validation data and the same metric.
    """
    from runner.store.index import folds, queries

    _warn_of_test(metric)
    if across_folds and only_path:
        raise InputError("A cross-validation has a model for each fold, so --path has none to print. Leave it out.")
    if across_seeds or across_folds:
        if across_folds:
            groups = folds.rank_across_folds(root, metric, top or SEED_GROUPS, where, seeds_too=across_seeds)
        else:
            groups = queries.rank_across_seeds(root, metric, top or SEED_GROUPS, where)
        leaders = [(some[0].metric, some[0].runs[0]) for some in groups]
    else:
        rankings = queries.rank(root, metric, top or 1, where)
        leaders = [(ranking.metric, ranking.runs[0]) for ranking in rankings]
    if only_path:
        _print_path(root, leaders)
    elif output_format == "table" and not leaders:
        _note_no_runs("scored runs with a data/fold" if across_folds else "scored runs", root, where)
    elif across_seeds or across_folds:
        _print_seeds(groups, output_format, across_folds)
    else:
        _print_rankings(rankings, output_format)


def _sorted_by(root: Path, metric: str, where: "Filter") -> "list[Run]":
    """Each set of comparable runs, best first, and then the runs that lack the score."""
    from runner.store.index import queries

    _warn_of_test(metric)
    rankings = queries.rank(root, metric, sys.maxsize - 1, where)
    if len(rankings) > 1:
        note(f"These are {len(rankings)} sets of runs on different data, one after another. Each is sorted by itself.")
    ranked = {run.dir: run for ranking in rankings for run in ranking.runs}
    return [*ranked.values(), *(run for run in queries.list_runs(root, where) if run.dir not in ranked)]


def _warn_of_test(metric: str | None) -> None:
    if metric and metric.startswith("test/"):
        note("Choosing by a test score spoils it: it is then too high. Choose by val, and report test.")


def _print_path(root: Path, leaders: "list[tuple[str, Run]]") -> None:
    if not leaders:
        raise InputError(f"No scored run in {root} fits, so there is no best checkpoint. See `runner ls`.")
    if len(leaders) > 1:
        names = _data_names([run for _, run in leaders])
        tops = ", ".join(f"{run.id} ({metric} on {data})" for (metric, run), data in zip(leaders, names, strict=True))
        raise InputError(
            f"There are {len(leaders)} sets of runs that cannot be compared, led by {tops}. "
            "Narrow them to one with --like RUN, --experiment or --task."
        )
    run = leaders[0][1]
    if not Path(path := (run.best or {})["path"]).is_file():
        raise InputError(f"Run {run.id} is the best, but {path} is gone. `runner resume {run.id}` may restore it.")
    click.echo(path)


def _print_rankings(rankings: "Sequence[Ranking]", output_format: str) -> None:
    from runner.config.values import describe_differences, differences, varying

    if output_format == "json":
        print_json([run.to_json() for ranking in rankings for run in ranking.runs])
        return
    if output_format == "csv":
        print_csv([(_all_columns(run, r.metric), run.config) for r in rankings for run in r.runs], ["id"])
        return
    names = _data_names([ranking.runs[0] for ranking in rankings])
    for number, ranking in enumerate(rankings):
        metric, first, second = ranking.metric, ranking.runs[0], ranking.next_best
        _print_heading(number, len(rankings), metric, names[number])
        rows = [(_columns(run) | _score_column(run, metric), run.config) for run in ranking.runs]
        print_runs(rows, checkpoints=[(run.best or {})["path"] for run in ranking.runs])
        if second and len(rows) == 1:  # a table of one run has no settings that differ
            changed = differences(second.config, first.config)
            how = describe_differences({key: changed[key] for key in varying([second.config, first.config])})
            note(f"The best of {ranking.count:,}. Against the next, {second.id} at {_score(second, metric):.4g}: {how}")


def _print_seeds(sets: "Sequence[Sequence[SeedGroup]]", output_format: str, across_folds: bool) -> None:
    summaries = [[_summary(group, across_folds) for group in groups] for groups in sets]
    if output_format == "json":
        print_json([columns | {"config": config} for rows in summaries for columns, config in rows])
        return
    if output_format == "csv":
        print_csv([row for rows in summaries for row in rows], ["metric", "mean"])
        return
    names = _data_names([groups[0].runs[0] for groups in sets])
    for number, rows in enumerate(summaries):
        metric = rows[0][0]["metric"]
        _print_heading(number, len(sets), metric, names[number])
        print_runs(
            [
                (
                    {f"mean {metric}": marked(columns["mean"], columns["seen"])}
                    | {key: columns[key] for key in ("std", "min", "max", "count")}
                    | ({"folds": " ".join(sorted(set(columns["folds"]), key=_fold_number))} if across_folds else {})
                    | {"unfinished": columns["unfinished"] or None, "best run": columns["runs"][0]},
                    config,
                )
                for columns, config in rows
            ]
        )


def _print_heading(number: int, count: int, metric: str, data: str) -> None:
    """If there are several tables, say which set of comparable runs this one holds."""
    if count > 1:
        click.echo("\n" * bool(number) + escape_unprintable(f"By {metric} on {data}:"))


def _data_names(leaders: "Sequence[Run]") -> list[str]:
    """The name of each of these scored runs' validation data. Different data has different names."""
    from runner.store.directory import RunDirectory
    from runner.store.naming import data_names

    digests = [(run.best or {})["data"] for run in leaders]
    names = data_names(RunDirectory(run.dir).read() for run in leaders)
    return [names.get(digest, digest) for digest in digests]  # a running run may have been scored anew meanwhile


def _fold_number(fold: str) -> tuple[int, str]:
    return len(fold), fold


def _summary(group: "SeedGroup", across_folds: bool) -> Row:
    first = group.runs[0]
    columns: dict[str, Any] = {
        "metric": group.metric,
        "mode": group.mode,
        "data": (first.best or {})["data"],
        "mean": group.mean,
        "std": group.std,
        "min": min(group.values),
        "max": max(group.values),
        "count": len(group.runs),
        "unfinished": sum(run.status != "finished" for run in group.runs),
        "runs": [run.id for run in group.runs],
        "seeds": [run.config["train"]["seed"] for run in group.runs],
        "seen": max((seen for run in group.runs if (seen := _seen(run)) is not None), default=None),
    }
    config = {name: dict(section) for name, section in first.config.items()}
    if across_folds:
        columns["folds"] = [str(run.config["data"]["fold"]) for run in group.runs]
        del config["data"]["fold"]
    if not across_folds or len(set(columns["seeds"])) > 1:
        del config["train"]["seed"]
    return columns, config


def _seen(run: "Run") -> int | None:
    return run.best.get("recorded", run.best)["seen"] if run.best else None


def _columns(run: "Run") -> dict[str, Any]:
    return {
        "id": run.id,
        "name": run.name,
        "task": run.config["task"]["name"],
        "status": run.status,
        "step": f"{run.step}/{run.total_steps}",
        "tags": ", ".join(run.config["run"]["tags"]) or None,
    }


def _all_columns(run: "Run", metric: Any) -> dict[str, Any]:
    section, found = run.config["run"], run.best or {}
    return _columns(run) | {
        "step": run.step,
        "total_steps": run.total_steps,
        **{key: section.get(key) for key in ("experiment", "sweep", "note")},
        "parent": run.parent,
        "started": datetime.fromtimestamp(run.created).isoformat(sep=" ", timespec="seconds"),
        "metric": metric,
        "value": metric and _score(run, metric),
        "best_step": found.get("step"),
        "data": found.get("data"),
        "checkpoint": found.get("path"),
        "error": run.error,
        "seen": _seen(run),
    }


def _score_column(run: "Run", metric: str) -> dict[str, Any]:
    value = _score(run, metric)
    return {score_heading(metric): None if value is None else marked(value, _seen(run))}


def _score(run: "Run", metric: str) -> Any:
    best = run.best or {}
    return best["recorded"]["value"] if "recorded" in best else best.get("scores", {}).get(metric)


def _note_no_runs(what: str, root: Path, where: "Filter") -> None:
    note(f"No {what} in {root}{' fit' if where.clauses() else ''}.")
