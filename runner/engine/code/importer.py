"""Import the class that `file.py:Class` or `package.module:Class` names."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import psutil

from runner.config.paths import locate
from runner.engine.code import snapshot
from runner.errors import InputError, suggest

_SOURCE = "__runner_source__"


def normalise(reference: str) -> str:
    """Give `reference` its one spelling, since it enters the run's id."""
    where, colon, name = reference.rpartition(":")
    if not colon:
        return reference.lower()
    return f"{Path(where) if where.endswith('.py') else where}:{name}"


def import_class(reference: str, base: Path, key: str) -> type:
    """Import the class that `reference` names. A relative file is looked for from `base`, and errors name the setting
    `key`.
    """
    where, _, name = reference.rpartition(":")
    snapshot.current()  # a cluster job imports the code that was submitted
    try:
        module = _import_file(locate(where, base, key), key) if where.endswith(".py") else _import_module(where, base)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import {key} = {reference}: {_cause(error)}") from error
    found = getattr(module, name, None)
    if not isinstance(found, type):
        classes = [label for label, value in vars(module).items() if isinstance(value, type)]
        raise InputError(f"{key} = {reference}: {where} has no class {name}. {suggest(name, classes)}")
    return found


def _import_module(name: str, base: Path) -> ModuleType:
    for folder in (base, Path.cwd()):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    importlib.invalidate_caches()
    return importlib.import_module(name)


def _import_file(path: Path, key: str) -> ModuleType:
    try:
        source = snapshot.read_source(path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise InputError(f"{key}: there is no file {path}. A relative path starts at the working directory.") from None
    for folder in (path.parent, Path.cwd()):  # as for a script, its neighbours can be imported
        if str(folder) not in sys.path:
            sys.path.insert(0 if folder == path.parent else len(sys.path), str(folder))
    importlib.invalidate_caches()
    name = _module_name(path)
    if name not in sys.modules or not _is_current(sys.modules[name], path, source):
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:  # compiled here, because cached bytecode misses an edit that keeps the size and the second
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        vars(module)[_SOURCE] = source
    return sys.modules[name]


def _module_name(path: Path) -> str:
    """The name that `import` would give the file, unless that belongs to another module."""
    with suppress(ImportError, ValueError, OSError):
        spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
        if spec and spec.origin and path.samefile(spec.origin):
            return path.stem
    return f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def _is_current(module: ModuleType, path: Path, source: str) -> bool:
    """In a notebook, the file may have been edited since it was imported."""
    if _SOURCE in vars(module):
        return bool(vars(module)[_SOURCE] == source)
    return path.stat().st_mtime < psutil.Process().create_time()


def _cause(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.msg} in {error.filename}, line {error.lineno}. Mend that line."
    frames = traceback.extract_tb(error.__traceback__)
    frames = traceback.StackSummary.from_list(
        [f for f in frames if f.filename != __file__ and "importlib" not in f.filename]
    )
    place = f" in {frames[0].filename}, line {frames[0].lineno}" if frames else ""
    remedy = (
        "Install it, or start in the folder that holds it." if isinstance(error, ModuleNotFoundError) else "Mend it."
    )
    if "attempted relative import" in str(error):
        remedy = "Name a task inside a package as package.module:Class."
    return f"{type(error).__name__}: {error}{place}. {remedy}"
