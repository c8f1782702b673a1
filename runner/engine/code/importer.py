"""Import the class that `file.py:Class` or `package.module:Class` names."""

import hashlib
import importlib
import importlib.util
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from runner.config.paths import locate
from runner.engine.code import graph, interactive, locations, refresh, snapshot, tracker
from runner.errors import InputError, abridge, suggest
from runner.resources import PACKAGE
from runner.store.provenance import CodeFile

log = logging.getLogger(__name__)

_in_use: dict[str, CodeFile] = {}
configs = 0
"""How many configs this process has begun on."""
collectors: list[list[CodeFile]] = []
"""Each of these lists is given the files behind every class that is imported."""


def begin() -> None:
    """Start on another config. Its classes are imported as a new process would import them."""
    global configs
    configs += 1
    refresh.leave_project()
    _in_use.clear()


def in_use() -> list[CodeFile]:
    """The user's files behind the classes that were imported since `begin`, with all that their source imports."""
    return list(_in_use.values())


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
    module, name = _import_home(reference, base, key)
    found = getattr(module, name, None)
    if not isinstance(found, type) and reference.startswith("__main__:"):
        raise InputError(
            f"{key} = {reference}: __main__ has no class {name}. It is defined in a notebook or a script, so run its "
            f"definition first, or move it to a file and name that with -m {key}=FILE.py:{name}."
        )
    if not isinstance(found, type):
        classes = [label for label, value in vars(module).items() if isinstance(value, type)]
        where = reference.rpartition(":")[0]
        raise InputError(f"{key} = {reference}: {where} has no class {name}. {suggest(name, classes)}")
    if found.__module__ != "__main__" and (path := locations.module_file(sys.modules.get(found.__module__))):
        locations.claim(path, key == "task/name")
    _note_in_use([found.__module__, module.__name__, *(base.__module__ for base in found.__mro__)])
    return found


def import_callable(reference: str, base: Path, key: str) -> object:
    """Import the function, class or callable object that `reference` names. `base` and `key` are as for a class."""
    where = reference.rpartition(":")[0]
    if where in ("", "__main__"):
        raise InputError(f"{key} = {reference}: keep it in a file, and write file.py:name or package.module:name.")
    module, name = _import_home(reference, base, key)
    if not callable(found := getattr(module, name, None)):
        others = [label for label, value in vars(module).items() if callable(value)]
        raise InputError(f"{key} = {reference}: {where} has nothing callable named {name}. {suggest(name, others)}")
    _note_in_use([module.__name__])
    return found


def _import_home(reference: str, base: Path, key: str) -> tuple[ModuleType, str]:
    where, _, name = reference.rpartition(":")
    try:
        is_file = where.endswith(".py")
        module = _import_file(locate(where, base, key), key) if is_file else _import_module(where, name, base, key)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import {key} = {reference}: {_cause(error)}") from error
    return module, name


def _note_in_use(modules: list[str]) -> None:
    roots = [graph.as_loaded(name) for name in dict.fromkeys(modules) if name != "__main__"]
    for file in graph.walk(filter(None, roots), graph.as_loaded):
        _in_use.setdefault(file.key, file)
        for collector in collectors:
            collector.append(file)


def _import_module(name: str, class_name: str, base: Path, key: str) -> ModuleType:
    for folder in (base, Path.cwd()):
        refresh.add_folder(str(folder), at_front=False)
    if name.partition(".")[0] == PACKAGE.name:
        return importlib.import_module(name)
    tracker.install()
    importlib.invalidate_caches()
    if name == "__main__":
        _refresh_for_main(getattr(sys.modules[name], class_name, None))
        return sys.modules[name]
    if path := graph.source_path(name):
        locations.claim(path, key == "task/name")
    # A file that only imports it stands for the config, so that its packages are looked at too.
    with _refreshing(CodeFile("", Path(key), f"import {name}")):
        return importlib.import_module(name)


