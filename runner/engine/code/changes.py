"""Notice data or task code that changed under a run's id."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from runner.config.merged import plain
from runner.config.paths import paths_within
from runner.config.values import digest
from runner.engine.code import snapshot
from runner.engine.job import TaskAndData
from runner.engine.loading.datasets import Split
from runner.engine.resolve import BUILT_IN, ResolvedConfig
from runner.resources import PACKAGE
from runner.store.provenance import CodeFile
from runner.store.record import Record


def fingerprints(built: TaskAndData) -> dict[str, dict[str, Any]]:
    splits = [split for split in (built.train, built.val) if split]
    return {split.name: {"samples": split.size, "digest": _fingerprint(built, split)} for split in splits}


def task_files(resolved: ResolvedConfig, earlier: set[str]) -> list[CodeFile]:
    """The task's module and the project's modules that it imports, however late.

    Modules that are loaded now but are not among the `earlier` ones count too: they were imported by a computed name.
    """
    if resolved.config.task.name in BUILT_IN:
        return []
    return _with_imports(resolved, sorted(sys.modules.keys() - earlier - resolved.callback_modules))


def project_files(resolved: ResolvedConfig) -> list[CodeFile]:
    """All that a run may import of the project: for its callbacks and optimizers too."""
    return _with_imports(resolved, sorted(sys.modules.keys() - {"__main__", "__mp_main__"}))


def digests(files: Iterable[CodeFile]) -> dict[str, str]:
    found = (
        (file.label, hashlib.sha256(_without_prose(ast.parse(file.source)).encode()).hexdigest()[:16]) for file in files
    )
    return dict(sorted(found))


def _with_imports(resolved: ResolvedConfig, names: Iterable[str]) -> list[CodeFile]:
    modules = [sys.modules[resolved.task_class.__module__], *map(sys.modules.get, names)]
    waiting = deque((str(vars(m).get("__name__", "")), Path(file)) for m in modules if (file := _source_file(m)))
    own_file = waiting[0][1] if _source_file(modules[0]) and resolved.config.task.name not in BUILT_IN else None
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


def project_folder(resolved: ResolvedConfig) -> Path:
    """Where the git commit is looked up: at a user's task, else in the working directory."""
    file = _source_file(sys.modules[resolved.task_class.__module__])
    return Path(file).parent if file and _is_project_file(Path(file)) else Path.cwd()


def compare(record: Record, data: dict[str, dict[str, Any]], code: dict[str, str]) -> list[str]:
    """What changed, in words."""
    changes = []
    for name in record.fingerprints | data:
        before, now = (found.get(name, {"samples": 0, "digest": None}) for found in (record.fingerprints, data))
        if before["samples"] != now["samples"]:
            changes.append(f"the {name} data changed from {before['samples']} to {now['samples']} samples")
        elif before != now:
            changes.append(f"the {name} data changed (it still has {now['samples']} samples)")
    # A module that comes or goes does so through an edit to one that stays.
    return changes + [f"the code in {file} changed" for file in code if record.code.get(file, code[file]) != code[file]]


def _fingerprint(built: TaskAndData, split: Split) -> str:
    own, config = built.task.fingerprint(split.name), built.config
    if own is not None:
        return digest(str(own))[:16]
    paths = {key: plain(value) for key, value in config.task if paths_within(value)}
    return digest([config.task.name, config.identity.get("data"), paths, split.size])[:16]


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
