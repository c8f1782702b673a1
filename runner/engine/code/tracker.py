"""Note the text of each of the user's files as Python runs it, and whose import that was.

Hashing a file afterwards would not do: it may have been edited since, and Python's cached bytecode misses an edit that
keeps the file's size within one second.
"""

import inspect
import itertools
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from runner.engine.code import locations, snapshot
from runner.engine.code.digest import digest
from runner.errors import InputError
from runner.resources import PACKAGE
from runner.store.provenance import MAIN, CodeFile, decode

LOADS_BY_PATH = re.compile(r"spec_from_file_location|SourceFileLoader|run_path|load_source|\bexec\(")
"""Matches source that may run a file without importing it by name."""


@dataclass(frozen=True)
class Caller:
    """Who had a file run."""

    path: Path | None = None
    """The nearest file of the user's on the stack. None for the runner itself, and for a line typed in a notebook."""
    by_runner: bool = False
    """Whether it happened inside a call of the runner."""
    by_library: bool = False
    """Whether a library stands between that file and the import."""
    while_importing: bool = False
    """Whether that file was itself being imported, so that no setting can have had a say."""


@dataclass
class Execution:
    """One run of a `file` of the user's, as the `module` that it filled, if any."""

    file: CodeFile
    module: ModuleType | None
    caller: Caller = Caller()
    started: int = field(default_factory=lambda: next(clock))
    folders: list[tuple[str, bool]] = field(default_factory=list)
    """What it added to `sys.path`, and whether at the front."""


clock: Iterator[int] = itertools.count(1)
last_gathered = 0
"""The `clock` when the files of a run were last gathered to be hashed."""
executed: dict[str, Execution] = {}
"""The latest run of each file, by `CodeFile.key`."""
replaced: dict[str, int] = {}
"""When each module was last replaced. Whatever imported it before then may hold parts of the old one."""
reusable: dict[str, tuple[Path, ModuleType]] = {}
"""Outdated modules that the user holds. Their next import fills the same object, as `importlib.reload` would."""
former_folders: list[str] = []
"""Folders that were on `sys.path` for an earlier config. Only the files in them can still import from there."""
listeners: list[Callable[[Execution], None]] = []
"""Each is called before a file runs."""

_state = threading.local()
_watching = threading.Event()


def install() -> None:
    """From now on, load the user's modules from their source and note it."""
    if sys.meta_path[0] is not _FINDER:
        sys.meta_path[:] = [_FINDER, *(finder for finder in sys.meta_path if finder is not _FINDER)]


def watch(source: str) -> None:
    """If `source` may run other files by their path, which no import finder sees, listen for that from now on."""
    if not _watching.is_set() and LOADS_BY_PATH.search(source):
        _watching.set()
        sys.addaudithook(_audit)


def find(name: str, folders: Sequence[str] | None) -> ModuleSpec | None:
    """What importing `name` from the `folders` of its package would load, even if a module of that name is loaded."""
    recorded = snapshot.current()
    if recorded and name in recorded.modules:
        return spec_for(name, Path(recorded.modules[name]))
    for finder in sys.meta_path if folders != [] else ():
        if finder is not _FINDER and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, folders)):
            return spec
    if recorded and any(module.startswith(f"{name}.") for module in recorded.modules):
        return ModuleSpec(name, None, is_package=True)  # a folder that has been removed since
    return None


def spec_for(name: str, path: Path) -> ModuleSpec:
    """The spec that loads the file at `path` as the module `name`."""
    spec = ModuleSpec(name, _Loader(name, str(path)), origin=str(path))
    spec.has_location = True
    if path.name == "__init__.py":
        spec.submodule_search_locations = [str(path.parent)]
    return spec


def compiled(file: CodeFile) -> CodeType:
    """Compile `file` as an import would."""
    return compile(file.content, str(file.path), "exec", dont_inherit=True)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        busy = vars(_state).setdefault("names", set())
        if name in busy:  # another finder that asks all the others, as this one does
            return None
        busy.add(name)
        try:
            spec = find(name, path) or (self._from_former_folders(name) if path is None else None)
        finally:
            busy.discard(name)
        if spec and type(spec.loader) is SourceFileLoader and locations.is_project_file(Path(spec.loader.path)):
            spec.loader = _Loader(name, spec.loader.path)
        return spec

    def _from_former_folders(self, name: str) -> ModuleSpec | None:
        if not former_folders or not (file := _caller(inspect.currentframe()).path):
            return None
        current = [entry for entry in sys.path if entry and file.is_relative_to(entry)]
        own = [entry for entry in former_folders if file.is_relative_to(entry)]
        is_former = max(map(len, own), default=0) > max(map(len, current), default=0)
        return PathFinder.find_spec(name, [*own, *reversed(former_folders)]) if is_former else None


