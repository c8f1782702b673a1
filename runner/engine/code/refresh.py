"""Forget the user's modules that a new process would not import as they are, so that they are imported anew.

In a notebook, a file may have been edited, moved or shadowed since its import, or belong to another project.
"""

import importlib.util
import marshal
import sys
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import psutil

from runner.engine.code import graph, interactive, locations, snapshot, tracker
from runner.store.provenance import MAIN, CodeFile

_added: list[str] = []
_importable: dict[str, set[str]] = {}
"""For each module, those of the user's that it names and that existed when it was last looked at."""


def leave_project() -> None:
    """Take the last config's folders off `sys.path`. The next config may have modules of the same names."""
    for execution in tracker.executed.values():
        _added.extend(entry for entry, _ in execution.folders if execution.caller.by_runner)
    for entry in dict.fromkeys(_added):
        if entry in sys.path:
            sys.path[:] = [other for other in sys.path if other != entry]
            tracker.former_folders[:] = [*(other for other in tracker.former_folders if other != entry), entry]
    _added.clear()


def add_folder(entry: str, at_front: bool) -> None:
    """Put `entry` on `sys.path`, `at_front` or at the end, until `leave_project`."""
    if entry not in sys.path:
        sys.path.insert(0 if at_front else len(sys.path), entry)
        _added.append(entry)


def own_folders(entries: Iterable[str]) -> None:
    """Have `leave_project` remove these `entries` too, which the user's code has put on `sys.path`."""
    _added.extend(entries)


def project_folders(files: Iterable[CodeFile]) -> set[Path]:
    """The folders from which the project of these `files` imports."""
    return {Path.cwd(), *(file.folder for file in files if file.path != MAIN), *(Path(e).absolute() for e in _added)}


def forget_outdated(roots: list[CodeFile], in_use: Collection[str]) -> list[str]:
    """Take what is outdated, of the `roots` and all that they import, out of `sys.modules`. Returns those names.

    Modules that are `in_use` by the same config stay: within one config, a name means one module.
    """
    needs = _needs(roots, in_use)
    files = {file.key: file for file in needs}
    names = {*files, *(name for imported in needs.values() for name in imported if not graph.is_library(name))}
    if any("sys.path" in file.source or graph.COMPUTES_NAMES.search(file.source) for file in needs):
        # What it will import cannot be read from its source, so nothing of another project's may be left for it.
        names |= set(filter(_is_displaced, list(sys.modules)))
    outdated = {name for name in names - set(in_use) if not _is_current(name, files.get(name))}
    outdated |= {file.key for file, imported in needs.items() if _holds_replaced(file, imported)}
    outdated |= {file.key for file in needs if _gained_a_module(file, files)}
    outdated = _with_dependents(outdated, needs) - {*in_use, "__main__"}
    if roots and roots[0].path == MAIN and all(_matches(name, files.get(name)) for name in outdated):
        # A notebook's classes derive from those that are loaded, so these are kept wherever that is right.
        for name in outdated:
            tracker.executed[name] = tracker.Execution(files[name], sys.modules[name])
        return []
    # A registry and its entries have to start afresh together. A library that is installed for editing need not.
    folders = {files[name].folder for name in outdated if name in files}
    outdated |= {key for key, file in files.items() if file.folder in folders and _has_run(key)}
    outdated = _with_dependents(outdated, needs)
    outdated |= {name for name in list(sys.modules) if any(name.startswith(f"{gone}.") for gone in outdated)}
    gone = sorted(outdated - {*in_use, "__main__"}, reverse=True)
    for name in gone:
        _forget(name)
    return gone


def predates_process(path: Path) -> bool:
    """Whether the file at `path` has been as it is since before this process began."""
    began = psutil.Process().create_time()
    if sys.platform == "linux":  # there it is counted from a boot time that is rounded down to a second
        began += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    status = path.stat()
    return max(status.st_mtime, status.st_ctime) < began - 0.02  # the clock of files ticks coarsely


def _needs(roots: list[CodeFile], in_use: Collection[str]) -> dict[CodeFile, set[str]]:
    def locate(name: str) -> CodeFile | None:
        if name in in_use or graph.is_library(name):
            return None
        if found := graph.on_disk(name):
            return found
        # The user may have loaded it by hand, or from a folder that was on the path only for that moment.
        path, execution = locations.module_file(sys.modules.get(name)), tracker.executed.get(name)
        is_users = path and locations.is_project_file(path) and not (execution and execution.caller.by_runner)
        return graph.read(name, path) if path and is_users and not graph.source_path(name) else None

    def also(file: CodeFile) -> Iterable[CodeFile]:
        execution = tracker.executed.get(file.key)
        if execution and execution.file == file and execution.caller.by_runner:
            for entry, at_front in reversed(execution.folders):
                add_folder(entry, at_front)
        folders = project_folders([*roots, file])
        seen = [one.file for one in graph.observed(file, folders)]
        unseen = graph.loaded_within(folders) if graph.COMPUTES_NAMES.search(file.source) else []
        found = [(locate(one.module) if one.module else graph.read("", one.path)) or one for one in seen]
        return [*found, *filter(None, map(locate, unseen))]

    return graph.walk(roots, locate, also)


def _has_run(key: str) -> bool:
    return key in sys.modules or (key in tracker.executed and not tracker.executed[key].file.module)


