"""Call the config's callbacks, each at its own interval, and keep their state."""

import math
from collections.abc import Mapping
from typing import Any

from runner.engine.callback import Callback, Event
from runner.engine.job import Job
from runner.engine.resolve import ResolvedConfig
from runner.engine.serialization import to_serializable
from runner.engine.task import Task
from runner.engine.timeline import Timeline, Trigger
from runner.store.run import Run


class Callbacks:
    def __init__(self, job: Job, resolved: ResolvedConfig, task: Task, timeline: Timeline) -> None:
        self.job, self.task, self.timeline = job, task, timeline
        built = resolved.build_callbacks()
        self._callbacks: dict[str, Callback] = {label: callback for label, (callback, _) in built.items()}
        self._alarms = {label: Trigger(every, timeline, at_the_end=False) for label, (_, every) in built.items()}

    def next_due(self, step: int) -> float:
        epoch = self.timeline.steps_per_epoch
        steps = [(step // epoch + 1) * epoch, *(alarm.next_due(step) for alarm in self._alarms.values())]
        return min(steps) if self._callbacks else math.inf

    def after_step(self, seconds: float, metrics: Mapping[str, float]) -> bool:
        """Returns whether any was called."""
        if not self._callbacks:
            return False
        step = self.task.progress.step
        calls = [
            self._callbacks[label].after_step for label, alarm in self._alarms.items() if alarm.is_due(step, seconds)
        ]
        if step % self.timeline.steps_per_epoch == 0:
            calls += [callback.after_epoch for callback in self._callbacks.values()]
        for call in calls:
            call(self._event("train", metrics))
        return bool(calls)

    def after_eval(self, scores: Mapping[str, float]) -> None:
        for callback in self._callbacks.values():
            callback.after_eval(self._event("val", scores))

    def state_dict(self) -> dict[str, Any]:
        states = {
            label: to_serializable(c.state_dict(), f"The state of callbacks/{label}")
            for label, c in self._callbacks.items()
        }
        return {"callbacks": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A callback that joins a run later starts afresh."""
        for label, own in state.get("callbacks", {}).items():
            if label in self._callbacks:
                self._callbacks[label].load_state_dict(own)

    def _event(self, prefix: str, metrics: Mapping[str, float]) -> Event:
        directory = self.job.directory
        run = Run.of(directory, self.job.record, directory.delivery().get("run_id"))
        return Event(run, self.task, self.task.progress, {f"{prefix}/{name}": value for name, value in metrics.items()})
