"""A config before it is typed: `section/key` settings, each with where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class Text(str):
    """A value as someone typed it, quotes and list separators included. A plain `str` is taken literally."""


@dataclass(frozen=True)
class Setting:
    """One untyped `value`, with its `origin`: the file or flag that set it, for messages."""

    value: Any
    origin: str
    base: Path = field(default_factory=Path.cwd)
    """The directory that a relative path in the value starts at."""
    inherited: bool = False
    """Whether it came from a parent run. If so, it is dropped when the new config has no such key."""

    @property
    def removes(self) -> bool:
        """Whether this is an empty value, as in `-m optim/lr=`, which brings the default back."""
        return isinstance(self.value, Text) and not self.value


Settings = dict[str, Setting]
"""Settings by lower-case `section/key`, in the order in which they were last set."""


def overlay(*layers: Mapping[str, Setting]) -> Settings:
    """Merge `layers` of settings, of which later ones win.

    A removal is kept in the result, so that it also hides a layer that is put underneath afterwards.
    """
    merged: Settings = {}
    for layer in layers:
        for key, setting in layer.items():
            merged.pop(key, None)
            merged[key] = setting
    return merged


def flatten(config: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Turn a `config` of nested sections into one dict by `section/key`."""
    return {f"{section}/{key}": value for section, values in config.items() for key, value in values.items()}


def from_stored(
    config: Mapping[str, Mapping[str, Any]], origin: str, bases: Mapping[str, str], inherited: bool = False
) -> Settings:
    """Turn a config that a run or a checkpoint stored back into settings.

    Args:
        config: The stored values, by section and key.
        origin: What messages name as the settings' source.
        bases: By setting, the directory that a relative path starts at. By default the working directory.
        inherited: Whether the config is that of a parent run.
    """
    here = Path.cwd()
    return {
        key.lower(): Setting(value, origin, Path(bases.get(key.lower(), here)), inherited)
        for key, value in flatten(config).items()
    }
