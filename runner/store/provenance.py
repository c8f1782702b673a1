"""What a hash of the config cannot see: the command, the commit, the packages and the machine."""

import importlib.metadata
import os
import platform
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from runner.config.secrets import redact
from runner.store import atomic
from runner.store.directory import RunDirectory

MAX_DIFF_CHARACTERS = 5_000_000


def record_attempt(directory: RunDirectory, number: int, project: Path) -> dict[str, Any]:
    """Describe this launch, and keep its uncommitted changes and package list among the run's artifacts."""
    packages = _packages()
    _keep(directory, "packages", number, ".txt", "".join(f"{name}=={version}\n" for name, version in packages.items()))
    git = None
    if commit := _git(project, "rev-parse", "HEAD").strip():
        diff = _git(project, "diff", "HEAD", "--no-color", "--no-ext-diff")
        _keep(directory, "git", number, ".diff", redact(diff[:MAX_DIFF_CHARACTERS]))
        git = {"commit": commit, "branch": _git(project, "branch", "--show-current").strip(), "dirty": bool(diff)}
    program = Path(sys.argv[0])
    return {
        "time": time.time(),
        "command": shlex.join(redact(["runner" if program.name == "__main__.py" else program.name, *sys.argv[1:]])),
        "directory": str(Path.cwd()),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "git": git,
        "python": platform.python_version(),
        "packages": {
            name: packages[name] for name in ("runner", "torch", "torchvision", "timm", "numpy") if name in packages
        },
        "hardware": {"platform": platform.platform(), "cores": usable_cores(), "memory": psutil.virtual_memory().total},
    }


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _keep(directory: RunDirectory, stem: str, number: int, suffix: str, text: str) -> None:
    """A later launch gets a numbered file of its own, if it has something new to say."""
    paths = [directory.artifacts / f"{stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in range(number, 0, -1)]
    latest = next((path for path in paths if path.exists()), None)
    if latest is None or latest.read_bytes() != text.encode(errors="backslashreplace"):
        atomic.write_text(paths[0], text)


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
