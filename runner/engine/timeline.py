"""A run's length in steps and epochs, and when recurring things are due."""

import math
from dataclasses import dataclass

from runner.config.intervals import Interval
from runner.config.standard import TrainSection
from runner.engine.task import Progress
from runner.errors import InputError


@dataclass(frozen=True)
class Timeline:
    """Converts between steps, epochs and samples, for one config and one training set."""

    train: TrainSection
    samples: int
    """The size of the training set."""
    steps_per_epoch: int
    total_steps: int

    @classmethod
    def of(cls, train: TrainSection, samples: int) -> "Timeline":
        """The timeline of the `train` section on a training set of this many `samples`."""
        per_epoch = samples // train.batch_size if train.drop_last else math.ceil(samples / train.batch_size)
        if not per_epoch:
            raise InputError(f"train/drop_last leaves no batch of the {samples} samples. Lower train/batch_size.")
        return cls(train, samples, per_epoch, train.steps or per_epoch * (train.epochs or 0))

    def progress(self, step: int) -> Progress:
        """How much of the run is done after `step` steps."""
        return Progress(step, step // self.steps_per_epoch, min(step / self.total_steps, 1.0))

    def steps(self, interval: Interval) -> int:
        """The length of `interval` in steps. It is 0 for one that is off or counts time."""
        return interval.in_steps(self.steps_per_epoch)

    def batch_size(self, step: int) -> int:
        """The size of the global batch that follows `step` finished steps. An epoch's last may be short."""
        return min(self.train.batch_size, self.samples - step % self.steps_per_epoch * self.train.batch_size)


class Trigger:
    """Says when something that recurs at `interval` is due in the `timeline`. With `at_the_end`, the last step is due
    too.
    """

    def __init__(self, interval: Interval, timeline: Timeline, at_the_end: bool) -> None:
        self._steps = timeline.steps(interval)
        self._seconds = self._next = interval.amount if interval.unit == "second" else math.inf
        self._end = timeline.total_steps if at_the_end else -1

    def is_due(self, step: int, seconds: float) -> bool:
        """Whether it is due after `step` steps in all and `seconds` of this launch. For a time interval, a yes restarts
        the clock.
        """
        if seconds >= self._next:
            self._next = seconds + self._seconds
            return True
        return step == self._end or (self._steps > 0 and step % self._steps == 0)
