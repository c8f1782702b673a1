"""`runner lr-find`: raise the learning rate step by step on a spare copy of the task, and see where the loss turns."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from runner.charts import new_figure, render
from runner.engine.devices import choose_placement, kernel_choice
from runner.engine.distributed.group import SINGLE_PROCESS
from runner.engine.job import TaskAndData
from runner.engine.losses import final_weights
from runner.engine.resolve import ResolvedConfig, missing_paths_explained
from runner.engine.step import NonFiniteError, TrainStep
from runner.errors import InputError, RunFailedError
from runner.system import atomic

SMOOTHING = 0.9
DIVERGED = 4.0  # times the lowest smoothed loss
SETTLING = 5  # first steps, in which the smoothed loss is still one batch's luck
MARGIN = 10  # where the loss is lowest, the rate is already about to diverge


@dataclass(frozen=True)
class Sweep:
    """The learning rates that were tried, in order, with the loss and the smoothed loss at each."""

    rates: list[float]
    losses: list[float]
    smoothed: list[float]
    diverged: bool

    @property
    def suggestion(self) -> float | None:
        """A tenth of the learning rate at which the smoothed loss was lowest, or None if the loss never fell."""
        lowest = min(range(SETTLING, len(self.rates)), key=self.smoothed.__getitem__, default=SETTLING)
        return float(f"{max(self.rates[lowest] / MARGIN, self.rates[0]):.2g}") if lowest > SETTLING else None


def sweep(resolved: ResolvedConfig, least: float, most: float, steps: int) -> Sweep:
    """Train the task of the `resolved` config for `steps` steps, with the learning rate rising from `least` to `most`.

    It runs on one device, with the run's global batch, first weights and sample order. Named groups keep their ratios.
    """
    config = resolved.config
    if config.finetune.source:
        raise InputError("lr-find starts from a task's own first weights, not a finetune's. Remove [finetune].")
    if not (least < most and config.optim.lr):
        raise InputError("lr-find needs --min-lr below --max-lr, and an optim/lr above 0.")
    placement = choose_placement(config.system, config.train.precision)
    accumulate = config.train.accumulate * placement.processes
    train = config.train.model_copy(update={"steps": steps, "epochs": None, "accumulate": accumulate})
    resolved = dataclasses.replace(
        resolved, config=dataclasses.replace(config, train=train, loss=final_weights(config))
    )
    with missing_paths_explained(config):
        built = TaskAndData.of(resolved, resolved.describe())
    built.load_pretrained()
    task, timeline = built.task, built.timeline
    train_step = TrainStep(task, resolved, timeline, placement, SINGLE_PROCESS)
    rates = [least * math.pow(most / least, step / (steps - 1)) for step in range(steps)]
    train_step.lr_factor = lambda step: rates[step] / config.optim.lr

    losses: list[float] = []
    smoothed: list[float] = []
    with kernel_choice(config.system.deterministic), built.source(timeline, placement).first_batches(steps) as batches:
        mean = 0.0
        for step, batch in enumerate(batches):
            task.progress = timeline.progress(step)
            try:
                losses.append(train_step(batch, step)["loss"])
            except NonFiniteError as error:
                if step == 0:
                    raise RunFailedError(f"In the first step {error}, so no rate can help. Check the data.") from None
                break
            mean = SMOOTHING * mean + (1 - SMOOTHING) * losses[-1]
            smoothed.append(mean / (1 - SMOOTHING ** (step + 1)))
            lowest = min(smoothed[SETTLING:], default=math.inf)
            # Measured from the lowest point, since a loss may be negative or fall to nearly 0.
            if smoothed[-1] - lowest > max((DIVERGED - 1) * abs(lowest), abs(smoothed[0] - lowest)):
                break
    return Sweep(rates[: len(losses)], losses, smoothed, diverged=len(losses) < steps)


def plot(found: Sweep, path: Path) -> None:
    """Draw the losses that were `found` against the learning rate, as a PNG file at `path`."""
    figure = new_figure(7, 4.5)
    axes = figure.subplots()
    axes.plot(found.rates, found.losses, color="0.8", label="each batch")
    axes.plot(found.rates, found.smoothed, color="C0", label="smoothed")
    if found.suggestion:
        axes.axvline(found.suggestion, color="C3", linestyle="--", label=f"suggested: {found.suggestion:g}")
    low, first = min(found.losses), max(found.smoothed[:SETTLING])
    span = (first - low) or 1.0
    axes.set(xscale="log", xlabel="learning rate", ylabel="loss", ylim=(low - 0.05 * span, first + 0.6 * span))
    axes.grid(alpha=0.3)
    axes.legend()
    atomic.write_image(path, render(figure))
