"""From settings to a checked config, with the classes that it names."""

import dataclasses
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic.fields import FieldInfo
from torch.nn import UninitializedParameter
from torch.optim import Optimizer

from runner.config import signatures
from runner.config.merged import Config
from runner.config.paths import paths_within
from runner.config.settings import Settings
from runner.config.validation import Schema, validate, written_text
from runner.engine import importing, optimizers, seeding
from runner.engine.freezing import in_eval_mode
from runner.engine.portable import portable
from runner.engine.task import Task, defines
from runner.errors import InputError, suggest

BUILT_IN = {
    "centernet": "runner.tasks.centernet:CenterNet",
    "yolo2": "runner.tasks.yolo2:Yolo2",
    "torchvision": "runner.tasks.torchvision_detector:TorchvisionDetector",
}


@dataclass(frozen=True)
class Recipe:
    config: Config
    task_class: type[Task]
    optimizer_class: type[Optimizer]

    def describe(self) -> dict[str, Any]:
        if not defines(self.task_class, "describe"):
            return {}
        wanted = inspect.signature(self.task_class.describe).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values())
        arguments = {key: value for key, value in self._arguments(True).items() if takes_all or key in wanted}
        seeding.seed_all(self.config.train.seed, "describe")
        return dict(portable(self.task_class.describe(**arguments), f"{self.task_class.__name__}.describe"))

    def build(self, info: dict[str, Any], needs_data: bool = True) -> Task:
        """The task with its first weights, which depend on the seed alone."""
        arguments = self._arguments(needs_data)
        for name, _, default in signatures.parameters(self.task_class):
            if name == "info" and (info or default is signatures.EMPTY):
                arguments[name] = portable(info, "info")  # a copy, which the task may change
            elif name in arguments and not isinstance(default, FieldInfo) and _same(arguments[name], default):
                del arguments[name]  # a subclass that passes **kwargs on may be setting this one itself
        seeding.seed_all(self.config.train.seed, "build")
        task = self.task_class(**arguments)
        task._built_in_eval_mode = tuple(in_eval_mode(task))
        if lazy := [name for name, weight in task.named_parameters() if isinstance(weight, UninitializedParameter)]:
            raise InputError(
                f"{lazy[0]} is lazy and has no shape yet. Give its layer a size, or run it once in __init__."
            )
        return task

    def _arguments(self, strict: bool) -> dict[str, Any]:
        plain = {key: value for key, value in self.config.located("task", strict) if key not in ("name", "version")}
        return plain | {name: self.config.located(name, strict) for name in self.config.own}


def configure(settings: Settings) -> Recipe:
    settings = dict(settings)
    name = _normalise(settings, "task/name")
    if name is None:
        hint = next((f" ({settings[key].origin} has {key})" for key in settings if key.endswith("/name")), "")
        raise InputError(
            f"No task is named{hint}. Give a config with -c (`runner init` writes one), or set task/name to "
            f"{', '.join(BUILT_IN)} or file.py:Class."
        )
    task = _task_class(name, settings)
    optimizer = optimizers.find(_normalise(settings, "optim/name") or "adamw", settings)
    task_section, own = signatures.task_sections(task)
    schema = Schema(
        task_section, signatures.optimizer_section(optimizer), own, task.metric, task.mode, task.loss_weights
    )
    return Recipe(validate(settings, schema), task, optimizer)


@contextmanager
def missing_paths_explained(config: Config) -> Iterator[None]:
    """When a task trips over a path of the config that leads nowhere, name the key instead of the task's line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        for name in ("task", *config.own):
            for key, value in config.located(name):
                missing = [path for path in paths_within(value) if not path.exists()]
                if missing and (isinstance(error, OSError) or missing[0].name in str(error)):
                    raise InputError(
                        f"{name}/{key}: {missing[0]} does not exist ({type(error).__name__}: {error}). "
                        f"Give the right path with -m {name}/{key}=PATH."
                    ) from error
        if isinstance(error, FileNotFoundError | NotADirectoryError) and error.filename:
            raise InputError(f"The task cannot find {error.filename}. Check the paths in the config.") from error
        raise


def _normalise(settings: Settings, key: str) -> str | None:
    if name := written_text(settings, key):
        name = importing.normalise(name)
        settings[key] = dataclasses.replace(settings[key], value=name)
    return name or None


def _task_class(name: str, settings: Settings) -> type[Task]:
    if ":" not in name and name not in BUILT_IN:
        raise InputError(
            f"task/name = {name} ({settings['task/name'].origin}) is no built-in task. {suggest(name, BUILT_IN)} "
            "A task of your own is written file.py:Class or package.module:Class."
        )
    found = importing.import_class(BUILT_IN.get(name, name), settings["task/name"].base, "task/name")
    if not issubclass(found, Task):
        raise InputError(f"task/name = {name} is not a task. Derive the class from runner.Task.")
    if found.mode not in ("max", "min"):
        raise InputError(f"{found.__name__}.mode is {found.mode!r}. Make it 'max' or 'min'.")
    return found


def _same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)
