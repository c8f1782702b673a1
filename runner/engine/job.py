"""What the process that holds the lock hands to each rank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.intervals import Interval
from runner.config.merged import Config
from runner.config.settings import Settings
from runner.engine import seeding
from runner.engine.devices import Placement, cache_bytes
from runner.engine.loading.datasets import Split, open_split
from runner.engine.resolve import ResolvedConfig
from runner.engine.task import Task, defines
from runner.errors import InputError
from runner.logs import Logging
from runner.store.directory import RunDirectory
from runner.store.record import Record


@dataclass(frozen=True)
class Job:
    settings: Settings
    directory: RunDirectory
    record: Record
    info: dict[str, Any]
    checkpoint: Path | None
    placement: Placement
    until: Interval | None
    logging: Logging
    profile: bool = False


@dataclass(frozen=True)
class TaskAndData:
    """A built task and its data."""

    resolved: ResolvedConfig
    task: Task
    train: Split
    val: Split | None

    @property
    def config(self) -> Config:
        """The merged config."""
        return self.resolved.config

    @classmethod
    def of(cls, resolved: ResolvedConfig, info: dict[str, Any]) -> "TaskAndData":
        task_class, name = resolved.task_class, resolved.task_class.__name__
        for method in ("dataset", "forward", *(["predict"] if defines(task_class, "score") else [])):
            if not defines(task_class, method):
                raise InputError(f"The task {name} has no {method} method. Add one; see runner.Task.")
        task, seed = resolved.build(info), resolved.config.train.seed
        task.cache_bytes = cache_bytes(resolved.config.system)
        if (train := open_split(task, "train", seed)) is None:
            raise InputError(f"{name}.dataset('train') returned None. Return the training set.")
        return cls(resolved, task, train, open_split(task, "val", seed))

    def load_pretrained(self) -> None:
        seeding.seed_all(self.resolved.config.train.seed, "pretrained")
        self.task.load_pretrained()
