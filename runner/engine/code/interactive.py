"""Hash classes that are defined in `__main__`, with the functions and values that they use, as they are in memory.

A notebook has no file to hash. Its cells run in any order, and a function may outlive the cell that defined it.
"""

import copyreg
import dis
import functools
import hashlib
import inspect
import linecache
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from runner.engine import seeding
from runner.engine.code import locations, tracker
from runner.store.provenance import MAIN, CodeFile

_PLAIN = (type(None), bool, int, float, complex, str, type(Ellipsis), type(NotImplemented))
_NOT_OF_THE_CODE = ("NOP", "EXTENDED_ARG")  # these come and go with the layout
_DYNAMIC = ("import_module", "__import__", "spec_from_file_location", "SourceFileLoader", "run_path", "exec")
_HEADER = "# What the run used of __main__, which has no file. This is a record, and cannot be run.\n"

_before_the_run: dict[tuple[str, str], str] = {}
"""For a global that a run changed, such as a cache: its digest before, by its name and its digest after."""


def is_interactive(cls: type) -> bool:
    """Whether `cls`, or a class that it derives from, is defined in `__main__`."""
    return any(base.__module__ == "__main__" for base in cls.__mro__)


def definitions(namespace: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each thing that a module's `namespace` defines."""
    hasher = Definitions((), namespace["__name__"])
    return {name: hasher.digest(value) for name, value in namespace.items() if not name.startswith("__")}


class Definitions:
    """The digests of these `classes` of the module `home`, and of the globals that their code uses, however deeply."""

    def __init__(self, classes: Iterable[type], home: str = "__main__") -> None:
        self.classes, self.home = tuple(classes), home
        self.digests: dict[str, str] = {}
        self.imports: set[str] = set()
        """The modules that they use."""
        self.borrowed: list[Any] = []
        """The classes, functions and modules that they hold from the user's files."""
        self._waiting: list[tuple[str, Any]] = [(cls.__name__, cls) for cls in self.classes]
        self._open: list[int] = []
        self._attributes: set[str] = set()
        self._texts: dict[str, str] = {}
        while self._waiting:
            name, value = self._waiting.pop()
            if name not in self.digests:
                self.digests[name] = self.digest(value)

    def as_file(self) -> CodeFile:
        """The digests as a Python file that imports what the classes use, with their source as comments if known."""
        submodules = {f"{module}.{name}" for module in self.imports for name in self._attributes}
        while found := (submodules & sys.modules.keys()) - self.imports:
            self.imports |= found
            submodules = {f"{module}.{name}" for module in found for name in self._attributes}
        lines = [f"{name} = {_before_the_run.get((name, now), now)!r}" for name, now in sorted(self.digests.items())]
        # A list in a comment is no part of the digest, since which modules are loaded differs between processes.
        notes = [f"# import {name}" for name in sorted(self.imports)]
        notes += [f"# uses {name}(" for name in _DYNAMIC if name in self._attributes]
        notes += [f"# | {line}" for name in sorted(self._texts) for line in [name, *self._texts[name].splitlines()]]
        return CodeFile("__main__", MAIN, _HEADER + "".join(f"{line}\n" for line in [*lines, *notes]))

    def excuse_changes(self) -> None:
        """Take what has changed since these digests for the run's own doing, so that it is no edit the next time."""
        for name, after in Definitions(self.classes).digests.items():
            if (before := self.digests.get(name, after)) != after:
                _before_the_run[name, after] = _before_the_run.get((name, before), before)

    def digest(self, value: Any) -> str:
        """A digest of `value` that is the same in another process. One that cannot be copied counts by its type."""
        depth = len(self._open)
        try:
            return self._hash(value)
        except Exception:  # it holds a file, a lock or a connection
            del self._open[depth:]
            return f"a {type(value).__qualname__}"

    def _hash(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value) if not isinstance(value, str) or len(value) < 60 else _short(repr(value))
        if id(value) in self._open:
            return f"cycle {len(self._open) - self._open.index(id(value))}"
        self._open.append(id(value))
        found = _short(repr([type(value).__name__, *self._parts(value)]))
        self._open.pop()
        return found

    def _parts(self, value: Any) -> Iterable[str]:
        if type(value) in (list, tuple):
            return map(self._hash, value)
        if type(value) in (set, frozenset):
            return sorted(map(self._hash, value))
        if type(value) in (dict, MappingProxyType):
            return [self._hash(part) for item in value.items() for part in item]
        if isinstance(value, bytes | bytearray):
            return [hashlib.sha256(value).hexdigest()]
        if isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return [str(value.dtype), str(value.shape), hashlib.sha256(data.data).hexdigest()]
        if isinstance(value, np.ndarray):
            if isinstance(value, np.memmap):  # a data set on the disk, which the task's fingerprint is for
                return [str(value.dtype), str(value.shape)]
            return [
                str(value.dtype),
                str(value.shape),
                self._hash(value.tolist() if value.dtype.hasobject else value.tobytes()),
            ]
        if isinstance(value, seeding.Generator):  # the runner seeds it, so neither its seed nor its draws matter
            return []
        if isinstance(value, ModuleType):
            if _is_users(value) and not _is_imported(value.__name__):  # it was loaded by its path
                return [repr(definitions(vars(value)))]
            self._borrow(value, value.__name__)
            return [value.__name__]
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, property):
            return map(self._hash, (value.fget, value.fset, value.fdel))
        if isinstance(value, functools.cached_property | functools.partialmethod):
            return [self._hash(getattr(value, name, None)) for name in ("func", "args", "keywords")]
        if isinstance(value, classmethod | staticmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
            return [self._hash(value.__wrapped__)]
        reduced: Any = copyreg.dispatch_table.get(type(value), lambda thing: thing.__reduce_ex__(4))(value)
        if isinstance(reduced, str):
            return [reduced]
        if any(base.__module__.startswith("albumentations.") for base in type(value).__mro__):
            reduced = [_without_last_call(part) for part in reduced]
        return [self._hash(list(part) if isinstance(part, Iterator) else part) for part in reduced]

    def _class(self, cls: type) -> Iterator[str]:
        yield cls.__qualname__
        if cls.__module__ != self.home and _is_imported(cls.__module__):
            self._borrow(cls, cls.__module__)
            yield cls.__module__.partition(".")[0]
            return
        yield from map(self._hash, cls.__bases__)
        for name, member in sorted(vars(cls).items()):
            # The first optimizer of a class wraps that class's `step`, even an inherited one.
            is_inherited = any(_unhooked(vars(base).get(name)) is _unhooked(member) for base in cls.__mro__[1:])
            is_function = isinstance(member, FunctionType | classmethod | staticmethod)
            is_cache = name.startswith("__") or name in ("_abc_impl", "_value2member_map_")
            if (is_function and not is_inherited) or not (is_function or is_cache):
                yield f"{name} {self.digest(_unhooked(member))}"
        if issubclass(cls, BaseModel):
            for name, field in cls.model_fields.items():
                yield f"{name} {self.digest(field.annotation)} {self.digest(field.default)}"

    def _function(self, function: FunctionType) -> Iterator[str]:
        home, code = function.__globals__.get("__name__", ""), function.__code__
        if home != self.home and _is_imported(home) and not self._borrow(function, home):
            yield code.co_qualname
            yield self._hash(getattr(function, "__wrapped__", None))
            return
        yield self._hash(code)
        yield from map(self.digest, [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()])
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                yield self.digest(cell.cell_contents)
        if home == self.home:
            names = set(self._globals(code))
            for hint in function.__annotations__.values() if function.__name__ == "__init__" else ():
                if isinstance(hint, str):  # a section's class
                    names |= set(re.findall(r"\w+", hint))
                else:
                    yield self.digest(hint)
            self._waiting += [
                (name, function.__globals__[name]) for name in sorted(names & function.__globals__.keys())
            ]
            # IPython keeps its cells in linecache.
            if lines := linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]:
                with suppress(SyntaxError, tokenize.TokenError):
                    self._texts[f"{code.co_qualname}:"] = "".join(inspect.getblock(lines))

    def _code(self, code: CodeType) -> Iterator[str]:
        """What the code does, without its file, line numbers or docstring."""
        bytecode = dis.Bytecode(code)
        instructions = list(bytecode)
        counts = accumulate((one.opname not in _NOT_OF_THE_CODE for one in instructions), initial=0)
        place = dict(zip([*(one.offset for one in instructions), len(code.co_code)], counts, strict=True))
        kinds = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        yield repr((code.co_argcount, code.co_kwonlyargcount, kinds, code.co_varnames))
        for one in instructions:
            if one.opcode in dis.hasconst:
                yield f"{one.opname} {self._hash(code.co_consts[one.arg or 0])}"
            elif one.opcode in dis.hasjrel:
                yield f"{one.opname} {place[one.argval]}"
            elif one.opname not in _NOT_OF_THE_CODE:
                yield f"{one.opname} {one.argval}"
        for entry in getattr(bytecode, "exception_entries", ()):
            yield repr([place.get(offset) for offset in (entry.start, entry.end, entry.target)])

    def _globals(self, code: CodeType) -> Iterator[str]:
        self._attributes |= set(code.co_names)
        module = ""
        for one in dis.get_instructions(code):
            if one.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not one.argval.startswith("__"):
                yield one.argval
            elif one.opname == "IMPORT_NAME":
                self.imports.add(module := one.argval)
            elif one.opname == "IMPORT_FROM":
                self.imports.add(f"{module}.{one.argval}")
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._globals(constant)

    def _borrow(self, value: Any, name: str) -> bool:
        """Note `value` if its module, `name`, is the user's, and say whether it is."""
        module = value if isinstance(value, ModuleType) else sys.modules.get(name)
        is_namespace = "__path__" in getattr(module, "__dict__", ()) and not locations.module_file(module)
        if is_users := _is_users(module) or is_namespace or name in tracker.replaced:
            self.imports.add(name)
            self.borrowed.append(value)
        return is_users


