"""Draw the curves of `runner plot`, as text or as a PNG."""

import math
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from runner.cli.output import escape_unprintable, note
from runner.config.settings import flatten
from runner.config.values import short, varying
from runner.errors import InputError
from runner.store.curves import Point
from runner.store.directory import RunDirectory
from runner.system import atomic

Charts = Mapping[str, Mapping[str, list[Point]]]
"""The points of each curve, by metric and then by the run's label in the legend."""

COLOURS = ("blue", "red", "green", "yellow", "magenta", "cyan", "white")
MARKS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
ROWS = 12


def legend(directories: Sequence[RunDirectory]) -> dict[RunDirectory, str]:
    """A label for each run in `directories`: its id, its name and the first settings in which the runs differ."""
    records = {directory: directory.read_with_edits() for directory in directories}
    keys = varying([record.config for record in records.values()])[:3]
    labels = {}
    for directory, record in records.items():
        settings = [f"{key}={short(flatten(record.config).get(key), 20)}" for key in keys]
        name = record.config["run"]["name"]
        labels[directory] = escape_unprintable(
            "  ".join([directory.path.name, *([short(name)] if name else []), *settings])
        )
    return labels


def as_text(charts: Charts, logarithmic: bool) -> str:
    """Draw `charts` in braille characters, with a `logarithmic` or a linear value axis.

    A letter at the end of each curve tells the runs apart. On a terminal, colour does too.
    """
    import plotille

    labels = list(dict.fromkeys(label for curves in charts.values() for label in curves))
    coloured, blocks = sys.stdout.isatty(), []
    styles = {
        label: (MARKS[number % len(MARKS)], COLOURS[number % len(COLOURS)] if coloured else None)
        for number, label in enumerate(labels)
    }
    for metric, curves in _positive(charts, logarithmic).items():
        scaled = {name: [(x, math.log10(y) if logarithmic else y) for x, y in c] for name, c in curves.items()}
        steps, values = zip(*(point for points in scaled.values() for point in points), strict=True)
        first, last, low, high = min(steps), max(steps), min(values), max(values)
        width = max(min(shutil.get_terminal_size().columns, 160) - 14, 20)
        # Drawn in fractions of each range, a little inside the canvas, whose upper limits are open.
        canvas = plotille.Canvas(width, ROWS, 0, 0, 1 + 1 / width, 1.03)
        for label, points in scaled.items():
            fractions = [((x - first) / (last - first or 1), (y - low) / (high - low or 1)) for x, y in points]
            mark, colour = styles[label]
            for start, end in zip(fractions, [*fractions[1:], fractions[-1]], strict=True):
                canvas.line(*start, *end, color=colour)
            if len(labels) > 1:
                canvas.text(*fractions[-1], mark, color=colour)
        levels = {0: high, ROWS // 2: (low + high) / 2, ROWS - 1: low} if high > low else {ROWS - 1: low}
        ticks = {row: f"{10**level if logarithmic else level:.4g}" for row, level in levels.items()}
        rows = [f"{ticks.get(row, ''):>10} |{line}" for row, line in enumerate(canvas.plot().splitlines())]
        axis = f"{'':>11}+{'-' * width}\n{'':>12}{f'step {first}':<{width - 12}}{last:>12}"
        blocks.append("\n".join([escape_unprintable(metric), *rows, axis]))
    key = [plotille.color(f"{mark}  {label}", colour) for label, (mark, colour) in styles.items()]
    return "\n\n".join([*blocks, "\n".join(key)])


def write_png(charts: Charts, logarithmic: bool, path: Path) -> None:
    """Draw `charts` side by side, with a `logarithmic` or a linear value axis, and save the PNG at `path`."""
    from runner.charts import new_figure, render

    if path.suffix.lower() != ".png":
        raise InputError(f"--output {path}: the plot is a PNG. Give a name that ends in .png.")
    labels = list(dict.fromkeys(label for curves in charts.values() for label in curves))
    columns = min(len(charts), 2 if len(charts) <= 4 else 3)
    rows = math.ceil(len(charts) / columns)
    figure, lines = new_figure(max(5.5 * columns, 8), 3.6 * rows + 0.22 * len(labels)), {}
    for place, (metric, curves) in enumerate(_positive(charts, logarithmic).items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for label, points in curves.items():
            number = labels.index(label)
            style = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":")[number // 10 % 3], "linewidth": 1.2}
            steps, values = zip(*points, strict=True)
            (lines[label],) = axes.plot(steps, values, marker="." if len(points) < 60 else "", **style)  # type: ignore[arg-type]
        axes.set_title(metric, parse_math=False)
        axes.set(xlabel="step", yscale="log" if logarithmic else "linear")
        axes.grid(alpha=0.3)
        axes.locator_params("x", integer=True, nbins=6)
    key = figure.legend(lines.values(), lines.keys(), loc="outside lower center", frameon=False, fontsize=9)
    for text in key.get_texts():
        text.set_parse_math(False)
    atomic.write_image(path, render(figure))


def _positive(charts: Charts, logarithmic: bool) -> Charts:
    """For a logarithmic axis, drop the points that are not above 0."""
    if not logarithmic:
        return charts
    kept = {}
    for metric, curves in charts.items():
        positive = {label: [point for point in points if point[1] > 0] for label, points in curves.items()}
        kept[metric] = {label: points for label, points in positive.items() if points}
    if not any(kept.values()):
        raise InputError("No value is above 0, so none has a logarithm. Leave out --log.")
    for metric, curves in kept.items():
        if not curves:
            note(f"{metric} is never above 0, so it is left out.")
        elif dropped := sum(map(len, charts[metric].values())) - sum(map(len, curves.values())):
            note(f"{metric} is not above 0 at {dropped} point(s), which are left out.")
    return {metric: curves for metric, curves in kept.items() if curves}
