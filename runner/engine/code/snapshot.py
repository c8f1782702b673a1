"""Import the project's code as it was when a job was submitted, or when a run trained, in place of the files.

The modules keep their paths, so whatever they find through `__file__` is still found.
"""

import functools
import importlib.util
import json
import linecache
import os
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from runner.errors import InputError
from runner.store import provenance
from runner.store.directory import RunDirectory
from runner.store.provenance import CodeFile, Origin
from runner.system import atomic

VARIABLE = "RUNNER_SUBMISSION"
"""Names the snapshot's file, to a job and to the processes that it starts."""


@dataclass(frozen=True)
class Snapshot:
    """The source of the project's modules at one moment. It is also the import finder that serves them."""

    origin: Origin
    """The command line, git commit and diff of that moment."""
    modules: dict[str, str]
    """Each module's path, by its name."""
    sources: dict[str, str]
    """Each file's text, by its path."""

    @classmethod
    def of(cls, origin: Origin, files: Collection[CodeFile]) -> "Snapshot":
        """A snapshot of these `files`, with their `origin`."""
        return cls(origin, {f.module: str(f.path) for f in files}, {str(f.path): f.source for f in files})

    def write(self, path: Path) -> None:
        """Save it as JSON at `path`."""
        atomic.write_json(path, asdict(self))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Serve the module `name` if it is in the snapshot. `path` and `target` are the import protocol's, and are
        unused.
        """
        if (file := self.modules.get(name)) is None:
            return None
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))


class _Loader(SourceFileLoader):
    def get_source(self, fullname: str) -> str:
        return read_source(Path(self.path))

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_source(fullname), self.path, "exec", dont_inherit=True)


@functools.cache
def current() -> Snapshot | None:
    """The snapshot that this process was started with, or None. From the first call on, imports are served from it."""
    if VARIABLE not in os.environ:
        return None
    stored = json.loads(Path(os.environ[VARIABLE]).read_bytes())
    snapshot = Snapshot(Origin(**stored["origin"]), stored["modules"], stored["sources"])
    sys.meta_path.insert(0, snapshot)
    for path, source in snapshot.sources.items():  # so that tracebacks quote the lines that ran
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    return snapshot


@contextmanager
def code_of(directory: RunDirectory) -> Iterator[None]:
    """Inside the block, this process and its children import the code that the run in `directory` recorded."""
    files, attempts = provenance.sources(directory), directory.read().attempts
    if not files:
        raise InputError(f"Run {directory.path.name} has recorded no code of its own. Leave out --code-of.")
    diff = provenance.artifact_at_launch(directory, "git.diff", len(attempts))
    then = replace(Origin.now(Path.cwd()), git=attempts[-1]["git"], diff=diff.read_text() if diff else "")
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        os.environ[VARIABLE] = f"{scratch}/submission.json"
        Snapshot.of(then, files.values()).write(Path(os.environ[VARIABLE]))
        current.cache_clear()
        try:
            yield
        finally:
            del os.environ[VARIABLE]
            sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, Snapshot)]
            current.cache_clear()


def origin(project: Path) -> Origin:
    """The command line and git state to record: the snapshot's, or else those of the `project` folder now."""
    return snapshot.origin if (snapshot := current()) else Origin.now(project)


def require_recorded(files: Sequence[CodeFile]) -> None:
    """Refuse `files` that the current snapshot lacks.

    Recorded code is found by its path, so from another folder the files there would be run without a word.
    """
    for file in files:
        if (snapshot := current()) and str(file.path) not in snapshot.sources:
            raise InputError(
                f"The task is {file.path}, and the recorded code is that of {next(iter(snapshot.sources), 'none')}. "
                "Start in the folder where the run did."
            )


def read_source(path: Path) -> str:
    """The text of the Python file at `path`: from the current snapshot if it has the file, else from the disk."""
    snapshot = current()
    if snapshot and str(path) in snapshot.sources:
        return snapshot.sources[str(path)]
    return importlib.util.decode_source(path.read_bytes())
