"""Plot how an adapting run has gone, from its metrics alone."""

from runner import charts
from runner.store.directory import RunDirectory
from runner.store.run import Run
from runner.system import atomic

FOLDER = "adapt"  # among the run's artifacts


def curve(directory: RunDirectory, name: str) -> dict[int, float]:
    """The metric of this `name` by frame, of the run in `directory`."""
    return {int(row["step"]): row[name] for row in Run.read(directory).metrics() if name in row}


def plot_updates(directory: RunDirectory) -> None:
    """Plot the agreement, the updates and the stride over the frames of the run in `directory`."""
    figure = charts.new_figure(9, 6)
    agreement, updates, stride = figure.subplots(3, sharex=True)
    for name, label in ("agreement_before", "before the updates"), ("agreement", "after them"):
        agreement.plot(*zip(*curve(directory, f"adapt/{name}").items(), strict=True), ".-", label=label)
    agreement.legend(loc="lower right")
    counts = curve(directory, "adapt/updates")
    updates.vlines(list(counts), 0, list(counts.values()), linewidth=2)
    stride.step(*zip(*curve(directory, "adapt/stride").items(), strict=True), where="post")
    for axes, label in (agreement, "agreement (F1)"), (updates, "updates"), (stride, "stride"):
        axes.set(ylabel=label, ylim=(0, None))
    stride.set_xlabel("frame")
    atomic.write_image(directory.artifacts / FOLDER / "updates.png", charts.render(figure))
