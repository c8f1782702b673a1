"""Parse `--grid` options, and expand them into the settings of each run."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.keys import outside_the_id
from runner.config.layers import split_setting
from runner.config.secrets import sealed
from runner.config.settings import Setting, Settings, Text, flatten, overlay
from runner.config.validation import written_text
from runner.config.values import digest
from runner.errors import InputError

MAX_POINTS = 10_000
_VALUE = re.compile(r"""((?:"[^"]*"|'[^']*'|\[[^]]*\]|[^,"'\[])*)(?:,|$)""")

Axes = dict[str, list[str]]
"""For each swept `section/key`, its values as they were written."""


@dataclass(frozen=True)
class GridPoint:
    """One combination of the grid's values, with the complete `settings` of its run."""

    values: dict[str, str]
    """The value of each swept key, as it was written."""
    settings: Settings


def parse(options: Sequence[str]) -> Axes:
    """Parse `--grid` `options` such as `optim/lr=1e-3,3e-4`."""
    axes = axes_of(options, "--grid")
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise InputError(f"The grid has {count:,} points, and a sweep takes {MAX_POINTS:,}. Leave some values out.")
    return axes


def axes_of(options: Sequence[str], flag: str) -> Axes:
    """Split the `options` of `flag` into keys and values. Commas inside quotes or brackets do not separate."""
    axes: Axes = {}
    for option in options:
        key, values = split_setting(option)
        if not values:
            raise InputError(
                f"Cannot read {flag} {option!r}. Write section/key=a,b,c, as in {flag} optim/lr=1e-3,3e-4."
            )
        if key in axes:
            raise InputError(f"{flag} names {key} twice. Give all its values in one, with commas between them.")
        if outside_the_id(key, patience=True):
            raise InputError(
                f"{flag} {key}: that is outside the id, so its values would all be one run. Set it with -m."
            )
        axes[key] = _values(f"{flag} {key}", values)
    return axes


def points(settings: Settings, axes: Axes, flag: str = "--grid") -> list[GridPoint]:
    """Every combination of the values that `flag` gave in `axes`, over `settings`. The last axis changes fastest.

    If `run/name` is set, each point's name is that name followed by the point's values.
    """
    for key in axes.keys() & settings.keys():
        if settings[key].origin.startswith("--"):
            raise InputError(f"Both {flag} and {settings[key].origin} set {key}. Leave one out.")
    found, name = [], written_text(settings, "run/name")
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        own = {key: Setting(Text(value), flag) for key, value in values.items()}
        if name:
            parts = (f"{key.partition('/')[2]}={Path(value).name or value}" for key, value in sealed(values).items())
            own["run/name"] = Setting("-".join([name, *parts]), flag)
        found.append(GridPoint(values, overlay(settings, own)))
    return found


def name_for(settings: Settings, axes: Axes, identity: dict[str, Any]) -> str:
    """The sweep's name: `run/sweep` in `settings`, else `run/name`, else a generated one.

    The generated name has the keys of `axes` and a digest of the rest of `identity`, the hashed settings of any one
    point. It does not depend on the axes' values, so a grid that grows stays one sweep.
    """
    fixed = {key: value for key, value in flatten(identity).items() if key.lower() not in axes}
    keys = "-".join(sorted(key.partition("/")[2] for key in axes))[:60]
    return written_text(settings, "run/sweep") or written_text(settings, "run/name") or f"{keys}-{digest(fixed)[:6]}"


def _values(option: str, text: str) -> list[str]:
    values, position = [], 0
    while position < len(text):
        if not (match := _VALUE.match(text, position)):
            raise InputError(f"{option}: a quote or a bracket in {text!r} is not closed.")
        values.append(match[1].strip())
        position = match.end()
    if not all(values):
        raise InputError(f"{option}: one of the values is empty. Remove a comma, or write none.")
    return values
