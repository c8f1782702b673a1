"""Charts of a whole split: precision against recall, and the confusion matrix."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from PIL import Image

from runner.charts import new_figure, render
from runner.tasks.box_matching import Integers, Matches
from runner.tasks.box_scores import envelope
from runner.tasks.charts import confusion, literal

NAMED_CURVES = 10  # with more classes, only the weakest are coloured and named


def precision_recall(matches: Matches, classes: Sequence[str], best: dict[str, float]) -> Image.Image:
    figure = new_figure(7.5, 4.8)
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
            lines, names = [line, *lines], [f"{literal(name)}  {ap:.3f}", *names]
    lines += axes.plot(best["recall"], best["precision"], "ko")
    names.append(f"all: F1 {best['f1']:.3f} at score {best['threshold']:.2f}")
    weakest = f", the weakest {NAMED_CURVES}" if len(curves) > NAMED_CURVES else ""
    figure.legend(lines, names, loc="outside right upper", title=f"AP at IoU 0.5{weakest}")
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    return render(figure)


def confusion_matrix(counts: Integers, classes: Sequence[str], threshold: float) -> Image.Image:
    title = f"Score {threshold:.2f} or more (best F1), IoU 0.5"
    return confusion(counts, [*classes, "(background)"], [*classes, "(missed)"], title)
