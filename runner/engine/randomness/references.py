"""What a Python object refers to: its items, attributes, closure and globals. No code of the object's is run."""

import functools
import gc
import logging
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from runner.engine import seeding
from runner.engine.task import Task
from runner.resources import PACKAGE

Reference = tuple[str, Any]
"""A step such as `.rng` or `[3]`, and the object that it leads to. A step is the same in every process."""

MOST_ITEMS = 20_000  # of a longer container, only so many of the first items are looked at, and the last few
LAST_ITEMS = 64

_ATOMS = str, bytes, int, float, complex, type(None), range, np.generic, np.ndarray, torch.Tensor, PurePath
_WRAPPED = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


def is_atom(kind: type) -> bool:
    """Whether objects of this `kind` lead nowhere that a sample could draw from."""
    return issubclass(kind, (*_ATOMS, logging.Logger))


def items_of(value: Any, by_position: bool) -> list[Reference]:
    """The items of `value` that are not atoms, if it is a list, a tuple, a dict or a set.

    An item whose key is not text is named `by_position`, or else not at all.
    """
    kind = type(value)
    if issubclass(kind, dict):
        if all(map(is_atom, set(map(type, _ends(dict.values(value)))))):
            return []
        return [
            (f"[{key!r}]" if type(key) is str else f"[{number if by_position else ''}]", item)
            for number, (key, item) in enumerate(_ends(dict.items(value)))
            if not is_atom(type(item))
        ]
    base = next((base for base in (list, tuple, deque, set, frozenset) if issubclass(kind, base)), None)
    if base is None:
        return []
    items = _ends(value) if kind in (list, tuple) else list(islice(base.__iter__(value), MOST_ITEMS))
    if all(map(is_atom, set(map(type, items)))):
        return []
    if base in (set, frozenset):  # their order changes from one process to the next
        return [(f"{{{_outline(item)}}}", item) for item in items if not is_atom(type(item))]
    return [(f"[{number}]", item) for number, item in enumerate(items) if not is_atom(type(item))]


def attributes_of(value: Any, packages: Collection[str], hidden: Collection[str]) -> Iterator[Reference]:
    """What `value` refers to, apart from its items.

    Methods and globals are followed only in the user's code, which includes the installed `packages`. A task's methods
    that `hidden` names are left out.
    """
    kind = type(value)
    if issubclass(kind, ModuleType):
        if _is_users(vars(value), packages):
            yield from _named(vars(value))
    elif issubclass(kind, type):
        for base in value.__mro__:
            if is_users_class(base, packages):
                left_out = hidden if issubclass(base, Task) else ()
                yield from _named({name: item for name, item in vars(base).items() if name not in left_out})
            else:
                yield from _class_generators(base)
    else:
        if kind is FunctionType:
            yield from _of_function(value, packages)
        for wrapper, names in _WRAPPED.items():
            if issubclass(kind, wrapper):
                yield from ((f".{name}", getattr(wrapper, name).__get__(value)) for name in names)
        if kind is type(_is_project_file):  # `functools.cache` shows its results in no other way
            yield from (("()", item) for item in gc.get_referents(value))
        yield from _named(own_attributes(value))
        yield "", kind


def own_attributes(value: Any) -> dict[str, Any]:
    """The attributes in the `__dict__` and the `__slots__` of `value`."""
    found: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        found |= vars(value) if type(value) is threading.local else object.__getattribute__(value, "__dict__")
    for slot in _slots(type(value)):
        with suppress(AttributeError):  # it is empty
            found[slot.__name__] = slot.__get__(value)
    return found


def names_in(code: CodeType) -> list[str]:
    """The names of the globals, attributes and imports in `code`, with those in its nested functions."""
    nested = (name for inner in code.co_consts if isinstance(inner, CodeType) for name in names_in(inner))
    return list(dict.fromkeys([*code.co_names, *nested]))


def is_users_function(function: FunctionType, packages: Collection[str]) -> bool:
    """Whether `function` is the user's: it is not installed, or it is part of one of the `packages`."""
    return _is_users(function.__globals__, packages)


def is_users_class(kind: type, packages: Collection[str]) -> bool:
    """Whether the class `kind` is the user's: it is not installed, or it is part of one of the `packages`."""
    module = sys.modules.get(kind.__module__) if isinstance(kind.__module__, str) else None
    return module is None or _is_users(vars(module), packages)


def _of_function(function: FunctionType, packages: Collection[str]) -> Iterator[Reference]:
    yield from ((".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not assigned yet
            yield f".{name}", cell.cell_contents
    if not is_users_function(function, packages):
        return
    names, package = names_in(function.__code__), function.__globals__.get("__package__")
    imported = (sys.modules.get(full) for name in names for full in (name, f"{package}.{name}"))
    modules = [module for module in imported if isinstance(module, ModuleType) and _is_users(vars(module), packages)]
    # Of a module, only what the function names counts, as in `helpers.rng`.
    spaces = [function.__globals__, *map(vars, modules)]
    for space in spaces:
        for name in filter(space.__contains__, names):
            if not issubclass(type(item := space[name]), ModuleType):
                yield f".{name}", item
            elif _is_users(vars(item), packages) and not any(vars(item) is known for known in spaces):
                spaces.append(vars(item))


def _is_users(module: dict[str, Any], packages: Collection[str]) -> bool:
    top = str(module.get("__name__")).partition(".")[0]
    if top in packages or top == "__main__":
        return True
    file = module.get("__file__")
    if isinstance(file, str):
        return _is_project_file(file)
    return top not in sys.stdlib_module_names and (top == module.get("__name__") or top not in ("torch", "numpy"))


@functools.cache
def _is_project_file(file: str) -> bool:
    path = Path(file)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or path.is_relative_to(sysconfig.get_path("stdlib")) or path.is_relative_to(PACKAGE))


def _slots(kind: type) -> list[MemberDescriptorType]:
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [slot for base in classes for slot in vars(base).values() if isinstance(slot, MemberDescriptorType)]


def _class_generators(kind: type) -> list[Reference]:
    """Of a library's class, only the generators among its attributes count, such as MONAI's `Randomizable.R`."""
    kinds = set(map(type, vars(kind).values()))
    wanted = {one for one in kinds if issubclass(one, seeding.Generator)}
    return [(f".{name}", item) for name, item in vars(kind).items() if type(item) in wanted] if wanted else []


def _named(attributes: dict[str, Any]) -> list[Reference]:
    skipped = "__builtins__", "__spec__", "__loader__", "__annotations__"
    return [(f".{name}", item) for name, item in attributes.items() if not is_atom(type(item)) and name not in skipped]


def _ends(items: Any) -> list[Any]:
    last: Iterable[Any] = islice(reversed(items), min(max(len(items) - MOST_ITEMS, 0), LAST_ITEMS))
    return [*islice(items, MOST_ITEMS), *last]


def _outline(value: Any) -> str:
    """Tell a set's member from the others by its name and its settings."""
    settings = [item for item in own_attributes(value).values() if type(item) in (str, int, float, bool)]
    return " ".join(map(str, [value.__name__ if type(value) is FunctionType else type(value).__name__, *settings]))
