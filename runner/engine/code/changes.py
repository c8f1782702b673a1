"""Find the user's code and hash it, so that an edit under a run's id is noticed."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from runner.engine.code import snapshot
from runner.resources import PACKAGE
from runner.store.provenance import CodeFile


def imported_files(task_class: type, modules: Iterable[str], is_built_in: bool = False) -> list[CodeFile]:
    """The project's files behind these loaded `modules` and behind `task_class`, with all that they import.

    Imports are read from the source, so one inside a function counts before it has run. Unless the task
    `is_built_in`, its own file counts wherever it lies, and comes first.
    """
    roots = [sys.modules[task_class.__module__], *map(sys.modules.get, modules)]
    waiting = deque((str(vars(m).get("__name__", "")), Path(file)) for m in roots if (file := _source_file(m)))
    own_file = waiting[0][1] if _source_file(roots[0]) and not is_built_in else None
    found: dict[Path, CodeFile] = {}
    while waiting:
        name, path = waiting.popleft()
        if path in found or not (path == own_file or _is_project_file(path)):
            continue
        try:
            tree = ast.parse(source := snapshot.read_source(path))
        except (OSError, SyntaxError, ValueError):
            continue
        found[path] = CodeFile(name, path, source)
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        waiting += [module for target in _imports(tree, package) for module in _find(target)]
    return list(found.values())


def project_folder(task_class: type) -> Path:
    """Where the git commit is looked up: beside the file of a user's `task_class`, else in the working directory."""
    file = _source_file(sys.modules[task_class.__module__])
    return Path(file).parent if file and _is_project_file(Path(file)) else Path.cwd()


def code_changes(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Say in words which of the `current` digests, by file, differ from the `recorded` ones."""
    # A module that comes or goes does so through an edit to one that stays.
    return [f"the code in {file} changed" for file, digest in current.items() if recorded.get(file, digest) != digest]


def digests(files: Iterable[CodeFile]) -> dict[str, str]:
    """A digest of each of `files`, by its label. Comments, docstrings and layout do not count."""
    found = (
        (file.label, hashlib.sha256(_without_prose(ast.parse(file.source)).encode()).hexdigest()[:16]) for file in files
    )
    return dict(sorted(found))


def _source_file(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) and file.endswith(".py") else None


def _is_project_file(path: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(path.parts) or not path.is_absolute():
        return False
    return not (path.is_relative_to(sysconfig.get_path("stdlib")) or path.is_relative_to(PACKAGE))


def _without_prose(tree: ast.Module) -> str:
    """The code without comments, docstrings or layout."""
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [s for s in body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]
    return ast.unparse(tree)


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _find(dotted: str) -> Iterator[tuple[str, Path]]:
    """The files that importing this name would run, found without running them."""
    parts, search = dotted.split("."), None
    for length in range(1, len(parts) + 1):
        name = ".".join(parts[:length])
        try:
            spec = importlib.util.find_spec(name) if search is None else PathFinder.find_spec(name, search)
            search = list(spec.submodule_search_locations or ()) if spec else []
        except (ImportError, ValueError, KeyError):
            return
        if spec and spec.origin and spec.origin.endswith(".py"):
            yield name, Path(spec.origin)
        if not search:
            return
