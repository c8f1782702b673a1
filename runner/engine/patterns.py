"""Choose weights by regexes, which match from the start of a name."""

import difflib
import re
from collections.abc import Collection, Iterable

from runner.errors import InputError, abridge


def matching(patterns: Iterable[str], names: Collection[str], option: str) -> set[str]:
    """Return the `names` that any of the regexes `patterns` matches from the start.

    A pattern that matches none is taken for a mistake, and the error names `option`, the setting that it came from.
    """
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := {name for name in names if re.match(pattern, name)}):
            raise InputError(f"{option} '{pattern}' matches no weight. {_hint(pattern, names)}")
        chosen |= found
    return chosen


def _hint(pattern: str, names: Collection[str]) -> str:
    if inside := [name for name in names if re.search(pattern, name)]:
        return f"Patterns match from the start of a name: '.*{pattern}' would match {abridge(inside, 3)}."
    stem = re.sub(r"[^\w.]", "", pattern).strip(".")
    nearest = sorted(names, key=lambda name: -difflib.SequenceMatcher(None, stem, name[: len(stem) + 1]).ratio())
    starts = dict.fromkeys(name.partition(".")[0] for name in names)
    return f"The nearest names are {', '.join(nearest[:3])}; names start with {abridge(starts, 10)}."
