"""The contract of a user's callbacks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.engine.task import Progress, Task
from runner.store.run import Run


@dataclass(frozen=True)
class Event:
    """What a callback is told when it is called."""

    run: Run
    """The run, as of its latest checkpoint."""
    task: Task
    """The task that is being trained."""
    progress: Progress
    """How much of the run is done."""
    metrics: Mapping[str, float]
    """The step's `train/…` metrics, or the evaluation's `val/…` scores."""


class Callback:
    """Code of your own that observes a run. Subclass it, and name the class under `[callbacks]`.

    It runs on rank 0 only, and is no part of the run's id, so it must not change the weights.
    """

    every: str = "1 step"
    """The interval at which `after_step` is called, such as `100 steps` or `5 min`."""

    def after_step(self, event: Event) -> None:
        """Called at each `every` interval. The `event` holds the latest step's metrics."""

    def after_epoch(self, event: Event) -> None:
        """Called after the last step of each epoch. The `event` holds that step's metrics."""

    def after_eval(self, event: Event) -> None:
        """Called after each evaluation. The `event` holds the scores, and its task the weights that were scored."""

    def state_dict(self) -> dict[str, Any]:
        """Return what to save in each checkpoint: tensors, numbers, text, lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back the `state` that `state_dict` gave, when the run resumes."""
