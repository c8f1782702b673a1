"""Record what a hash of the config cannot see: the command, the code, the packages and the machine."""

import importlib.metadata
import json
import os
import platform
import shlex
import socket
import subprocess
import sys
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from runner.config.secrets import redact
from runner.store.directory import RunDirectory
from runner.system import atomic
from runner.system.machine import usable_cores

MAX_DIFF_CHARACTERS = 5_000_000
_MANIFEST = "modules.json"


class CodeFile(NamedTuple):
    """One source file of a user's task: its `module` name, its `path` and its `source` text."""

    module: str
    path: Path
    source: str

    @property
    def label(self) -> str:
        """The file's path within the project, which is the same on every machine."""
        if self.path.name == "__init__.py":
            return f"{self.module.replace('.', '/')}/__init__.py"
        return f"{self.module.replace('.', '/')}.py" if "." in self.module else self.path.name


@dataclass(frozen=True)
class Origin:
    """The command line, the git state and the uncommitted `diff` at the time when a command was given.

    For a cluster job, that is long before the job runs. `git` is None outside a repository.
    """

    command: str
    git: dict[str, Any] | None
    diff: str

    @classmethod
    def now(cls, project: Path) -> "Origin":
        """Capture this process's command line, and the state of the repository that holds the folder `project`."""
        program = Path(sys.argv[0])
        command = shlex.join(redact(["runner" if program.name == "__main__.py" else program.name, *sys.argv[1:]]))
        found = _git(project, "rev-parse", "--show-toplevel", "HEAD", "--abbrev-ref", "HEAD").splitlines()
        if len(found) != 3:
            return cls(command, None, "")
        top, commit, branch = found
        diff = _git(project, "diff", "HEAD", "--no-color", "--no-ext-diff")
        git = {"commit": commit, "branch": "" if branch == "HEAD" else branch, "dirty": bool(diff), "top": top}
        return cls(command, git, redact(diff[:MAX_DIFF_CHARACTERS]))


def record_attempt(directory: RunDirectory, number: int, origin: Origin, code: Sequence[CodeFile]) -> dict[str, Any]:
    """Save a launch's code, git diff and package list as artifacts, and return its entry for `Record.attempts`.

    Args:
        directory: The run.
        number: Which launch of the run this is, counted from 1.
        origin: The command line and the git state.
        code: The source files of a user's task.
    """
    packages = _packages()
    _save_if_changed(
        directory, "packages.txt", number, "".join(f"{name}=={version}\n" for name, version in packages.items())
    )
    if origin.git:
        _save_if_changed(directory, "git.diff", number, origin.diff)
    files = {file.label: file._replace(source=redact(file.source)) for file in code}
    if files != sources(directory):
        with atomic.replacing(directory.artifacts / "code.zip") as output, zipfile.ZipFile(output, "w") as archive:
            archive.writestr(_MANIFEST, json.dumps({label: [f.module, str(f.path)] for label, f in files.items()}))
            for label, file in files.items():
                archive.writestr(label, file.source, zipfile.ZIP_DEFLATED)
    return {
        "time": time.time(),
        "command": origin.command,
        "directory": str(Path.cwd()),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "job": os.environ.get("SLURM_JOB_ID"),
        "git": origin.git,
        "python": platform.python_version(),
        "packages": {
            name: packages[name] for name in ("runner", "torch", "torchvision", "timm", "numpy") if name in packages
        },
        "hardware": {"platform": platform.platform(), "cores": usable_cores(), "memory": psutil.virtual_memory().total},
    }


def artifact_at_launch(directory: RunDirectory, name: str, number: int) -> Path | None:
    """The artifact `name`, `packages.txt` or `git.diff`, that applies to launch `number` of the run in `directory`.

    A launch saves its own only if the contents changed, so this may be the file of an earlier launch.
    """
    return next((path for n in range(number, 0, -1) if (path := _numbered(directory, name, n)).exists()), None)


def sources(directory: RunDirectory) -> dict[str, CodeFile]:
    """The source files of a user's task at the latest launch of the run in `directory`, by label."""
    with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(directory.artifacts / "code.zip") as archive:
        places = json.loads(archive.read(_MANIFEST)).items()
        return {label: CodeFile(module, Path(path), archive.read(label).decode()) for label, (module, path) in places}
    return {}


def _save_if_changed(directory: RunDirectory, name: str, number: int, text: str) -> None:
    """Save `text` in a numbered file for this launch, unless it equals that of the launch before."""
    latest = artifact_at_launch(directory, name, number)
    if latest is None or latest.read_bytes() != text.encode(errors="backslashreplace"):
        atomic.write_text(_numbered(directory, name, number), text)


def _numbered(directory: RunDirectory, name: str, number: int) -> Path:
    return directory.artifacts / (name.replace(".", f"-{number}.") if number > 1 else name)


def _packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        # Parsing all of each package's metadata, README included, would take half a second.
        head = (package.read_text("METADATA") or package.read_text("PKG-INFO") or "")[:2000]
        fields = dict(
            line.split(": ", 1) for line in head.splitlines()[::-1] if line.startswith(("Name: ", "Version: "))
        )
        if len(fields) == 2:
            found.setdefault(fields["Name"].lower(), fields["Version"])
    return dict(sorted(found.items()))


def _git(project: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(project), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, timeout=20, start_new_session=True, check=True)
    except (OSError, subprocess.SubprocessError):  # no git, no repository or no commit yet
        return ""
    return done.stdout.decode(errors="replace")
