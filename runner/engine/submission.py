"""The project's code as it was when a job was submitted, which the job imports in place of the files.

The modules keep their paths, so whatever they find through `__file__` is still found.
"""

import functools
import importlib.util
import json
import linecache
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from runner.store import atomic
from runner.store.provenance import Origin

VARIABLE = "RUNNER_SUBMISSION"
"""Names the file, to a job and to the ranks that it starts."""


@dataclass(frozen=True)
class Submission:
    origin: Origin
    modules: dict[str, str]
    """Each one's path, by its name."""
    sources: dict[str, str]
    """By path."""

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
def current() -> Submission | None:
    """In a job, its submission, from which imports are served after this call."""
    if VARIABLE not in os.environ:
        return None
    stored = json.loads(Path(os.environ[VARIABLE]).read_bytes())
    submission = Submission(Origin(**stored["origin"]), stored["modules"], stored["sources"])
    sys.meta_path.insert(0, submission)
    for path, source in submission.sources.items():  # so that tracebacks quote the lines that ran
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    return submission


def read_source(path: Path) -> str:
    submission = current()
    if submission and str(path) in submission.sources:
        return submission.sources[str(path)]
    return importlib.util.decode_source(path.read_bytes())
