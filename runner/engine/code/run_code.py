"""Gather the code of one run: all of the user's that its task and its optimizers use."""

import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from runner.engine.code import graph, importer, interactive, locations, refresh, tracker
from runner.errors import InputError
from runner.store.provenance import MAIN, CodeFile

_script_sources: dict[Path, CodeFile] = {}


class RunCode:
    """The code behind a config's task and optimizer `classes`. It is made right after they have been imported."""

    def __init__(self, classes: Sequence[type]) -> None:
        self.imported = importer.in_use()
        self.callbacks: list[CodeFile] = []
        """The files that only the callbacks brought in. They are no part of the run's code."""
        in_main = [cls for cls in dict.fromkeys(classes) if interactive.is_interactive(cls)]
        self.in_main = interactive.Definitions(in_main) if in_main else None
        self._main = [*_script(), self.in_main.as_file()] if self.in_main else []
        self._began, self._path, self._number = next(tracker.clock), list(sys.path), importer.configs

    def note_callbacks(self) -> None:
        """Take the files that have been imported since as the callbacks'."""
        self.callbacks = importer.in_use()[len(self.imported) :]
        self._path = list(sys.path)

    def files(self, recorded: Sequence[CodeFile] = (), later: Collection[str] = ()) -> list[CodeFile]:
        """The run's files, each with a label of its own, and with the text that ran if it has run. The task's is first.

        A file among those that the run has `recorded` counts although nothing has imported it yet. `later` names the
        modules that were loaded after the launch began, which another import hook may have loaded unseen.
        """
        if not (self.imported or self._main):
            return []
        self.excuse_own_changes()
        roots = [*self._main, *(self._as_it_ran(file) for file in self.imported)]
        folders = refresh.project_folders(roots)
        # Which module a computed name means may depend on the settings, so another config's import proves nothing.
        since, tracker.last_gathered = max(self._began, tracker.last_gathered), next(tracker.clock)

        def surely(file: CodeFile) -> list[CodeFile]:
            seen = graph.observed(file, folders)
            return [one.file for one in seen if one.caller.while_importing or one.started > since]

        def perhaps(file: CodeFile) -> Iterable[CodeFile]:
            # Importing a module that is loaded already leaves no trace.
            names = graph.loaded_within(folders) if graph.COMPUTES_NAMES.search(file.source) else []
            others = set(names) - {callback.module for callback in self.callbacks}
            loaded = filter(None, map(graph.as_loaded, sorted(others)))
            return [*(one.file for one in graph.observed(file, folders)), *loaded]

        sure = list(graph.walk(roots, self._locate, surely))
        unseen = set(graph.loaded_within(folders)).intersection(later) - tracker.executed.keys()
        unseen -= {callback.module for callback in self.callbacks}
        found = list(graph.walk([*sure, *filter(None, map(graph.as_loaded, sorted(unseen)))], self._locate, perhaps))
        found = list(graph.walk([*found, *_still_there(recorded, found)], self._locate))
        return labelled([*sure, *(file._replace(certain=False) for file in found[len(sure) :])])

    def with_callbacks(self) -> list[CodeFile]:
        """All of the user's files that the run may import, for its callbacks too."""
        files = [*self.files(), *self.callbacks]
        folders = refresh.project_folders(files)
        if any(graph.COMPUTES_NAMES.search(file.source) for file in files):
            files += _neighbours(files)
        return list(graph.walk(files, self._locate, lambda file: [one.file for one in graph.observed(file, folders)]))

    @contextmanager
    def building(self) -> Iterator[None]:
        """The task is built inside the block. The code of a trained task that it loads, such as a teacher, counts."""
        loaded: list[CodeFile] = []
        importer.collectors.append(loaded)
        try:
            yield
        finally:
            importer.collectors.pop()
            self.imported += [file for file in loaded if file not in self.imported]
            self.excuse_own_changes()

    def excuse_own_changes(self) -> None:
        """Note what the run's code has done to `sys.path` and to a notebook's globals, which is no edit."""
        refresh.own_folders(entry for entry, _ in tracker.added_folders(self._path))
        if self.in_main:
            self.in_main.excuse_changes()

    def _locate(self, name: str) -> CodeFile | None:
        if self._number != importer.configs:  # as in a sweep, the name may by now mean another config's module
            for file in (*self.imported, *self.callbacks):
                if file.module == name:
                    return self._as_it_ran(file)
        return _locate(name)

    def _as_it_ran(self, file: CodeFile) -> CodeFile:
        execution = tracker.executed.get(file.key)
        return execution.file if execution and execution.file.path == file.path else file


def labelled(files: Iterable[CodeFile]) -> list[CodeFile]:
    """These `files`, each path once, with a number before the label of one that has the name of an earlier one."""
    found: dict[str, CodeFile] = {}
    paths = set()
    for file in files:
        if (path := file.path.resolve()) not in paths:
            paths.add(path)
            numbered = (file._replace(prefix=f"{n}/" if n > 1 else "") for n in range(1, len(found) + 2))
            unique = next(one for one in numbered if one.label not in found)
            found[unique.label] = unique
    return list(found.values())


def _locate(name: str) -> CodeFile | None:
    return None if graph.is_library(name) else graph.as_loaded(name)


def _still_there(recorded: Sequence[CodeFile], found: Sequence[CodeFile]) -> Iterator[CodeFile]:
    """The `recorded` files that are not among those `found`, as they are now. The project may have moved."""
    labels, modules = {file.label for file in labelled(found)}, {file.module for file in found} - {""}
    then, now = ({name for file in files for name in graph.imported_names(file)} for files in (recorded, found))
    for file in recorded:
        if file.label in labels or file.module in {*modules, *(then - now), "__main__"}:
            continue
        path = graph.source_path(file.module) if file.module else None
        if path is None and MAIN not in (recorded[0].path, found[0].path):
            path = _moved(file.path, recorded[0].path, found[0].path)
        if current := graph.read(file.module, path or file.path):
            yield current


def _moved(path: Path, then: Path, now: Path) -> Path:
    """Where `path` is, if it has moved along with the file that was at `then` and is at `now`."""
    for old, new in zip(then.parents, now.parents, strict=False):
        if path.is_relative_to(old):
            return moved if (moved := new / path.relative_to(old)).exists() or old == then.parent else path
    return path


def _neighbours(files: Sequence[CodeFile]) -> list[CodeFile]:
    """The modules beside these `files` and one folder down, since a computed name may mean any of them."""
    found = []
    for folder, package in {(file.path.parent, file.folder) for file in files if file.module}:
        for path in sorted([*folder.glob("*.py"), *folder.glob("*/*.py")]):
            name = ".".join(path.relative_to(package).with_suffix("").parts).removesuffix(".__init__")
            found += [file] if (file := _locate(name)) and file.path == path else []
    return found


def _script() -> list[CodeFile]:
    """The file that Python was started on, if there is one, as it was then."""
    main = sys.modules["__main__"]
    if not (path := locations.module_file(main)):
        return []
    frame, running = inspect.currentframe(), None
    while frame:
        if frame.f_globals is vars(main) and frame.f_code.co_name == "<module>":
            running = frame.f_code if frame.f_code.co_filename == main.__file__ else running
        frame = frame.f_back
    for file in filter(None, [_script_sources.get(path), graph.read("__main__", path)]):
        try:
            is_what_runs = tracker.compiled(file) == running if running else refresh.predates_process(path)
        except (SyntaxError, OSError):
            continue
        if is_what_runs:
            _script_sources[path] = file
            return [file]
    raise InputError(f"{path} has been edited since Python began to run it, so it cannot be recorded. Start it again.")
