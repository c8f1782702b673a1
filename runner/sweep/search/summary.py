"""What a search has found: its best trial, the settings that mattered, and a chart of score against setting."""

import math
from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes

from runner import charts
from runner.sweep.plan import Trial
from runner.sweep.search import sampling
from runner.sweep.search.search import Search
from runner.system import atomic

COLUMNS = 3


@dataclass(frozen=True)
class Summary:
    """The `best` finished trial, if there is one, each setting's `importance`, and the file of the `chart`."""

    best: Trial | None
    importance: dict[str, float]
    chart: Path

    @classmethod
    def of(cls, search: Search) -> "Summary":
        """Sum `search` up, and draw its chart."""
        losses = [(loss, trial) for trial in search.plan.trials if (loss := search.loss(trial, None)) is not None]
        best = min((pair for pair in losses if pair[0] < math.inf), key=lambda pair: pair[0], default=(0, None))[1]
        summary = cls(best, sampling.importances(search.spaces, search.history()), search.folder / "scores.png")
        summary._draw(search)
        return summary

    def _draw(self, search: Search) -> None:
        columns = min(len(search.spaces), COLUMNS)
        rows = math.ceil(len(search.spaces) / columns)
        figure, rung = charts.new_figure(max(4.2 * columns, 6), 3.6 * rows), search.rungs[0]
        for number, key in enumerate(search.spaces, 1):
            self._panel(figure.add_subplot(rows, columns, number), search, key)
        metric = search.plan.trials[0].request.config.eval.metric
        figure.supylabel(f"{metric} at 1/{round(1 / rung)} of the run" if rung else f"best {metric}", parse_math=False)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
        atomic.write_image(self.chart, charts.render(figure))

    def _panel(self, axes: Axes, search: Search, key: str) -> None:
        space, rung = search.spaces[key], search.rungs[0]
        good, best, bad = list[tuple[float, float]](), list[tuple[float, float]](), list[tuple[float, float]]()
        for trial in search.plan.trials:
            x = space.values.index(trial.values[key]) if space.kind == "choice" else float(trial.values[key])
            if search.loss(trial, rung) == math.inf:
                bad.append((x, 0.03))
            elif (score := search.score(trial, rung)) is not None:
                (best if trial is self.best else good).append((x, score))
        if space.kind == "log":
            axes.set_xscale("log")
        elif space.kind == "choice":
            axes.set_xticks(range(len(space.values)), [value[-24:] for value in space.values], parse_math=False)
        for points, marker, label in (
            (good, "o", "trial"),
            (best, "r*", "best in the end"),
            (bad, "kx", "diverged or failed"),
        ):
            if points:
                place = axes.get_xaxis_transform() if points is bad else axes.transData
                axes.plot(
                    *zip(*points, strict=True), marker, label=label, transform=place, ms=14 if points is best else 6
                )
        axes.margins(0.1)
        axes.set_xlabel(f"{key} ({self.importance[key]:.0%})" if len(self.importance) > 1 else key, parse_math=False)
