"""Print a table of runs with the settings in which they differ, fitted to the terminal."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from runner.cli.output import Row, cell_text, note, print_table, text_width
from runner.errors import abridge

GAP = 2  # between two columns
CELL_WIDTH = 24
"""Where a table is too wide, a longer name or setting is shortened to this."""
NAME_WIDTH = 12
"""A name is shortened further, down to this, to make room for the settings that tell the runs apart."""
MOST_SETTINGS = 8
"""How many settings a table shows if it has no width to fit."""

_OPTIONAL = ("name", "tags", "parent", "error", "unfinished")  # left out if they are empty
_SECONDARY = ("error", "status", "step", "parent", "started", "tags", "task", "min", "max")  # the last gives way first
_UNREADABLE = ("fork/source", "finetune/source", "slurm/")  # digests, and a section that only some runs have

Columns = dict[str, list[str]]


def score_heading(metric: str) -> str:
    """The heading of the column of the score `metric`: its name, unless another column may have that."""
    return f"val/{metric}" if metric in (*_OPTIONAL, *_SECONDARY, "id", "best", "checkpoint") else metric


def terminal_width() -> int | None:
    """The number of characters in a line of stdout: `$COLUMNS`, or the terminal's. None if there is neither."""
    is_set = os.environ.get("COLUMNS", "").lstrip("0").isdecimal()
    return shutil.get_terminal_size().columns if is_set or sys.stdout.isatty() else None


def print_runs(rows: Sequence[Row], errors: Sequence[str | None] = (), checkpoints: Sequence[str] = ()) -> None:
    """Print `rows` of runs, then the settings in which they differ, and then their `errors` or `checkpoints`.

    In a terminal, the least useful columns are left out until the table fits, and a note names them. The paths of
    `checkpoints` are there to be copied, so they are never cut, and may run past the end of the line.
    """
    from runner.config.secrets import masked
    from runner.config.settings import flatten
    from runner.config.values import as_text
    from runner.store.distinguish import telling_settings

    telling, others = telling_settings([config for _, config in rows], ["task/name"] if "task" in rows[0][0] else [])
    flats, width = [flatten(config) for _, config in rows], terminal_width()
    others = [key for key in others if not key.startswith(_UNREADABLE)]
    values: dict[str, Sequence[Any]] = {name: [own[name] for own, _ in rows] for name in rows[0][0]}
    values |= {key: [as_text(masked(f[key])) if key in f else None for f in flats] for key in [*telling, *others]}
    values["error"] = errors
    columns = {
        name: [cell_text(cell) for cell in cells]
        for name, cells in values.items()
        if name not in _OPTIONAL or any(cells)
    }
    if width:
        shown = _fitted(columns, telling, others, width)
    else:
        shown = {name: cells for name, cells in columns.items() if name not in [*telling, *others][MOST_SETTINGS:]}
    table = shown | ({"checkpoint": list(checkpoints)} if checkpoints else {})
    print_table(list(table), zip(*table.values(), strict=True))
    hidden = [name for name in dict.fromkeys([*telling, *others, *columns]) if name in columns and name not in shown]
    if hidden := [name for name in hidden if len(set(columns[name])) > 1 or name == "error"]:
        note(f"No room for {abridge(hidden)}. --csv has every column.")


def _fitted(columns: Columns, telling: Sequence[str], others: Sequence[str], width: int) -> Columns:
    """As many of `columns` as fit into `width`. The `telling` settings are among the last to give way."""
    if _table_width(columns) <= width:
        return columns
    cut = columns | {
        name: _shortened(cells, CELL_WIDTH) if name != "error" else [_beginning(cell, CELL_WIDTH) for cell in cells]
        for name, cells in columns.items()
        if name in ("name", "task", "tags", "error", *telling, *others)
    }
    informative = {"task": len(set(cut.get("task", ()))) > 1, "status": set(cut.get("status", ())) != {"finished"}}
    secondary = [name for name in _SECONDARY if name in cut and not informative.get(name)]
    primary = [name for name in cut if name not in (*secondary, *telling, *others)]
    if "name" in cut and (excess := _table_width({name: cut[name] for name in [*primary, *telling]}) - width) > 0:
        cut["name"] = _shortened(columns["name"], max(max(map(text_width, cut["name"])) - excess, NAME_WIDTH))
    # In a narrow terminal, the id, the score and the most telling setting outlast the name, the status and the task.
    first = [name for name in primary if name not in ("name", "task", "status")]
    primary.sort(key=lambda name: name == "task")
    wanted = [*first, *telling[:1], *primary, *telling, *secondary[:2], *others[:2], *secondary, *others]
    kept: Columns = {}
    for name in dict.fromkeys(wanted):
        if not kept or _table_width(kept | {name: cut[name]}) <= width:
            kept[name] = cut[name]
    if "error" in kept:
        room = width - _table_width({name: cells for name, cells in kept.items() if name != "error"}) - GAP
        kept["error"] = [_beginning(error, room) for error in columns["error"]]
    return {name: kept[name] for name in columns if name in kept}


def _table_width(columns: Mapping[str, Sequence[str]]) -> int:
    return sum(max(map(text_width, [name, *cells])) + GAP for name, cells in columns.items()) - GAP


def _shortened(texts: Sequence[str], most: int) -> list[str]:
    """Cut `texts` to `most` characters. They lose their middle, unless that is where they differ."""
    long = {text for text in texts if len(text) > most}
    cut = {text: f"{text[: most // 3]}...{text[most // 3 + 3 - most :]}" for text in long}
    if len(set(cut.values())) < len(long):
        start = max(len(os.path.commonprefix(list(long))) - most // 4, 0)  # noqa: RUF071 (characters, not folders)
        cut = {text: _beginning("..." * bool(start) + text[start:], most) for text in long}
    return [cut.get(text, text) for text in texts]


def _beginning(text: str, most: int) -> str:
    while text_width(text) > most:
        text = f"{text[: min(len(text) - 4, most - 3)]}..."
    return text
