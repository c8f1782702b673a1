"""Settings as Python gives them: files, dicts, and classes in place of their import paths."""

import logging
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any

from runner.config.keys import names_code
from runner.config.layers import Modifications, default_files, read_dict, read_layers
from runner.config.settings import Setting, Settings, overlay
from runner.engine.code import interactive, locations
from runner.engine.optim.optimizers import TORCH_OPTIMIZERS
from runner.engine.resolve import BUILT_IN
from runner.engine.task import Task
from runner.errors import InputError

log = logging.getLogger(__name__)

Layer = str | Path | Mapping[str, Any] | type[Task]
"""A config file, a dict of settings, or a task class, which stands for its `task/name`."""


def read_settings(layers: Iterable[Layer], modify: Modifications, task: type[Task] | str | None = None) -> Settings:
    """Merge the `layers`, then the name of the `task`, then `modify`. Later ones win."""
    named = {} if task is None else read_dict({"task/name": task}, "task")
    merged = overlay(*map(_read, layers), named, read_layers((), modify))
    return {key: _named(key, setting) if names_code(key) else setting for key, setting in merged.items()}


def holds_config(layers: Iterable[Layer]) -> bool:
    """Whether any of the `layers` is a file or a dict. If none is, ./config.ini may be read."""
    return not all(isinstance(layer, type) for layer in layers)


def with_default_file(layers: Sequence[Layer]) -> Sequence[Layer]:
    """The `layers`, over ./config.ini if that exists and they hold no config."""
    return layers if holds_config(layers) else (*default_files(), *layers)


def _read(layer: Layer) -> Settings:
    if isinstance(layer, str | os.PathLike):
        return read_layers([layer])
    if isinstance(layer, Mapping):
        return read_dict(layer, "the dict")
    if isinstance(layer, type | Task):
        return {"task/name": Setting(layer, "the class")}
    raise InputError(f"A {type(layer).__name__} is no config. Give a file's path, a dict of settings or a Task class.")


def _named(key: str, setting: Setting) -> Setting:
    """`setting`, with a class replaced by the name that a config file would give it. Only names reach a run."""
    cls = setting.value
    if isinstance(cls, list | tuple) and any(isinstance(item, type) for item in cls):
        items = [_named(key, replace(setting, value=item)) for item in cls]
        bases = {item.base for item, given in zip(items, cls, strict=True) if isinstance(given, type)}
        if len(bases) > 1:
            raise InputError(f"The classes of {key} are from several folders. Give them as file.py:Class.")
        return replace(setting, value=[item.value for item in items], base=bases.pop())
    if isinstance(cls, str | os.PathLike | list | tuple | dict | int | None):  # validation judges these
        return setting
    if not isinstance(cls, type):
        raise InputError(
            f"{key} ({setting.origin}) is a {type(cls).__name__} object. Give the class itself, and its arguments as "
            "settings, so that the run's id holds them."
        )
    if name := next((name for name, known in TORCH_OPTIMIZERS.items() if known is cls), None):
        return replace(setting, value=name)
    if name := next((name for name, path in BUILT_IN.items() if _loaded(path) is cls), None):
        return replace(setting, value=name)
    namespace = _namespace(cls)
    name, file = _name_in(namespace, cls), namespace.get("__file__")
    _refuse_patches(cls)
    module = cls.__module__
    if module == "__main__" or not file or not locations.is_project_file(path := Path(file).absolute()):
        return replace(setting, value=f"{module}:{name}")
    _warn_if_outdated(cls, name, path)
    # The folder is remembered and not hashed, so the id is the same from any working directory.
    depth = module.count(".") + (path.name == "__init__.py")
    is_file = depth == 0 and not locations.is_installed(path)
    return replace(setting, value=f"{path.name if is_file else module}:{name}", base=path.parents[depth])


def _loaded(reference: str) -> object:
    module, _, name = reference.partition(":")
    return getattr(sys.modules.get(module), name, None)


def _methods(cls: type) -> dict[str, FunctionType]:
    members = {name: getattr(member, "__func__", member) for name, member in vars(cls).items()}
    return {name: member for name, member in members.items() if isinstance(member, FunctionType)}


def _namespace(cls: type) -> Mapping[str, Any]:
    """The globals among which `cls` was defined. The module of that name may have been replaced since."""
    if cls.__module__ != "__main__":
        for method in _methods(cls).values():
            if method.__globals__.get("__name__") == cls.__module__:
                return method.__globals__
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def _name_in(namespace: Mapping[str, Any], cls: type) -> str:
    """The name under which a run will find `cls` again, and not another class that is called the same."""
    name, home = cls.__name__, cls.__module__
    if namespace.get(name) is cls:
        return name
    if cls.__qualname__ != name:
        if aliases := [alias for alias, value in namespace.items() if value is cls and not alias.startswith("_")]:
            return aliases[0]
        raise InputError(
            f"{cls.__qualname__} is defined inside a function or a class, where a run could not find it again. Define "
            "it at the top level of a cell or a file, and make what varies an argument of its constructor."
        )
    found = namespace.get(name)
    if home != "__main__" and isinstance(found, type) and not issubclass(cls, found):  # its file was imported anew
        is_written_there = any(method.__code__.co_qualname.startswith(f"{name}.") for method in _methods(cls).values())
        if is_written_there or _digest(found) == _digest(cls):
            return name
    raise InputError(
        f"This {name} is not the class that {home} holds under that name now, so a run could not find it again. "
        f"Give the current {name}, or run its definition or its import again."
    )


def _refuse_patches(cls: type) -> None:
    """A run records the file of a class, so it would not know of a method that a cell has put in its place."""
    for base in (base for base in cls.__mro__ if base.__module__ != "__main__"):
        for name, method in _methods(base).items():
            if method.__globals__.get("__name__") == "__main__":
                raise InputError(
                    f"{base.__name__}.{name} was set from outside its file, so a run could not record it. "
                    f"Override it in a subclass of {base.__name__} instead."
                )


def _warn_if_outdated(cls: type, name: str, path: Path) -> None:
    current = _loaded(f"{cls.__module__}:{name}")
    if isinstance(current, type) and current is not cls and _digest(current) != _digest(cls):
        log.warning("This %s is from an earlier import. The run uses the class as %s has it now.", name, path)


def _digest(cls: type) -> str:
    return interactive.Definitions((), cls.__module__).digest(cls)
