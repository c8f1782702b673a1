"""Find the random generators that an object can reach, without walking all of its data or a whole library."""

import gc
import random
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.engine import seeding
from runner.engine.randomness import references

MOST_OBJECTS = 50_000
MOST_RECORDS = 3_000  # how many of those objects may be what looks like data
MOST_GENERATORS = 1_000  # each costs every sample some microseconds
_SHORT = 64  # a longer container is likely to hold data

_Path = tuple["_Path | None", str]  # the path of the owner, and one more step


class Held(NamedTuple):
    """A generator, and the way to it from the object that was searched, such as `.transform.steps[2].rng`."""

    path: str
    generator: seeding.Generator


@dataclass(frozen=True)
class Found:
    """The result of one search."""

    generators: list[Held]
    """Those that can be seeded. The global ones are not among them."""
    unseedable: str | None
    """What else was found, in words, if anything."""
    names: set[str]
    """The names of the globals and attributes that the user's code uses."""
    visited: int
    """The number of objects that were looked at."""


@dataclass(frozen=True)
class Search:
    """A breadth-first search for generators."""

    packages: Collection[str] = ()
    """The installed packages that count as the user's code."""
    hidden: Collection[str] = ()
    """The names of a task's methods that are not followed."""
    ends_at: tuple[type, ...] = ()
    """Neither these classes nor their instances are entered."""

    def __call__(self, owner: object, seeded: Iterable[seeding.Generator] = (), again: bool = False) -> Found:
        """Search from `owner`, and leave out the generators that are `seeded` in another way.

        In a search that is made `again`, paths omit a dict's keys unless they are text. A generator that appears
        late is often kept under the number of its process.
        """
        known = {id(_core(generator)) for generator in (*seeded, *_global_generators())}
        generators, unseedable, names, visited = [], None, set(), 0
        for value, path in self._walk(owner, by_position=not again):
            visited += 1
            if type(value) is FunctionType and references.is_users_function(value, self.packages):
                names.update(references.names_in(value.__code__))
            elif issubclass(type(value), random.SystemRandom):
                unseedable = f"a SystemRandom (at {_spell(path)}), which cannot be seeded"
            elif issubclass(type(value), seeding.Generator) and id(_core(value)) not in known:
                known.add(id(_core(value)))
                generators.append(Held(_spell(path), value))
        if len(generators) > MOST_GENERATORS:
            unseedable = f"more than {MOST_GENERATORS} random generators, which are too many to seed"
        return Found(generators[:MOST_GENERATORS], unseedable, names, visited)

    def _walk(self, owner: object, by_position: bool) -> Iterator[tuple[Any, _Path]]:
        """Code and settings come first. The records of long containers get what is left, up to `MOST_RECORDS`."""
        code: deque[tuple[Any, _Path]] = deque([(owner, (None, ""))])
        data: deque[tuple[Any, _Path]] = deque()
        seen, records = {id(owner): owner}, 0  # it keeps them alive, so that no id is used twice
        for _ in range(MOST_OBJECTS):
            if not (code or data):
                return
            in_data = not code
            value, path = (data if in_data else code).popleft()
            yield value, path
            kind = type(value)
            if issubclass(kind, seeding.Generator) or issubclass(
                value if issubclass(kind, type) else kind, self.ends_at
            ):
                continue
            items = references.items_of(value, by_position)
            attributes = list(references.attributes_of(value, self.packages, self.hidden))
            for group in (items, attributes):
                looks_like_data = _data_test(in_data, len(group) > _SHORT and group is items)
                for step, item in group:
                    if id(item) in seen or references.is_atom(type(item)):
                        continue
                    is_record = looks_like_data(type(item))
                    if not (is_record and records >= MOST_RECORDS):
                        seen[id(item)] = item
                        records += is_record
                        (data if is_record else code).append((item, (path, step)))


def _data_test(in_data: bool, is_long: bool) -> Callable[[type], bool]:
    """Tell records from code among one object's references. In a long container the first of each type is no record."""
    is_record: dict[type, bool] = {}

    def test(kind: type) -> bool:
        if not (in_data or is_long):
            return False
        if kind in is_record:
            return is_record[kind]
        is_dataset = hasattr(kind, "__getitem__") and not issubclass(kind, dict | list | tuple)
        is_callable = any("__call__" in vars(base) for base in kind.__mro__)
        is_record[kind] = not (is_dataset or is_callable or issubclass(kind, seeding.Generator))
        return in_data and is_record[kind]

    return test


def _global_generators() -> list[Any]:
    """These are seeded already. Code reaches them through a bound method such as `random.choice`, or through SciPy."""
    of_python = random.random.__self__  # type: ignore[attr-defined]
    of_numpy = np.random.rand.__self__  # type: ignore[attr-defined]
    return [of_python, of_numpy, torch.default_generator, *torch.cuda.default_generators]


def _core(generator: Any) -> object:
    """What holds a generator's state. Several of NumPy's generators can share one bit generator."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator
    if isinstance(generator, np.random.RandomState):  # it has no public name for its own
        return next(
            (part for part in gc.get_referents(generator) if isinstance(part, np.random.BitGenerator)), generator
        )
    return generator


def _spell(path: _Path | None) -> str:
    steps = []
    while path:
        path, step = path
        steps.append(step)
    return "".join(reversed(steps))
