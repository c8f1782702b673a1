"""Record what a hash of the config cannot see: the command, the code, the packages and the machine."""

import importlib.metadata
import io
import json
import logging
import os
import platform
import socket
import time
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from runner.store.directory import RunDirectory
from runner.store.origin import Origin
from runner.system import atomic
from runner.system.machine import usable_cores

log = logging.getLogger(__name__)

MAIN = Path("__main__")
"""The path of the `CodeFile` that stands for what a notebook or a script has defined in memory."""
_MANIFEST = "modules.json"
_VERBATIM = b"verbatim"  # the comment of a code.zip whose files are byte for byte the user's


class CodeFile(NamedTuple):
    """One source file of the user's: its `module` name, its `path` and its `source` text.

    `module` is empty for a file that is run by its path. `prefix` tells it from another file of the same name. It is
    not `certain` if the run may or may not use it.
    """

    module: str
    path: Path
    source: str
    prefix: str = ""
    certain: bool = True

    @property
    def label(self) -> str:
        """The file's path within the project, which is the same on every machine."""
        if self.path.name == "__init__.py":
            return f"{self.prefix}{self.module.replace('.', '/') or self.path.parent.name}/__init__.py"
        return self.prefix + (f"{self.module.replace('.', '/')}.py" if "." in self.module else self.path.name)

    @property
    def key(self) -> str:
        """What a process knows it by: its module's name, or else its path."""
        return self.module or str(self.path)

    @property
    def folder(self) -> Path:
        """The folder from which it is imported, which holds its top-level package."""
        depth = self.module.count(".") + (self.path.name == "__init__.py")
        return self.path.parents[min(depth, len(self.path.parents) - 1)]

    @property
    def content(self) -> bytes:
        """The file's bytes, in the encoding that it declares."""
        return self.source.encode(_encoding(self.source[:1000].encode(errors="replace")), "surrogateescape")


def decode(content: bytes) -> str:
    """The text of a Python file with this `content`. Its line ends and byte order mark are kept."""
    return content.decode(_encoding(content), "surrogateescape")


def record_attempt(directory: RunDirectory, number: int, origin: Origin, code: Sequence[CodeFile]) -> dict[str, Any]:
    """Save a launch's code, git diff and package list as artifacts, and return its entry for `Record.attempts`.

    Args:
        directory: The run.
        number: Which launch of the run this is, counted from 1.
        origin: The command line and the git state.
        code: The user's source files that the run uses.
    """
    packages = _packages()
    _save_if_changed(
        directory, "packages.txt", number, "".join(f"{name}=={version}\n" for name, version in packages.items())
    )
    if origin.git:
        _save_if_changed(directory, "git.diff", number, origin.diff)
    files, earlier = [file._replace(certain=True) for file in code], list(sources(directory).values())
    if set(files) != set(earlier) or (files and is_masked(directory)):
        if not {(f.label, f.source) for f in earlier} <= {(f.label, f.source) for f in files}:
            with atomic.replacing(directory.artifacts / f"code-before-{number}.zip") as output:
                output.write((directory.artifacts / "code.zip").read_bytes())
        write_sources(directory, files)
    return {
        "time": time.time(),
        "command": origin.command,
        "directory": str(Path.cwd()),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "job": os.environ.get("SLURM_JOB_ID"),
        "git": origin.git,
        "code": [file.label for file in files],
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
    """The user's source files at the latest launch of the run in `directory`, by label."""
    path = directory.artifacts / "code.zip"
    try:
        with zipfile.ZipFile(path) as archive:
            found = {}
            for label, (module, place) in json.loads(archive.read(_MANIFEST)).items():
                content = archive.read(label)
                file = CodeFile(module, Path(place), decode(content) if archive.comment else content.decode())
                found[label] = file._replace(prefix=label.removesuffix(file.label))
            return found
    except FileNotFoundError:
        return {}
    except (OSError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        log.warning("%s cannot be read (%s), so the run's code is known only by its digests.", path, error)
        return {}


def write_sources(directory: RunDirectory, files: Sequence[CodeFile]) -> None:
    """Replace the code.zip of the run in `directory` with these `files`, byte for byte."""
    with atomic.replacing(directory.artifacts / "code.zip") as output, zipfile.ZipFile(output, "w") as archive:
        archive.comment = _VERBATIM
        archive.writestr(_MANIFEST, json.dumps({file.label: [file.module, str(file.path)] for file in files}))
        for file in files:
            archive.writestr(file.label, file.content, zipfile.ZIP_DEFLATED)


def is_masked(directory: RunDirectory) -> bool:
    """Whether the code.zip in `directory` is of the first release, which masked what looked like passwords in it."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(directory.artifacts / "code.zip") as archive:
        return archive.comment != _VERBATIM
    return False


def _encoding(content: bytes) -> str:
    try:
        return tokenize.detect_encoding(io.BytesIO(content).readline)[0].removesuffix("-sig")
    except SyntaxError:  # importing the file will say so
        return "utf-8"


def _save_if_changed(directory: RunDirectory, name: str, number: int, text: str) -> None:
    """Save `text` in a numbered file for this launch, unless it equals that of the launch before."""
    latest, content = artifact_at_launch(directory, name, number), text.encode(errors="surrogateescape")
    if latest is None or latest.read_bytes() != content:
        with atomic.replacing(_numbered(directory, name, number)) as output:
            output.write(content)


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
