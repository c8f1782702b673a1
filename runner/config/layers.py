"""Merge config files and `-m` modifications into one set of settings."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from runner.config.files import read_file
from runner.config.paths import expand
from runner.config.settings import Setting, Settings, Text, flatten, overlay
from runner.config.text import interpret
from runner.errors import InputError

DEFAULT_FILE = Path("config.ini")
MAX_FILES = 100  # that one `-c` file may pull in through run/extends

Modifications = Iterable[str] | Mapping[str, Any]
"""Texts of the form `section/key=value`, or a dict of values, by `section/key` or in a dict for each section."""


def read_layers(files: Iterable[str | Path], modify: Modifications = ()) -> Settings:
    """Read `files` in order, each after those that it extends, and then apply `modify`. Later settings win."""
    layers = [_with_ancestors(Path(file).expanduser(), (), []) for file in files]
    if isinstance(modify, Mapping):
        layers.append(read_dict(modify, "modify"))
    else:
        layers += [_modification(text) for text in ([modify] if isinstance(modify, str) else modify)]
    return overlay(*layers)


def read_dict(values: Mapping[str, Any], origin: str) -> Settings:
    """Turn `values`, by `section/key` or in a dict for each section, into settings that messages trace to `origin`.

    Text is read as it is after `-m`. An array or a NumPy number counts as the list or the number that it holds.
    """
    layers = []
    for name, entry in values.items():
        if not isinstance(name, str) or not ("/" in name or isinstance(entry, Mapping)):
            raise InputError(
                f"{name!r} in {origin} is no setting. Write {{'optim/lr': 0.01}} or {{'optim': {{'lr': 0.01}}}}."
            )
        for key, value in ({name: entry} if "/" in name else flatten({name: entry})).items():
            if key.lower() == "run/extends":
                raise InputError(f"run/extends works only inside a file. Give that file before {origin}.")
            value = value.tolist() if hasattr(value, "tolist") else value
            layers.append({key.lower(): Setting(Text(value) if isinstance(value, str) else value, origin)})
    return overlay(*layers)


def default_files() -> list[Path]:
    """The files to read when none is named: ./config.ini, if it exists."""
    return [DEFAULT_FILE] if DEFAULT_FILE.is_file() else []


def split_setting(text: str) -> tuple[str, str]:
    """The key, in lower case, and the value of a `text` such as `optim/lr=0.01`. Any other gives two empty strings."""
    match = re.fullmatch(r"\s*([^/=\s]+/[^=]*[^=\s])\s*=(.*)", text, re.DOTALL)
    return (match[1].lower(), match[2].strip()) if match else ("", "")


def _modification(text: str) -> Settings:
    key, value = split_setting(text)
    if not key:
        raise InputError(f"Cannot read -m {text!r}. Write section/key=value, as in -m optim/lr=0.01.")
    if key == "run/extends":
        raise InputError("run/extends works only inside a file. Name the other file with -c.")
    return {key: Setting(Text(value), "-m")}


def _with_ancestors(path: Path, descendants: tuple[Path, ...], seen: list[Path]) -> Settings:
    seen.append(path)
    if len(seen) > MAX_FILES:
        raise InputError(f"{seen[0]} pulls in more than {MAX_FILES} files through run/extends. Merge some.")
    if path.resolve() in descendants:
        raise InputError(f"{path} extends itself, through run/extends in {descendants[-1]}. Break the circle.")
    own = read_file(path)
    extends = own.pop("run/extends", None)
    if extends is None or extends.removes or extends.value is None:
        return own
    try:
        names = interpret(extends.value, list[str])
    except ValueError as error:
        raise InputError(f"run/extends in {path}: {error}.") from None
    parents = [path.parent / expand(str(name), f"run/extends in {path}") for name in names]
    if missing := [parent for parent in parents if not parent.is_file()]:
        raise InputError(f"{path} extends {missing[0]}, which does not exist. The path starts at the file's folder.")
    return overlay(*(_with_ancestors(parent, (*descendants, path.resolve()), seen) for parent in parents), own)