def _import_file(path: Path, key: str) -> ModuleType:
    try:
        source = snapshot.read_source(path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise InputError(f"{key}: there is no file {path}. A relative path starts at the working directory.") from None
    refresh.add_folder(str(path.parent), at_front=True)  # as for a script, its neighbours can be imported
    refresh.add_folder(str(Path.cwd()), at_front=False)
    tracker.install()
    importlib.invalidate_caches()
    locations.claim(path, key == "task/name")
    name = _module_name(path)
    if name in _in_use and name in sys.modules:
        return sys.modules[name]
    with _refreshing(CodeFile(name, path, source)):
        if name not in sys.modules:
            spec = tracker.spec_for(name, path)
            assert spec.loader
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
    return sys.modules[name]


def _module_name(path: Path) -> str:
    """The name that `import` would give the file, unless that belongs to another module."""
    name = path.stem
    with suppress(OSError):
        found = graph.source_path(name) if name.isidentifier() else None
        taken = _in_use[name].path if name in _in_use else None
        if graph.is_library(name):
            taken = locations.module_file(sys.modules[name]) or PACKAGE
        if found and all(other == path or other.samefile(path) for other in (found, taken or path)):
            return name
    return f"{name.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def _refresh_for_main(cls: object) -> None:
    """A class of `__main__` cannot be imported anew, so it is refused if it holds parts of a file as that once was."""
    if not isinstance(cls, type):
        return
    used = interactive.Definitions([cls])
    file = used.as_file()
    tracker.watch(file.source)
    with _refreshing(file):
        pass
    if outdated := sorted(set(interactive.outdated_parts(used.borrowed))):
        raise InputError(
            f"{cls.__name__} uses {abridge(outdated)} as it was before your code was edited or reloaded. "
            f"Run the imports and the definition of {cls.__name__} again, or restart Python."
        )


@contextmanager
def _refreshing(root: CodeFile) -> Iterator[None]:
    """Forget the outdated modules that `root` needs, so that the block imports them anew.

    A file that was saved after Python started may or may not be what was imported, so it counts as outdated. The
    warning therefore names only those of the user's own imports whose contents turn out to differ.
    """
    forgotten = refresh.forget_outdated([root], _in_use.keys() - {root.module})
    held = {name: tracker.reusable[name][1] for name in sorted(tracker.reusable.keys() & forgotten)}
    before = {name: _contents(module) for name, module in held.items()}
    try:
        yield
        _import_held(forgotten)
    finally:
        kept = {name for name, one in held.items() if sys.modules.get(name) is one and _contents(one) == before[name]}
        if reset := sorted(held.keys() - kept):
            log.warning(
                "Importing %s anew, to run the files as they are now. What you set there is reset.", abridge(reset)
            )


def _contents(module: ModuleType) -> dict[str, str]:
    """A digest of each thing that `module` defines. Its submodules speak for themselves."""
    own = {key: value for key, value in vars(module).items() if not refresh.is_submodule(value, module.__name__)}
    return interactive.definitions(own)


def _import_held(forgotten: list[str]) -> None:
    """Put back the modules that the user has imported too, so that `importlib.reload` and pickle still find them."""
    for name in reversed(forgotten):
        if name in tracker.reusable and graph.source_path(name) == tracker.reusable[name][0]:
            with suppress(Exception):  # if the run needs it, the run's own import will fail and say why
                importlib.import_module(name)


def _cause(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.msg} in {error.filename}, line {error.lineno}. Mend that line."
    frames = traceback.extract_tb(error.__traceback__)
    frames = traceback.StackSummary.from_list(
        [f for f in frames if Path(f.filename).parent != Path(__file__).parent and "importlib" not in f.filename]
    )
    place = f" in {frames[0].filename}, line {frames[0].lineno}" if frames else ""
    remedy = (
        "Install it, or start in the folder that holds it." if isinstance(error, ModuleNotFoundError) else "Mend it."
    )
    if "attempted relative import" in str(error):
        remedy = "Name a task inside a package as package.module:Class."
    return f"{type(error).__name__}: {error}{place}. {remedy}"
