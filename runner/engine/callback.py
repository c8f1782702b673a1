"""The contract of a user's observers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.engine.task import Progress, Task
from runner.store.run import Run


@dataclass(frozen=True)
class Event:
    run: Run
    """As of its latest checkpoint."""
    task: Task
    progress: Progress
    metrics: Mapping[str, float]
    """The step's `train/…` figures, or the evaluation's `val/…` scores."""


class Callback:
    """An observer. It runs on rank 0 only, and is no part of the run's id, so it must not change the weights."""

    every: str = "1 step"
    """How often `after_step` is called."""

    def after_step(self, event: Event) -> None:
        """At each `every` interval."""

    def after_epoch(self, event: Event) -> None:
        """After the last step of each epoch."""

    def after_eval(self, event: Event) -> None:
        """After each evaluation, while the task holds the weights that were scored."""

    def state_dict(self) -> dict[str, Any]:
        """Saved in each checkpoint: tensors, numbers, text, lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On resume."""
