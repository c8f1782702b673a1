"""An experiment runner for PyTorch in which the same command is always safe to run again.

The public names are imported on first use, so that commands which only look at runs never load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.api.checking import check
    from runner.api.finding import best, runs
    from runner.api.models import evaluate, export, load, predict
    from runner.api.training import finetune, fork, resume, train
    from runner.config.section import Section, added
    from runner.data.instances import Field, Instances
    from runner.engine.callback import Callback, Event
    from runner.engine.distributed.gathering import all_gather
    from runner.engine.drawings import draws_later
    from runner.engine.graph import Graph
    from runner.engine.loading.datasets import deterministic
    from runner.engine.task import Task, Update
    from runner.errors import InputError, LockedError, RunFailedError, RunnerError
    from runner.promises.report import CheckFailedError
    from runner.store.run import Run
    from runner.tasks.centernet.heads.base import Head, Peaks
    from runner.tasks.detector import Detector

__all__ = [
    "Callback",
    "CheckFailedError",
    "Detector",
    "Event",
    "Field",
    "Graph",
    "Head",
    "InputError",
    "Instances",
    "LockedError",
    "Peaks",
    "Run",
    "RunFailedError",
    "RunnerError",
    "Section",
    "Task",
    "Update",
    "added",
    "all_gather",
    "best",
    "check",
    "deterministic",
    "draws_later",
    "evaluate",
    "export",
    "finetune",
    "fork",
    "load",
    "predict",
    "resume",
    "runs",
    "train",
]

_HOMES = {
    "Section": "runner.config.section",
    "added": "runner.config.section",
    "Callback": "runner.engine.callback",
    "Event": "runner.engine.callback",
    "Detector": "runner.tasks.detector",
    "Head": "runner.tasks.centernet.heads.base",
    "Peaks": "runner.tasks.centernet.heads.base",
    "Field": "runner.data.instances",
    "Instances": "runner.data.instances",
    "Graph": "runner.engine.graph",
    "Task": "runner.engine.task",
    "Update": "runner.engine.task",
    "all_gather": "runner.engine.distributed.gathering",
    "check": "runner.api.checking",
    "CheckFailedError": "runner.promises.report",
    "deterministic": "runner.engine.loading.datasets",
    "draws_later": "runner.engine.drawings",
    "Run": "runner.store.run",
    "best": "runner.api.finding",
    "runs": "runner.api.finding",
    "evaluate": "runner.api.models",
    "export": "runner.api.models",
    "load": "runner.api.models",
    "predict": "runner.api.models",
    "finetune": "runner.api.training",
    "fork": "runner.api.training",
    "resume": "runner.api.training",
    "train": "runner.api.training",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "runner.errors")), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
