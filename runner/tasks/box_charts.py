"""Charts of a whole split: precision against recall, and the confusion matrix."""

import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from runner.tasks.box_matching import Integers, Matches
from runner.tasks.box_scores import envelope

NAMED_CURVES = 10  # with more classes, only the weakest are coloured and named
COUNTED_CLASSES = 20  # with more, the cells are too small for numbers


def precision_recall(matches: Matches, classes: Sequence[str], best: dict[str, float]) -> Image.Image:
    figure = Figure(figsize=(7.5, 4.8), layout="constrained")
    axes = figure.subplots()
    curves = []
    for label, total in enumerate(matches.objects.sum(0)):
        if total:
            found, precision = matches.curve(label)
            recall, precision = np.append(0, found / total), envelope(np.append(0, precision))
            curves.append((float(precision[1:] @ np.diff(recall)), classes[label], recall, precision))
    lines: list[Artist] = []
    names: list[str] = []
    for rank, (ap, name, recall, precision) in enumerate(sorted(curves, key=lambda curve: curve[0])):
        colour, layer = (f"C{rank}", 2) if rank < NAMED_CURVES else ("0.85", 1)
        (line,) = axes.step([*recall, recall[-1]], [*precision, 0], where="pre", color=colour, zorder=layer)
        if rank < NAMED_CURVES:
            lines, names = [line, *lines], [f"{_literal(name)}  {ap:.3f}", *names]
    lines += axes.plot(best["recall"], best["precision"], "ko")
    names.append(f"all: F1 {best['f1']:.3f} at score {best['threshold']:.2f}")
    weakest = f", the weakest {NAMED_CURVES}" if len(curves) > NAMED_CURVES else ""
    figure.legend(lines, names, loc="outside right upper", title=f"AP at IoU 0.5{weakest}")
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    return _render(figure)


def confusion_matrix(counts: Integers, classes: Sequence[str], threshold: float) -> Image.Image:
    side = min(4.5 + 0.2 * len(classes), 16)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the row", shrink=0.7)
    names, font = [_literal(name) for name in classes], 10 if len(classes) <= COUNTED_CLASSES else 7
    axes.set_xticks(range(len(counts)), [*names, "(missed)"], rotation=45, ha="right", fontsize=font)
    axes.set_yticks(range(len(counts)), [*names, "(background)"], fontsize=font)
    axes.set(xlabel="predicted", ylabel="true", title=f"Score {threshold:.2f} or more (best F1), IoU 0.5")
    if len(classes) <= COUNTED_CLASSES:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour)
    return _render(figure)


def _literal(name: str) -> str:
    """Between two dollar signs, matplotlib would read a class's name as a formula."""
    return name[:30].replace("$", r"\$")


def _render(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
