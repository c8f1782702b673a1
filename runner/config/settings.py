"""A config before it is typed: `section/key` settings, each with where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class Text(str):
    """A value as someone typed it, quotes and list separators included. A plain `str` is taken literally."""


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str
    base: Path = field(default_factory=Path.cwd)
    """Where a relative path in the value starts."""
    inherited: bool = False
    """From a parent run, and so dropped without complaint if the new task, optimizer or schedule has no such key."""

    @property
    def removes(self) -> bool:
        return isinstance(self.value, Text) and not self.value


Settings = dict[str, Setting]
"""By lower-case `section/key`, in the order in which they were last set."""


def overlay(*layers: Mapping[str, Setting]) -> Settings:
    """Later layers win. A removal is kept, so that it also hides a layer that is put underneath afterwards."""
    merged: Settings = {}
    for layer in layers:
        for key, setting in layer.items():
            merged.pop(key, None)
            merged[key] = setting
    return merged


def flatten(config: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{section}/{key}": value for section, values in config.items() for key, value in values.items()}


def from_stored(
    config: Mapping[str, Mapping[str, Any]], origin: str, bases: Mapping[str, str], inherited: bool = False
) -> Settings:
    """The settings of a config that a run or a checkpoint holds."""
    here = Path.cwd()
    return {
        key.lower(): Setting(value, origin, Path(bases.get(key.lower(), here)), inherited)
        for key, value in flatten(config).items()
    }
