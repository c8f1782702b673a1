"""From settings to a validated config, with the classes that it names imported."""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo
from torch.nn import UninitializedParameter
from torch.optim import Optimizer

from runner.config import signatures, standard
from runner.config.adapt import AdaptSection
from runner.config.intervals import Interval
from runner.config.keys import NamesCode, NamesParts
from runner.config.merged import Config
from runner.config.paths import paths_within
from runner.config.schedules import ScheduleSection
from runner.config.section import Section
from runner.config.settings import Settings
from runner.config.validation import Schema, effective, schedule_section, typed_section, validate, written_text
from runner.engine import seeding
from runner.engine.callback import Callback
from runner.engine.code import importer
from runner.engine.code.run_code import RunCode
from runner.engine.optim import optimizers
from runner.engine.optim.freezing import first_layers, modules_in_eval_mode
from runner.engine.serialization import to_serializable
from runner.engine.task import Task, defines, score_mode
from runner.errors import InputError, suggest
from runner.store.directory import RunDirectory
from runner.store.provenance import CodeFile, sources

BUILT_IN = {
    "centernet": "runner.tasks.centernet:CenterNet",
    "yolo2": "runner.tasks.yolo2:Yolo2",
    "torchvision": "runner.tasks.torchvision_detector:TorchvisionDetector",
    "huggingface": "runner.tasks.huggingface:HuggingFaceDetector",
    "classify": "runner.tasks.classify:Classify",
    "siamese": "runner.tasks.siamese:Siamese",
    "keypoints": "runner.tasks.keypoints:Keypoints",
}
"""The import path of each built-in task, by its `task/name`."""


@dataclass(frozen=True)
class ResolvedConfig:
    """A validated config, with the task, optimizer and callback classes that it names."""

    config: Config
    task_class: type[Task]
    optimizer_classes: Mapping[str, type[Optimizer]]
    """By section: `optim`, and each `optim.GROUP`."""
    callback_classes: Mapping[str, type[Callback]]
    """By their label under `[callbacks]`."""
    code: RunCode
    """The user's code behind those classes."""
    imported: Mapping[str, Mapping[str, object]] = dataclasses.field(default_factory=dict)
    """What the keys that are marked `NamesCode` or `NamesParts` name, by section and key."""
    schedule_classes: Mapping[str, type] = dataclasses.field(default_factory=dict)
    """The user's own schedules, by section."""

    def describe(self) -> dict[str, Any]:
        """Call the task's `describe` with the arguments that it asks for, and return the result as it is saved."""
        if not defines(self.task_class, "describe"):
            return {}
        wanted = inspect.signature(self.task_class.describe).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values())
        arguments = {key: value for key, value in self._arguments(True).items() if takes_all or key in wanted}
        seeding.seed_all(self.config.train.seed, "describe")
        return dict(to_serializable(self.task_class.describe(**arguments), f"{self.task_class.__name__}.describe"))

    def build(self, info: dict[str, Any], needs_data: bool = True) -> Task:
        """Construct the task with its `info`. Its first weights depend on the seed alone.

        Without `needs_data`, a path in the config need not lead anywhere on this machine.
        """
        arguments = self._arguments(needs_data)
        for name, _, default in signatures.parameters(self.task_class):
            if name == "info" and (info or default is signatures.EMPTY):
                arguments[name] = to_serializable(info, "info")  # a copy, which the task may change
            elif name in arguments and not isinstance(default, FieldInfo) and _same(arguments[name], default):
                del arguments[name]  # a subclass that passes **kwargs on may be setting this one itself
        seeding.seed_all(self.config.train.seed, "build")
        with self.code.building():
            task = self.task_class(**arguments)
        task._holds_imported_code = bool(self.imported)
        task._built_in_eval_mode = tuple(modules_in_eval_mode(task))
        task._frozen_layers = first_layers(task, self.config.train.freeze_layers)
        if lazy := [name for name, weight in task.named_parameters() if isinstance(weight, UninitializedParameter)]:
            raise InputError(
                f"{lazy[0]} is lazy and has no shape yet. Give its layer a size, or run it once in __init__."
            )
        return task

    def build_callbacks(self) -> dict[str, tuple[Callback, Interval]]:
        """Construct the callbacks. Returns each by its label, with the interval of its `after_step`."""
        built = {}
        for label, cls in self.callback_classes.items():
            arguments = dict(self.config.located(f"callbacks.{label}"))
            every, callback = arguments.pop("every"), cls(**arguments)
            try:
                built[label] = callback, Interval.parse(callback.every) if every is None else every
            except ValueError as error:
                raise InputError(f"callbacks/{label}: {cls.__name__}.every is {callback.every!r}: {error}.") from None
            to_serializable(callback.state_dict(), f"The state of callbacks/{label}")
        return built

    def task_files(self, earlier: set[str], run: RunDirectory | None = None) -> list[CodeFile]:
        """The user's code behind the task and the optimizers, with the project's modules that it imports, however late.

        `earlier` names the modules that were loaded before the task's. What the `run` has imported before counts too.
        """
        return self.code.files(list(sources(run).values()) if run else [], sys.modules.keys() - earlier)

    def project_files(self) -> list[CodeFile]:
        """All of the project's code that the run may import, for its callbacks too."""
        return self.code.with_callbacks()

    def _arguments(self, strict: bool) -> dict[str, Any]:
        plain = {key: value for key, value in self.config.located("task", strict) if key not in ("name", "version")}
        sections = {name: self.config.located(name, strict) for name in self.config.task_sections}
        return plain | sections | {name: sections[name].model_copy(update=new) for name, new in self.imported.items()}