def outdated_parts(borrowed: Iterable[Any]) -> Iterator[str]:
    """The names of those `borrowed` classes, functions and modules that are left over from an earlier import."""
    for value in borrowed:
        if isinstance(value, ModuleType):
            if locations.module_file(value) and sys.modules.get(value.__name__) is not value:
                yield value.__name__
            continue
        is_function = isinstance(value, FunctionType)
        home = value.__globals__.get("__name__", "") if is_function else value.__module__
        name = value.__code__.co_qualname if is_function else value.__qualname__
        namespace = vars(sys.modules[home]) if home in sys.modules else {}
        if _is_outdated(value, name, home, namespace):
            yield f"{home}.{name}"


def _is_outdated(value: Any, name: str, home: str, namespace: dict[str, Any]) -> bool:
    if isinstance(value, FunctionType) and value.__globals__ is not namespace:
        return True
    if not name.isidentifier() or any(value is other for other in namespace.values()):
        return False
    if name not in namespace:
        return home in tracker.replaced
    now = namespace[name]
    if isinstance(value, type):  # even with the same text, its bases may be old, and `super(Class, self)` would fail
        return isinstance(now, type) and not issubclass(now, value)
    hasher, inner = Definitions((), home), inspect.unwrap(now) if callable(now) else now
    is_same = hasher.digest(value) in (hasher.digest(now), hasher.digest(inner))
    return isinstance(inner, FunctionType) and not is_same and not _encloses(now, value)


def _without_last_call(state: Any) -> Any:
    """A transform of albumentations keeps what it last drew in `params`, which looking at a sample changes."""
    return {name: value for name, value in state.items() if name != "params"} if type(state) is dict else state


def _is_users(module: object) -> bool:
    path = locations.module_file(module)
    return path is not None and locations.is_project_file(path)


def _is_imported(name: str) -> bool:
    """Whether a module of this name is, or once was, in `sys.modules`."""
    return name in sys.modules or name in tracker.replaced


def _encloses(wrapper: Any, function: Any) -> bool:
    return any(cell.cell_contents is function for cell in getattr(wrapper, "__closure__", None) or ())


def _unhooked(member: Any) -> Any:
    return vars(member)["__wrapped__"] if isinstance(member, FunctionType) and vars(member).get("hooked") else member


def _short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
