"""Expand the paths in a config. They are hashed and stored as written, and resolved only when they are used."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from runner.errors import InputError

_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})")


def expand(path: str | Path, key: str, strict: bool = True) -> Path:
    """Expand `~` and `$VAR` in `path`.

    If `strict`, a variable that is not set is an error that names the setting `key`. Otherwise it stays as written.
    """
    for match in _VARIABLE.finditer(str(path)):
        if strict and (name := match[1] or match[2]) not in os.environ:
            raise InputError(f"{key} = {path}: the variable {name} is not set. Export it, or write the path out.")
    return Path(os.path.expanduser(os.path.expandvars(path)))  # noqa: PTH111 (Path.expanduser raises for ~nobody)


def locate(path: str | Path, base: Path, key: str, strict: bool = True) -> Path:
    """Expand `path` as `expand` does with `key` and `strict`, and make it absolute, starting at `base`.

    If it exists only relative to the working directory, as after a project has moved, that place is used instead.
    """
    expanded = expand(path, key, strict)
    remembered, here = base / expanded, expanded.absolute()
    return here if not remembered.exists() and here.exists() else remembered


def locate_within(value: Any, base: Path, key: str, strict: bool = True) -> Any:
    """Apply `locate`, with `base`, `key` and `strict`, to every path in `value`, however deeply it is nested."""
    if isinstance(value, Path):
        return locate(value, base, key, strict)
    if not paths_within(value):
        return value
    if isinstance(value, BaseModel):
        return value.model_copy(update=locate_within(dict(value), base, key, strict))
    if isinstance(value, dict):
        return {name: locate_within(item, base, key, strict) for name, item in value.items()}
    return type(value)(locate_within(item, base, key, strict) for item in value)


def paths_within(value: Any) -> list[Path]:
    """Every path in `value`, which may be a path, a section or a container of them."""
    if isinstance(value, Path):
        return [value]
    if isinstance(value, BaseModel | dict):
        value = list(dict(value).values())
    if isinstance(value, list | tuple | set | frozenset):
        return [path for item in value for path in paths_within(item)]
    return []
