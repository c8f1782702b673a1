"""Tell the user's files from those of libraries."""

import functools
import importlib.metadata
import site
import sys
import sysconfig
from pathlib import Path

from runner.resources import PACKAGE

_ALWAYS_LIBRARIES = frozenset({"numpy", "timm", "torch", "torchvision"})
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_claimed: set[str] = set()


def is_project_file(path: Path) -> bool:
    """Whether `path` is Python source of the user's, and not of the runner, of Python or of an installed library."""
    if path.suffix != ".py" or not path.is_absolute() or path.is_relative_to(PACKAGE):
        return False
    if installed := _installed(path):
        folder, package = installed
        return package not in _ALWAYS_LIBRARIES and (package in _claimed or package in _built_from_folders(folder))
    return not path.is_relative_to(_STANDARD_LIBRARY)


def is_installed(path: Path) -> bool:
    """Whether the file at `path` lies among the installed packages."""
    return _installed(path) is not None


def is_standard_library(path: Path) -> bool:
    """Whether the file at `path` comes with Python."""
    return str(path).startswith("<frozen") or (path.is_relative_to(_STANDARD_LIBRARY) and not _installed(path))


def claim(path: Path, is_task: bool) -> None:
    """Count the installed package that holds `path` as the user's, because a config names a class in it.

    Unless that class `is_task`, a package that came from an index stays a library, as one of optimizers does.
    """
    installed = _installed(path)
    if not installed or installed[1] in _ALWAYS_LIBRARIES | _claimed or path.is_relative_to(PACKAGE):
        return
    folder, package = installed
    owned = _packages(folder)
    if not any(package in packages for packages, _ in owned):  # it was copied there, and so may its helpers have been
        _claimed.update({entry.stem for entry in folder.iterdir()}.difference(*(packages for packages, _ in owned)))
    for packages, from_index in owned:
        if package in packages and (is_task or not from_index):
            _claimed.update(packages)


def module_file(module: object) -> Path | None:
    """The Python source that `module` was loaded from, or None."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not (isinstance(file, str) and file.endswith(".py")):
        return None
    return path.absolute() if (path := Path(file)).is_absolute() or path.exists() else None


def _installed(path: Path) -> tuple[Path, str] | None:
    """The folder of installed packages that holds `path`, and the top-level package in it."""
    for depth in range(len(path.parts) - 1, 0, -1):
        if path.parts[depth - 1] in ("site-packages", "dist-packages"):
            folder = Path(*path.parts[:depth])
            if _holds_libraries(folder):
                return folder, path.parts[depth].removesuffix(".py")
    for entry in sys.path:  # such as a folder that `pip install --target` filled
        if entry and str(path).startswith(prefix := entry.rstrip("/") + "/"):
            package = str(path).removeprefix(prefix).partition("/")[0].removesuffix(".py")
            if package in _recorded_packages(Path(entry)):
                return Path(entry), package
    return None


@functools.cache
def _recorded_packages(folder: Path) -> frozenset[str]:
    """The top-level packages that an installer has put into `folder`. The user's own files may lie beside them."""
    records = folder.glob("*.dist-info/RECORD")
    return frozenset().union(*(_top_level(importlib.metadata.PathDistribution(file.parent)) for file in records))


@functools.cache
def _holds_libraries(folder: Path) -> bool:
    """A project may lie in a folder that only has the name."""
    known = [*site.getsitepackages(), site.getusersitepackages()]
    return str(folder) in known or folder.is_relative_to(sys.prefix) or any(folder.glob("*.*-info"))


@functools.cache
def _built_from_folders(folder: Path) -> frozenset[str]:
    """The packages in `folder` that `pip install PATH` put there."""
    found = [importlib.metadata.PathDistribution(file.parent) for file in folder.glob("*.dist-info/direct_url.json")]
    return frozenset().union(*(_top_level(one) for one in found if '"dir_info"' in _direct_url(one)))


@functools.cache
def _packages(folder: Path) -> list[tuple[set[str], bool]]:
    """For each distribution in `folder`, its top-level packages, and whether it came from an index."""
    return [(_top_level(one), not _direct_url(one)) for one in importlib.metadata.distributions(path=[str(folder)])]


def _direct_url(distribution: importlib.metadata.Distribution) -> str:
    """Conda's packages keep the folder that they were built in, which says nothing about this machine."""
    is_condas = (distribution.read_text("INSTALLER") or "").strip() == "conda"
    return "" if is_condas else distribution.read_text("direct_url.json") or ""


def _top_level(distribution: importlib.metadata.Distribution) -> set[str]:
    lines = (distribution.read_text("RECORD") or distribution.read_text("top_level.txt") or "").splitlines()
    return {line.partition(",")[0].partition("/")[0].removesuffix(".py") for line in lines}
