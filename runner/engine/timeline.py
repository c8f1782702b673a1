"""A run's length, and which samples each step takes: all of it a function of the step, so that resuming is a seek."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from runner.config.intervals import Interval
from runner.config.standard import TrainSection
from runner.engine import seeding
from runner.engine.task import Progress
from runner.errors import InputError


@dataclass(frozen=True)
class Timeline:
    train: TrainSection
    samples: int
    steps_per_epoch: int
    total_steps: int

    @classmethod
    def of(cls, train: TrainSection, samples: int) -> "Timeline":
        per_epoch = samples // train.batch_size if train.drop_last else math.ceil(samples / train.batch_size)
        if not per_epoch:
            raise InputError(f"train/drop_last leaves no batch of the {samples} samples. Lower train/batch_size.")
        return cls(train, samples, per_epoch, train.steps or per_epoch * (train.epochs or 0))

    def progress(self, step: int) -> Progress:
        return Progress(step, step // self.steps_per_epoch, min(step / self.total_steps, 1.0))

    def steps(self, interval: Interval) -> int:
        return interval.in_steps(self.steps_per_epoch)

    def batch_size(self, step: int) -> int:
        return min(self.train.batch_size, self.samples - step % self.steps_per_epoch * self.train.batch_size)

    def batches(self, first_step: int) -> Iterator[tuple[int, int, list[int]]]:
        """The step, the epoch and the sample indices of each global batch from there on."""
        size, order = self.train.batch_size, None
        for step in range(first_step, self.total_steps):
            epoch, position = divmod(step, self.steps_per_epoch)
            if order is None or position == 0:
                generator = torch.Generator().manual_seed(seeding.derive(self.train.seed, "order", epoch)[0])
                order = torch.randperm(self.samples, generator=generator).numpy()
            yield step, epoch, order[position * size : (position + 1) * size].tolist()


class Trigger:
    """Says when something that recurs is due."""

    def __init__(self, interval: Interval, timeline: Timeline, at_the_end: bool) -> None:
        self._steps = timeline.steps(interval)
        self._seconds = self._next = interval.amount if interval.unit == "second" else math.inf
        self._end = timeline.total_steps if at_the_end else -1

    def next_due(self, step: int) -> float:
        """The first step after this one at which it is due whatever the clock says."""
        again = (step // self._steps + 1) * self._steps if self._steps else math.inf
        return min(again, self._end if self._end > step else math.inf)

    def is_due(self, step: int, seconds: float) -> bool:
        """After `step` steps in all, and `seconds` of this launch."""
        if seconds >= self._next:
            self._next = seconds + self._seconds
            return True
        return step == self._end or (self._steps > 0 and step % self._steps == 0)
