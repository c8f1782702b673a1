"""Take several steps before reading any loss, so that a GPU always has work queued.

From the first step that is not finite, a flag on the device holds back every update. When the losses are read, the
little that did change is put back, and that step is taken again the careful way, to be skipped or dumped as usual.
"""

import math
import time
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from runner.engine.buffers import BufferBackup, buffer_slots
from runner.engine.loading.loader import MicroBatch
from runner.engine.metrics import Metrics, Unread, read
from runner.engine.nonfinite import NonFiniteGuard
from runner.engine.optim.averaging import WeightAverage
from runner.engine.step import TrainStep

MOST_STEPS = 10  # their batches stay in the host's memory until they are known to be good
MOST_SECONDS = 1.0  # for which a signal or a timer may go unnoticed


class Strider:
    def __init__(self, train_step: TrainStep, guard: NonFiniteGuard, average: WeightAverage) -> None:
        self.train_step, self.guard, self.average = train_step, guard, average
        self.waited = 0.0
        """Seconds of the latest stride that went on waiting for data."""
        self._again: deque[list[MicroBatch]] = deque()
        self._before: list[BufferBackup] = []  # by a step's place in the stride
        self._task, self._timeline = vars(train_step.task), train_step.timeline

    def longest(self, seconds_a_step: float) -> int:
        if not self.train_step.optimizers.can_be_halted or self.guard.in_a_row or not self.average.has_begun:
            return 1
        return max(min(int(MOST_SECONDS / seconds_a_step), MOST_STEPS), 1)

    def take(self, stream: Iterator[list[MicroBatch]], first: int, count: int) -> list[Metrics]:
        """The figures of at least one step from `first` on, and of at most `count`."""
        self.waited = 0.0
        done = self._ahead(stream, first, count) if count > 1 else []
        if len(done) < count:
            step = first + len(done)
            done.append(self.guard.step(self._next(stream), step))
            self._task["progress"] = self._timeline.progress(step + 1)
            if not self.guard.in_a_row:  # a skipped step moves no moving average
                self.average.after_update()
        return done

    def _ahead(self, stream: Iterator[list[MicroBatch]], first: int, count: int) -> list[Metrics]:
        """The figures of the steps before the first that is not finite."""
        train_step, halted, updates = (
            self.train_step,
            torch.zeros((), device=self.train_step.device),
            self.average.count,
        )
        batches, unread = [], []
        for place in range(count):
            micro_batches = self._next(stream)
            unread.append(self._step(micro_batches, first + place, self._copy(place), halted))
            batches.append([micro_batch._replace(moved=None) for micro_batch in micro_batches])
        metrics = read(unread, train_step.group)
        finite = [math.isfinite(found["loss"]) and math.isfinite(found["grad_norm"]) for found in metrics]
        good = [*finite, False].index(False)
        if good < count:
            self._before[good].put_back()
            self.average.count = updates + good * (train_step.config.train.ema is not None)
            self._task["progress"] = self._timeline.progress(first + good)
            self._again.extendleft(reversed(batches[good:]))
        return [self.guard.counted(found) for found in metrics[:good]]

    def _step(self, micro_batches: list[MicroBatch], step: int, before: BufferBackup, halted: Tensor) -> Unread:
        before.take()
        try:
            unread = self.train_step.step_ahead(micro_batches, step, halted)
        except Exception as error:
            before.put_back()
            self.guard.explain(error, micro_batches, step)
            raise
        self._task["progress"] = self._timeline.progress(step + 1)
        self.average.after_update(halted)
        return unread

    def _copy(self, place: int) -> BufferBackup:
        """Of all that a step changes although it is halted."""
        if place == len(self._before):
            scaler = [(vars(self.train_step.scaler), name) for name in ("_scale", "_growth_tracker")]
            slots = [*buffer_slots(self.train_step.task), *self.average.buffer_slots()]
            self._before.append(BufferBackup(slots + (scaler if self.train_step.scaler.is_enabled() else [])))
        return self._before[place]

    def _next(self, stream: Iterator[list[MicroBatch]]) -> list[MicroBatch]:
        began = time.perf_counter()
        micro_batches = self._again.popleft() if self._again else next(stream)
        self.waited += time.perf_counter() - began
        return micro_batches
