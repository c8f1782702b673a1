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
"""Names the submission's file, to a job and to the processes that it starts."""


@dataclass(frozen=True)
class Snapshot:
    origin: Origin
    modules: dict[str, str]
    """Each one's path, by its name."""
    sources: dict[str, str]
    """By path."""

    @classmethod
    def of(cls, origin: Origin, files: Collection[CodeFile]) -> "Snapshot":
        return cls(origin, {f.module: str(f.path) for f in files}, {str(f.path): f.source for f in files})

    def write(self, path: Path) -> None:
        atomic.write_json(path, asdict(self))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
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
    """In a job, its submission, from which imports are served after this call."""
    if VARIABLE not in os.environ:
        return None
    stored = json.loads(Path(os.environ[VARIABLE]).read_bytes())
    submission = Snapshot(Origin(**stored["origin"]), stored["modules"], stored["sources"])
    sys.meta_path.insert(0, submission)
    for path, source in submission.sources.items():  # so that tracebacks quote the lines that ran
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    return submission


@contextmanager
def code_of(directory: RunDirectory) -> Iterator[None]:
    """Inside the block, this process and its children import what that run recorded."""
    files, attempts = provenance.sources(directory), directory.read().attempts
    if not files:
        raise InputError(f"Run {directory.path.name} has recorded no code of its own. Leave out --code-of.")
    diff = provenance.kept(directory, "git.diff", len(attempts))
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
    return submission.origin if (submission := current()) else Origin.now(project)


def require_recorded(files: Sequence[CodeFile]) -> None:
    """Recorded code is found by its path, so from another folder the files there would be run without a word."""
    for file in files:
        if (submission := current()) and str(file.path) not in submission.sources:
            raise InputError(
                f"The task is {file.path}, and the recorded code is that of {next(iter(submission.sources), 'none')}. "
                "Start in the folder where the run did."
            )


def read_source(path: Path) -> str:
    submission = current()
    if submission and str(path) in submission.sources:
        return submission.sources[str(path)]
    return importlib.util.decode_source(path.read_bytes())
