"""The options that narrow a command to some of the runs."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from runner.cli import collecting, options
from runner.cli.options import Function
from runner.errors import InputError

STATUSES = ["running", "finished", "paused", "failed", "crashed"]


def filters(function: Function) -> Function:
    """The function gets them as `where`."""

    @click.option(
        "--status", type=click.Choice(STATUSES), multiple=True, help="Only runs with any of these. It repeats."
    )
    @click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only runs with this tag. It repeats.")
    @click.option("--experiment", metavar="NAME", help="Only runs of this experiment.")
    @click.option("--sweep", metavar="NAME", help="Only runs of this sweep.")
    @click.option("--task", metavar="NAME", help="Only runs of this task.")
    @click.option("--newer-than", metavar="AGE", help="Only runs that began less than this long ago: '3 h', '2 days'.")
    @click.option("--older-than", metavar="AGE", help="Only runs that began more than this long ago.")
    @click.option(
        "--where",
        "conditions",
        multiple=True,
        metavar="CONDITION",
        help="Only runs with such a setting or score: 'optim/lr<0.01', 'map>=0.5'. It repeats.",
    )
    @click.option(
        "--like",
        metavar="RUN",
        shell_complete=options.complete_run,
        help="Only runs with this one's validation data and metric.",
    )
    @functools.wraps(function)
    def narrowed(root: Path, like: str | None, conditions: tuple[str, ...], **others: Any) -> Any:
        with collecting.paused("sqlalchemy"):
            from runner.store import queries
            from runner.store.filters import Condition, Filter

        best = queries.find(root, like).read().best if like else None
        if like and not best:
            raise InputError(f"--like {like}: that run has no score yet, so none can be compared with it.")
        plain = {name: others.pop(name) for name in ("status", "tags", "experiment", "sweep", "task")}
        plain |= {name: _seconds(name, others.pop(name)) for name in ("newer_than", "older_than")}
        where = Filter(like=best, conditions=tuple(map(Condition.parse, conditions)), **plain)
        return function(root=root, where=where, **others)

    return narrowed


def _seconds(name: str, age: str | None) -> float | None:
    if age is None:
        return None
    from runner.config.intervals import Interval

    with suppress(ValueError):
        if (interval := Interval.parse(age)).unit == "second":
            return interval.amount
    raise InputError(f"--{name.replace('_', '-')} {age}: write an age such as '30 min', '12 h', '3 days' or '2 weeks'.")