def resolve_config(settings: Settings, training: bool = True) -> ResolvedConfig:
    """Import the classes that `settings` name, and validate the settings against their signatures.

    What the task's own sections name, such as a transform, is imported only for `training`.
    """
    settings = dict(settings)
    name = _normalise(settings, "task/name")
    if name is None:
        hint = next((f" ({settings[key].origin} has {key})" for key in settings if key.endswith("/name")), "")
        raise InputError(
            f"No task is named{hint}. Give a config with -c (`runner init` writes one), or set task/name to "
            f"{', '.join(BUILT_IN)} or file.py:Class."
        )
    importer.begin()
    task, by_section = _task_class(name, settings), _optimizer_classes(settings)
    task_section, own = signatures.task_sections(task)
    imported = _named_code(own, settings) if training else {}
    parts = _named_parts(own, settings, imported)
    schedule_sections, own_schedules = _schedule_classes(settings)
    code = RunCode([task, *parts, *by_section.values(), *own_schedules.values()])
    callbacks = _callback_classes(settings)
    code.note_callbacks()
    named: dict[str, Any] = {
        section: signatures.optimizer_section(
            cls, standard.OptimSection if section == "optim" else standard.GroupSection
        )
        for section, cls in by_section.items()
    }
    named |= {f"callbacks.{label}": signatures.callback_section(cls) for label, cls in callbacks.items()}
    named |= {"callbacks": signatures.labels_section(callbacks)} if callbacks else {}
    schedule = schedule_sections.pop("schedule")
    named |= schedule_sections
    named |= {"adapt": AdaptSection} if "adapt/stream" in settings and "adapt" not in own else {}
    metric, weights = _defaults(task, own, settings, imported)
    mode = functools.partial(score_mode, task)
    schema = Schema(task_section, named.pop("optim"), own, named, metric, mode, weights, schedule)
    return ResolvedConfig(validate(settings, schema), task, by_section, callbacks, code, imported, own_schedules)


def _marked(sections: Mapping[str, type[Section]], marker: type, settings: Settings) -> Iterator[tuple[str, str, Path]]:
    """The section and the name of each key that has this `marker`, and the folder that its relative paths start at."""
    for section, cls in sections.items():
        for name in (name for name, field in cls.model_fields.items() if marker in field.metadata):
            setting = settings.get(f"{section}/{name}")
            yield section, name, setting.base if setting else Path.cwd()


def _named_code(sections: Mapping[str, type[Section]], settings: Settings) -> dict[str, dict[str, object]]:
    imported: dict[str, dict[str, object]] = {}
    for section, name, base in _marked(sections, NamesCode, settings):
        key, default = f"{section}/{name}", sections[section].model_fields[name].default
        if (reference := _normalise(settings, key) or default) and reference not in ("none", "null"):
            imported.setdefault(section, {})[name] = importer.import_callable(reference, base, key)
    return imported


def _named_parts(
    sections: Mapping[str, type[Section]], settings: Settings, imported: dict[str, dict[str, object]]
) -> list[type]:
    """Import the user's classes that the keys marked `NamesParts` list, and add those lists to `imported`."""
    classes: list[type] = []
    for section, name, base in _marked(sections, NamesParts, settings):
        key, typed = f"{section}/{name}", typed_section(section, sections[section], effective(settings))
        listed = list(map(importer.normalise, getattr(typed, name)))
        if listed and key in settings:
            settings[key] = dataclasses.replace(settings[key], value=listed)
        if own := {item: importer.import_class(item, base, key) for item in listed if ":" in item}:
            imported.setdefault(section, {})[name] = tuple(own.get(item, item) for item in listed)
            classes += own.values()
    return classes


