"""Results on stdout, as JSON or for people."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from runner.store.run import Run


def print_json(value: Any) -> None:
    click.echo(json.dumps(_finite(value), indent=2, allow_nan=False, default=str))


def print_table(headers: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> None:
    """Columns are never cut short, since ids and paths are there to be copied."""
    from rich.cells import cell_len

    lines = [[_cell(value) for value in row] for row in ([headers, *rows] if headers else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        text = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        click.secho(text.rstrip(), bold=bool(headers and number == 0) or None)


def print_run(run: "Run", as_json: bool, more: Sequence[tuple[str, Any]] = ()) -> None:
    if as_json:
        print_json(run.to_json())
        return
    best = run.best and f"{run.best['metric']} {run.best['value']:.4g} at step {run.best['step']}: {run.best['path']}"
    rows = [
        ("id", run.id),
        ("name", run.name),
        ("status", f"{run.status} at step {run.step} of {run.total_steps}"),
        ("error", run.error),
        ("parent", run.parent),
        ("best", best),
        ("checkpoint", run.checkpoint),
        *more,
    ]
    print_table(None, [row for row in rows if row[1] is not None])


def note(text: str) -> None:
    """For the reader, beside the result."""
    print(text, file=sys.stderr)


def _cell(value: Any) -> str:
    text = "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)  # no escape reaches the terminal


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