_FINDER = _Finder()


class _Loader(SourceFileLoader):
    def get_source(self, fullname: str) -> str:
        return snapshot.read_source(Path(self.path))

    def get_code(self, fullname: str) -> CodeType:
        return compiled(CodeFile(fullname, Path(self.path), self.get_source(fullname)))

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        path, module = reusable.pop(spec.name, (None, None))
        if module is None or path != Path(self.path):
            return None
        vars(module).clear()
        vars(module).update(vars(ModuleType(spec.name)))
        return module

    def exec_module(self, module: ModuleType) -> None:
        file = CodeFile(self.name, Path(self.path), self.get_source(self.name))
        code = compiled(file)
        if self.name in executed or "__builtins__" in vars(module):  # the user is reloading it
            replaced[self.name] = next(clock)
        execution = _note(file, module, _caller(inspect.currentframe()))
        before = list(sys.path)
        try:
            exec(code, vars(module))
        except BaseException:
            execution.module = None  # a failed reload leaves a mix of old and new
            raise
        finally:
            execution.folders = added_folders(before)


def added_folders(before: Sequence[str]) -> list[tuple[str, bool]]:
    """The user's folders that `sys.path` has gained since it was `before`, each with whether it went to the front."""
    first_old = next((place for place, entry in enumerate(sys.path) if entry in before), len(sys.path))
    return [
        (entry, place < first_old)
        for place, entry in enumerate(sys.path)
        if entry not in before and isinstance(entry, str) and locations.is_project_file(Path(entry, "a.py").absolute())
    ]


def _note(file: CodeFile, module: ModuleType | None, caller: Caller) -> Execution:
    watch(file.source)
    execution = Execution(file, module, caller)
    for listener in listeners:
        listener(execution)
    executed[file.key] = execution
    return execution


def _caller(frame: FrameType | None) -> Caller:
    path, by_library, while_importing = None, False, False
    while frame:
        file, is_top_level = Path(frame.f_code.co_filename), frame.f_code.co_name == "<module>"
        if frame.f_globals is globals():
            pass
        elif file.is_relative_to(PACKAGE):
            return Caller(path, True, by_library, while_importing)
        elif frame.f_globals.get("__name__") == "__main__":
            path = path or (None if is_top_level else MAIN)
        elif locations.is_project_file(file):
            path, while_importing = path or file, while_importing or is_top_level
        elif path is None and not locations.is_standard_library(file):
            by_library = True
        frame = frame.f_back
    return Caller(path, False, by_library, while_importing)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Note a file that the user's code runs through `exec_module` or `runpy`, or opens in order to `exec` it."""
    if event == "exec":
        code = arguments[0]
        name = getattr(code, "co_filename", "")
    elif event == "open" and arguments[1] == "r":
        code, name = None, str(arguments[0])
    else:
        return
    frame = (here := inspect.currentframe()) and here.f_back
    if not name.endswith(".py") or not frame or frame.f_globals is globals():
        return
    direct = frame
    while direct.f_back and direct.f_globals.get("__name__", "").startswith("pathlib"):
        direct = direct.f_back
    if code is None and "exec" not in direct.f_code.co_names:
        return
    path, caller = Path(name).absolute(), _caller(frame)
    if caller.path and caller.by_runner and not caller.by_library and locations.is_project_file(path) and path.exists():
        file = CodeFile("", path, snapshot.read_source(path))
        if code and frame.f_globals.get("__name__", "").startswith("importlib"):  # it may be cached bytecode
            is_same = code == compiled(file)
        else:
            is_same = digest(file._replace(source=decode(path.read_bytes()))) == digest(file)
        if not is_same:
            raise InputError(
                f"{caller.path} loads {path} by its path, and gets other code than the run records. If the file was "
                "edited after the run began, undo that. Otherwise remove the __pycache__ folder beside it."
            )
        _note(file, None, caller)