def _defaults(
    task: type[Task], sections: Mapping[str, type[Section]], settings: Settings, imported: Mapping[str, Any]
) -> tuple[str, Mapping[str, float | str]]:
    """The task's default metric and loss weights."""
    if not defines(task, "configure_defaults"):
        return task.metric, task.loss_weights
    typed = {}
    for name, cls in sections.items():
        with suppress(InputError):  # validation reports it, after any misspelt key that may be its cause
            typed[name] = typed_section(name, cls, effective(settings)).model_copy(update=imported.get(name))
    found = task.configure_defaults(typed) if typed.keys() == sections.keys() else {}
    weights = {key.removeprefix("loss/"): value for key, value in found.items() if key.startswith("loss/")}
    return str(found.get("eval/metric", task.metric)), {**task.loss_weights, **weights}


def _optimizer_classes(settings: Settings) -> dict[str, type[Optimizer]]:
    main = optimizers.find_optimizer(_normalise(settings, "optim/name") or "adamw", "optim/name", settings)
    classes = {"optim": main}
    for section in (f"optim.{group}" for group in _groups(settings, "optim", "schedule")):
        name = _normalise(settings, f"{section}/name")
        classes[section] = optimizers.find_optimizer(name, f"{section}/name", settings) if name else main
    return classes


def _schedule_classes(settings: Settings) -> tuple[dict[str, type[ScheduleSection]], dict[str, type]]:
    """The class of each section that sets a schedule, and the user's classes that some of them name."""
    sections, own = {}, {}
    for section in ("schedule", *(f"schedule.{group}" for group in _groups(settings, "schedule"))):
        key = f"{section}/name"
        if ":" not in (written_text(settings, key) or ""):
            sections[section] = schedule_section(settings, section)
            continue
        own[section] = importer.import_class(name := _normalise(settings, key) or "", settings[key].base, key)
        if not callable(getattr(own[section], "factor", None)):
            raise InputError(
                f"{key} = {name} is not a schedule. That is a class whose method factor(step) returns what the "
                "learning rate is multiplied by."
            )
        sections[section] = signatures.schedule_section(own[section])
    return sections, own


def _groups(settings: Settings, *kinds: str) -> list[str]:
    """The names of the parameter groups that have a section of one of these `kinds`, as in `optim.GROUP`."""
    sections = {key.partition("/")[0].partition(".") for key in effective(settings)}
    return sorted({group for kind, _, group in sections if group and kind in kinds})


def _callback_classes(settings: Settings) -> dict[str, type[Callback]]:
    classes = {}
    for key in [key for key in effective(settings) if key.startswith("callbacks/")]:
        label, reference = key.partition("/")[2], written_text(settings, key) or ""
        if ":" not in reference or not re.fullmatch(r"[a-z][\w-]*", label):
            raise InputError(f"{key} = {reference} ({settings[key].origin}): write callbacks/LABEL = file.py:Class.")
        found = importer.import_class(reference, settings[key].base, key)
        if not issubclass(found, Callback):
            raise InputError(f"{key} = {reference} is not a callback. Derive the class from runner.Callback.")
        classes[label] = found
    # The options of a callback that a later layer removed go with it.
    for key in [key for key in settings if key.startswith("callbacks.")]:
        owner = settings.get(key.partition("/")[0].replace(".", "/", 1))
        if owner and owner.removes:
            del settings[key]
    return classes


@contextmanager
def missing_paths_explained(config: Config) -> Iterator[None]:
    """If the block trips over a path of `config` that leads nowhere, name that key instead of the task's line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        for name in ("task", *config.task_sections):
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
        name = importer.normalise(name)
        settings[key] = dataclasses.replace(settings[key], value=name)
    return name or None


def _task_class(name: str, settings: Settings) -> type[Task]:
    if ":" not in name and name not in BUILT_IN:
        raise InputError(
            f"task/name = {name} ({settings['task/name'].origin}) is no built-in task. {suggest(name, BUILT_IN)} "
            "A task of your own is written file.py:Class or package.module:Class."
        )
    found = importer.import_class(BUILT_IN.get(name, name), settings["task/name"].base, "task/name")
    if not issubclass(found, Task):
        raise InputError(f"task/name = {name} is not a task. Derive the class from runner.Task.")
    if found.mode not in ("max", "min"):
        raise InputError(f"{found.__name__}.mode is {found.mode!r}. Make it 'max' or 'min'.")
    return found


def _same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)