def _is_displaced(name: str) -> bool:
    """Whether the loaded module `name` is the user's, and importing that name now would not lead to its file."""
    path = locations.module_file(sys.modules[name])
    if not path or name == "__main__" or not locations.is_project_file(path):
        return False
    found, execution = graph.source_path(name), tracker.executed.get(name)
    return not _is_same_file(found, path) if found else bool(execution and execution.caller.by_runner)


def _gained_a_module(file: CodeFile, files: Mapping[str, CodeFile]) -> bool:
    """Whether a module that `file` names has appeared since it ran, so that an optional import would now succeed."""
    now, before = files.keys() & graph.imported_names(file), _importable.get(file.key)
    _importable[file.key] = now
    if before is None:
        paths = (files[name].path for name in now - sys.modules.keys())
        return _has_run(file.key) and any(path.exists() and not predates_process(path) for path in paths)
    return bool(now - before)


def _is_current(key: str, file: CodeFile | None) -> bool:
    """Whether what is loaded under `key`, if anything, came from `file`."""
    if not _has_run(key) or key == "__main__":
        return True
    execution, module = tracker.executed.get(key), sys.modules.get(key)
    if execution and not execution.file.module:
        return execution.file == graph.read("", execution.file.path)
    path = locations.module_file(module)
    if execution and (execution.module is module or execution.module is None):
        is_found = file and (graph.source_path(key) or not execution.caller.by_runner or execution.caller.path is None)
        return bool(is_found) and execution.module is module and execution.file == file and _is_readable(execution.file)
    if path is None or not locations.is_project_file(path):
        return file is None or path is not None or not hasattr(module, "__path__")  # a folder that gained __init__.py
    if file is None or not _is_same_file(file.path, path) or not _ran_as_it_is(file):
        return False
    tracker.executed[key] = tracker.Execution(file, module, started=0)
    tracker.watch(file.source)
    return True


def _is_readable(file: CodeFile) -> bool:
    return graph.read(file.module, file.path) == file


def _is_same_file(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()


def _ran_as_it_is(file: CodeFile) -> bool:
    """Whether a module that was imported before the runner watched can only have come from this text."""
    if not file.path.exists() or not predates_process(file.path):
        return False
    if tracker.LOADS_BY_PATH.search(file.source) and file.folder in project_folders(()):
        return False  # only running it again shows which files it loads
    if snapshot.current() and file.content != file.path.read_bytes():
        return False
    with suppress(OSError):
        cached, status = Path(importlib.util.cache_from_source(str(file.path))).read_bytes(), file.path.stat()
        stamp = b"".join((int(n) & 0xFFFFFFFF).to_bytes(4, "little") for n in (0, status.st_mtime, status.st_size))
        if cached[4:16] == stamp or cached[4] == 1:  # Python trusted it; 1 is the flag for "never check" (PEP 552)
            try:
                return bool(marshal.loads(cached[16:]) == tracker.compiled(file))
            except (EOFError, ValueError, SyntaxError):
                return False
    return True


def _holds_replaced(file: CodeFile, imported: set[str]) -> bool:
    execution = tracker.executed.get(file.key)
    started = execution.started if execution else 0
    return _has_run(file.key) and any(tracker.replaced.get(name, 0) > started for name in imported)


def _with_dependents(outdated: set[str], needs: dict[CodeFile, set[str]]) -> set[str]:
    reached = set(outdated)
    while more := {file.key for file, imported in needs.items() if imported & reached} - reached:
        reached |= more
    return {key for key in reached if _has_run(key)}


def _matches(name: str, file: CodeFile | None) -> bool:
    """Whether running `file` gives the same definitions as the loaded module `name` has."""
    module = sys.modules.get(name)
    path = locations.module_file(module)
    if not (module and path and file and _is_same_file(path, file.path)) or tracker.LOADS_BY_PATH.search(file.source):
        return False
    execution = tracker.executed.get(name)
    if execution and execution.file != file:
        return False
    trial = importlib.util.module_from_spec(tracker.spec_for(name, file.path))
    try:
        exec(tracker.compiled(file), vars(trial))
    except Exception:  # importing it anew will say why
        return False
    loaded = {key: value for key, value in vars(module).items() if key in vars(trial) or not is_submodule(value, name)}
    return interactive.definitions(vars(trial)) == interactive.definitions(loaded)


def is_submodule(value: object, package: str) -> bool:
    """Whether `value` is a module inside `package`."""
    return isinstance(value, ModuleType) and value.__name__.startswith(f"{package}.")


def _forget(key: str) -> None:
    execution, module = tracker.executed.pop(key, None), sys.modules.pop(key, None)
    tracker.replaced[key] = next(tracker.clock)
    if execution and not execution.file.module:  # the code that loaded it by its path may have registered it
        for name in graph.loaded_within([execution.file.path.parent]):
            if name not in tracker.executed and locations.module_file(sys.modules[name]) == execution.file.path:
                del sys.modules[name]
    package, _, name = key.rpartition(".")
    if module and getattr(sys.modules.get(package), "__dict__", {}).get(name) is module:
        delattr(sys.modules[package], name)
    is_held = any(value is module for value in vars(sys.modules["__main__"]).values())
    if (
        module
        and (path := locations.module_file(module))
        and (is_held or not (execution and execution.caller.by_runner))
    ):
        tracker.reusable[key] = path, module
