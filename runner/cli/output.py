"""Print results to stdout as tables, JSON or CSV, and notes to stderr."""

import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from runner.errors import abridge

if TYPE_CHECKING:
    from runner.store.run import Run

Row = tuple[dict[str, Any], dict[str, dict[str, Any]]]
"""One row of a table of runs: its fixed columns by name, and the config that further columns are taken from."""

MAX_SETTING_COLUMNS = 8
_UNREADABLE = ("fork/source", "finetune/source", "slurm/")  # digests, and a section that only some runs have
_MISREAD = re.compile(r"\s*[=+@-]|[\t\r]|(0\d+|\d{12,}|[\d.]+[eE]-?\d+|\d*\.\d*0|\d+([/-]\d+){1,2})$")


def print_json(value: Any) -> None:
    """Print `value` as JSON. Paths become text, and numbers that are not finite become null."""
    click.echo(json.dumps(_finite(value), indent=2, allow_nan=False, default=str))


def print_table(headers: Sequence[str] | None, rows: Iterable[Sequence[Any]], to_stderr: bool = False) -> None:
    """Print `rows` in aligned columns, under `headers` if there are any. `to_stderr` keeps them off stdout."""
    lines = table_lines([headers, *rows] if headers else rows)
    if headers:
        lines[0] = click.style(lines[0], bold=True)
    click.echo("\n".join(lines), err=to_stderr)


def table_lines(rows: Iterable[Sequence[Any]]) -> list[str]:
    """Format `rows` as aligned lines. No cell is cut short, because ids and paths are there to be copied."""
    lines = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    padded = ((cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)) for line in lines)
    return ["  ".join(cells).rstrip() for cells in padded]


def print_with_settings(
    rows: Sequence[Row],
    last: Mapping[str, Sequence[Any]] | None = None,
    optional: Sequence[str] = ("name", "tags", "parent", "error"),
) -> None:
    """Print `rows` of runs as a table, with columns for the first settings in which the runs differ.

    `last` holds columns that follow the settings. A column named in `optional` is left out if it is empty.
    """
    from runner.config.settings import flatten
    from runner.config.values import short

    columns = {name: [own[name] for own, _ in rows] for name in rows[0][0]}
    columns = {name: cells for name, cells in columns.items() if name not in optional or any(cells)}
    keys = [key for key in _differing(rows) if not key.startswith(_UNREADABLE)]
    flats = [flatten(config) for _, config in rows]
    columns |= {key: [short(f[key], 24) if key in f else None for f in flats] for key in keys[:MAX_SETTING_COLUMNS]}
    columns |= {name: list(cells) for name, cells in (last or {}).items() if name not in optional or any(cells)}
    print_table(list(columns), zip(*columns.values(), strict=True))
    if more := keys[MAX_SETTING_COLUMNS:]:
        note(f"They also differ in {abridge(more)}. --csv has every column, and a filter makes them fewer.")


def print_csv(rows: Sequence[Row], headers_if_empty: Sequence[str]) -> None:
    """Print `rows` as CSV, with every setting that differs. With no rows, only `headers_if_empty` is printed."""
    import csv

    from runner.config.settings import flatten

    keys, writer = _differing(rows), csv.writer(sys.stdout, quoting=csv.QUOTE_MINIMAL)
    writer.writerow(map(_csv_cell, [*(rows[0][0] if rows else headers_if_empty), *keys]))
    for own, config in rows:
        writer.writerow(map(_csv_cell, [*own.values(), *map(flatten(config).get, keys)]))


def print_run(run: "Run", as_json: bool, more: Sequence[tuple[str, Any]] = ()) -> None:
    """Print one `run`, `as_json` or as a table. `more` holds further rows for the table, each a name and a value."""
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
    """Print `text` to stderr, so that it stays out of a result that is piped elsewhere."""
    print("\n".join(map(escape_unprintable, text.split("\n"))), file=sys.stderr)


def escape_unprintable(text: str) -> str:
    """Escape the unprintable characters in `text`, so that a name cannot send escape sequences to the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _differing(rows: Sequence[Row]) -> list[str]:
    from runner.config.values import varying

    return [key for key in varying([config for _, config in rows]) if key != "task/name" or "task" not in rows[0][0]]


def _cell(value: Any) -> str:
    return escape_unprintable("-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _csv_cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula, or rewriting it as a number or a date."""
    from runner.config.values import as_text

    if value is None or type(value) in (int, float):
        return value
    text = as_text(value).encode(errors="backslashreplace").decode()
    return f"'{text}" if _MISREAD.match(text) else text


def _finite(value: Any) -> Any:
    """Replace NaN and infinities, which JSON cannot hold, with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
