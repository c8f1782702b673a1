"""The project's code as it was when a job was submitted, or when a run trained, to be imported in place of the files.

The modules keep their paths, so whatever they find through `__file__` is still found.
"""

import functools
import json
import linecache
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from runner.config.secrets import MASK
from runner.engine.code.digest import digest
from runner.errors import InputError, abridge
from runner.store import provenance
from runner.store.directory import RunDirectory
from runner.store.origin import Origin
from runner.store.provenance import CodeFile
from runner.system import atomic

log = logging.getLogger(__name__)

VARIABLE = "RUNNER_SUBMISSION"
"""Names the snapshot's file, to a job and to the processes that it starts."""

_served: list["Snapshot"] = []


@dataclass(frozen=True)
class Snapshot:
    """The source of the project's modules at one moment."""

    origin: Origin
    """The command line, git commit and diff of that moment."""
    modules: dict[str, str]
    """Each module's path, by its name."""
    sources: dict[str, str]
    """Each file's text, by its path."""

    @classmethod
    def of(cls, origin: Origin, files: Collection[CodeFile]) -> "Snapshot":
        """A snapshot of these `files`, with their `origin`. `__main__` cannot be imported, and is left out."""
        kept = [file for file in files if file.module != "__main__"]
        places = {(file.module, str(file.path)) for file in kept if file.module}
        counts = Counter(module for module, _ in places)  # a name that two files have is left to `sys.path`
        modules = {module: path for module, path in sorted(places) if counts[module] == 1}
        return cls(origin, modules, {str(file.path): file.source for file in kept})

    def write(self, path: Path) -> None:
        """Save it as JSON at `path`."""
        atomic.write_json(path, asdict(self))


def current() -> Snapshot | None:
    """The snapshot that imports are served from: that of `serving`, or else the one named by `VARIABLE`."""
    return _served[-1] if _served else _submitted()


@contextmanager
def serving(files: Collection[CodeFile]) -> Iterator[None]:
    """Inside the block, imports get these `files`, whatever has become of them on the disk."""
    outer = current() or Snapshot(Origin("", None, ""), {}, {})
    own = Snapshot.of(outer.origin, files)
    _served.append(Snapshot(outer.origin, outer.modules | own.modules, outer.sources | own.sources))
    try:
        yield
    finally:
        _served.pop()


@contextmanager
def code_of(directory: RunDirectory) -> Iterator[None]:
    """Inside the block, this process and its children import the code that the run in `directory` recorded."""
    files, record = provenance.sources(directory), directory.read()
    if not files:
        raise InputError(f"Run {directory.path.name} has recorded no code of its own. Leave out --code-of.")
    if any(file.module == "__main__" for file in files.values()):
        raise InputError(f"Run {record.id} used classes of a notebook or a script, which --code-of cannot bring back.")
    for label, file in files.items() if provenance.is_masked(directory) else ():
        if MASK in file.source and digest(file) != record.code.get(label):
            raise InputError(
                f"An earlier release masked what looked like a password in {label}, so run {record.id} has not "
                f"recorded the code that ran. Mend the {MASK} in a copy from its code.zip, and leave out --code-of."
            )
    diff = provenance.artifact_at_launch(directory, "git.diff", len(record.attempts))
    text = diff.read_bytes().decode(errors="surrogateescape") if diff else ""
    then = replace(Origin.now(Path.cwd()), git=record.attempts[-1]["git"] if record.attempts else None, diff=text)
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        os.environ[VARIABLE] = f"{scratch}/submission.json"
        Snapshot.of(then, files.values()).write(Path(os.environ[VARIABLE]))
        _submitted.cache_clear()
        try:
            yield
        finally:
            del os.environ[VARIABLE]
            _submitted.cache_clear()
            for file in files.values():
                linecache.cache.pop(str(file.path), None)


def origin(project: Path) -> Origin:
    """The command line and git state to record: the snapshot's, or else those of the `project` folder now."""
    return snapshot.origin if (snapshot := _submitted()) else Origin.now(project)


def require_recorded(files: Sequence[CodeFile]) -> None:
    """Refuse the first of these `files` if the current snapshot lacks it, and warn of the others that it lacks.

    Recorded code is found by its path, so from another folder the files there would be run without a word.
    """
    if not (snapshot := _submitted()):
        return
    missing = [file for file in files if str(file.path) not in snapshot.sources]
    if missing and missing[0] is files[0]:
        raise InputError(
            f"The config names {files[0].path}, and the recorded code is that of "
            f"{next(iter(snapshot.sources), 'none')}. Start in the folder where the run did."
        )
    if missing:
        log.warning("The recorded code lacks %s, so that is used as it is now.", abridge(f.label for f in missing))


def read_source(path: Path) -> str:
    """The text of the Python file at `path`: from the current snapshot if it has the file, else from the disk."""
    snapshot = current()
    if snapshot and str(path) in snapshot.sources:
        return snapshot.sources[str(path)]
    return provenance.decode(path.read_bytes())


@functools.cache
def _submitted() -> Snapshot | None:
    if VARIABLE not in os.environ:
        return None
    stored = json.loads(Path(os.environ[VARIABLE]).read_bytes())
    snapshot = Snapshot(Origin(**stored["origin"]), stored["modules"], stored["sources"])
    for path, source in snapshot.sources.items():  # so that tracebacks quote the lines that ran
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    return snapshot
