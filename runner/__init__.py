"""An experiment runner for PyTorch in which the same command is always safe to run again.

The public names are imported on first use, so that commands which only look at runs never load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.api import load, train
    from runner.config.section import Section, added
    from runner.engine.callback import Callback, Event
    from runner.engine.loading.datasets import deterministic
    from runner.engine.task import Graph, Task
    from runner.errors import InputError, LockedError, RunFailedError, RunnerError

__all__ = [
    "Callback",
    "Event",
    "Graph",
    "InputError",
    "LockedError",
    "RunFailedError",
    "RunnerError",
    "Section",
    "Task",
    "added",
    "deterministic",
    "load",
    "train",
]

_HOMES = {
    "Section": "runner.config.section",
    "added": "runner.config.section",
    "Callback": "runner.engine.callback",
    "Event": "runner.engine.callback",
    "Graph": "runner.engine.task",
    "Task": "runner.engine.task",
    "deterministic": "runner.engine.loading.datasets",
    "load": "runner.api",
    "train": "runner.api",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "runner.errors")), name)
