"""Charts of a whole split, as images. Import this late, since matplotlib is slow to load."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from numpy.typing import NDArray
from PIL import Image

from runner.charts import new_figure, render, with_font
from runner.vision.metrics.box_matching import Integers, Matches
from runner.vision.metrics.boxes import precision_envelope

MAX_NUMBERED_ROWS = 21  # with more, the cells are too small for numbers
MAX_NAMED_CURVES = 10  # as many as there are colours; with more, only the weakest are coloured and named


def confusion_matrix(counts: NDArray[Any], true: Sequence[str], predicted: Sequence[str], title: str) -> Image.Image:
    """Chart a confusion matrix, with each cell shaded by its share of the row.

    Args:
        counts: A square matrix, with true classes in rows and predicted ones in columns.
        true: The names of the rows.
        predicted: The names of the columns.
        title: The text above the chart.
    """
    side = min(4.5 + 0.2 * len(counts), 16)
    figure = new_figure(side + 1, side)
    axes = figure.subplots()
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the row", shrink=0.7)
    font = 10 if len(counts) <= MAX_NUMBERED_ROWS else 7
    axes.set_xticks(
        range(len(counts)), [_plain_text(name) for name in predicted], rotation=45, ha="right", fontsize=font
    )
    axes.set_yticks(range(len(counts)), [_plain_text(name) for name in true], fontsize=font)
    axes.set(xlabel="predicted", ylabel="true", title=title)
    if len(counts) <= MAX_NUMBERED_ROWS:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour)
    return render(figure)


def detection_confusion_matrix(counts: Integers, classes: Sequence[str], threshold: float) -> Image.Image:
    """Chart a detector's `counts` at a score `threshold`: its `classes`, then background and missed objects."""
    title = f"Score {threshold:.2f} or more (best F1), IoU 0.5"
    return confusion_matrix(counts, [*classes, "(background)"], [*classes, "(missed)"], title)


def distance_histograms(same: NDArray[Any], different: NDArray[Any], threshold: float, title: str) -> Image.Image:
    """Chart histograms of the distances within pairs, from 0 to 2.

    Args:
        same: The distances of the pairs that are truly the same.
        different: The distances of the other pairs.
        threshold: The distance at which a dashed line is drawn.
        title: The text above the chart.
    """
    figure = new_figure(7, 4.2)
    axes = figure.subplots()
    for name, values in {"same": same, "different": different}.items():
        axes.hist(values, bins=40, range=(0, 2), alpha=0.6, label=f"{name} ({len(values)} pairs)")
    axes.axvline(threshold, color="black", linestyle="--", label=f"threshold {threshold:.2f}")
    axes.set(xlabel="distance", ylabel="pairs", xlim=(0, 2), title=title)
    axes.legend()
    return render(figure)


def pck_curves(errors: Mapping[str, NDArray[Any]], tolerance: float) -> Image.Image:
    """Chart each keypoint's PCK against the allowed error, with a dashed line at `tolerance`.

    `errors` holds each keypoint's errors as fractions of the box's longer side. Of many, the weakest are drawn.
    """
    figure = new_figure(7.5, 4.5)
    axes = figure.subplots()
    limits = np.linspace(0, 3 * tolerance, 121)
    weakest = sorted(errors, key=lambda name: (errors[name] <= tolerance).mean())[:MAX_NAMED_CURVES]
    lines = [axes.plot(limits, (errors[name][:, None] <= limits).mean(0))[0] for name in weakest]
    names = [f"{_plain_text(name)}  {(errors[name] <= tolerance).mean():.3f}" for name in weakest]
    title = f"PCK at {tolerance:g}" + (f", the weakest {MAX_NAMED_CURVES}" if len(errors) > MAX_NAMED_CURVES else "")
    figure.legend(lines, names, loc="outside right upper", title=title)
    axes.axvline(tolerance, color="black", linestyle="--")
    axes.set(xlabel="error, as a fraction of the box's longer side", ylabel="share of points", ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    return render(figure)


def precision_recall_curves(matches: Matches, classes: Sequence[str], best: dict[str, float]) -> Image.Image:
    """Chart the precision-recall curve of each of `classes`, from `matches` at IoU 0.5.

    A dot marks `best`, the result of `at_best_threshold`.
    """
    figure = new_figure(7.5, 4.8)
    axes = figure.subplots()
    curves = []
    for label, total in enumerate(matches.object_counts.sum(0)):
        if total:
            found, precision = matches.curve(label)
            recall, precision = np.append(0, found / total), precision_envelope(np.append(0, precision))
            curves.append((float(precision[1:] @ np.diff(recall)), classes[label], recall, precision))
    lines: list[Artist] = []
    names: list[str] = []
    for rank, (ap, name, recall, precision) in enumerate(sorted(curves, key=lambda curve: curve[0])):
        colour, layer = (f"C{rank}", 2) if rank < MAX_NAMED_CURVES else ("0.85", 1)
        (line,) = axes.step([*recall, recall[-1]], [*precision, 0], where="pre", color=colour, zorder=layer)
        if rank < MAX_NAMED_CURVES:
            lines, names = [line, *lines], [f"{_plain_text(name)}  {ap:.3f}", *names]
    lines += axes.plot(best["recall"], best["precision"], "ko")
    names.append(f"all: F1 {best['f1']:.3f} at score {best['threshold']:.2f}")
    weakest = f", the weakest {MAX_NAMED_CURVES}" if len(curves) > MAX_NAMED_CURVES else ""
    figure.legend(lines, names, loc="outside right upper", title=f"AP at IoU 0.5{weakest}")
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    return render(figure)


def _plain_text(name: str) -> str:
    """Make a class's name short and drawable, and escape its dollar signs, which would start a formula."""
    return with_font(name[:30])[0].replace("$", r"\$")
