"""Make each load of a sample or a batch a function of its labels alone, and say so where it is not."""

import logging
import mmap
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from runner.engine import seeding
from runner.engine.randomness.digest import digest
from runner.engine.randomness.search import Held, Search

log = logging.getLogger(__name__)

T = TypeVar("T")
Labels = tuple[int | str, ...]

FIRST_LOADS = 32  # a draw with two outcomes, such as a flip, gives itself away only in every other load
_CHECK_SECONDS = 1.0
_SEARCHED_OBJECTS = 10_000
_MOST_RELOADS = 16
_IN_DOUBT = "This run may not be exact"
_CAUSES = (
    "It may make a generator without a seed, as `np.random.default_rng()` does, read the clock, count its calls, or "
    "change its data in place."
)


class RepeatCheck:
    """Decides which loads are repeated and compared, and warns once. Loader workers that are forked later share it.

    `subject` says what is loaded, as in `The train split`. The `first` loads are repeated as long as that has taken
    less than a second in all. After them, only each load whose number is a power of 4 is.
    """

    def __init__(self, subject: str, first: int) -> None:
        self.subject, self.first = subject, first
        # The loads so far, the seconds spent on repeats, the loads that seemed cached, and whether it has warned.
        self._shared = memoryview(mmap.mmap(-1, 32)).cast("d")

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy start afresh."""
        return RepeatCheck, (self.subject, self.first)

    def is_due(self) -> bool:
        """Count a load, and say whether to repeat it."""
        shared = self._shared
        shared[0] = number = shared[0] + 1
        return not shared[3] and ((number <= self.first and shared[1] < _CHECK_SECONDS) or is_milestone(int(number)))

    def compare(self, loaded: Any, reload: Callable[[], Any], states: Callable[[], Any]) -> None:
        """Warn unless `reload` gives what was just `loaded`, and leaves the generators in the same `states`."""
        began, expected_states = time.monotonic(), states()
        try:
            expected, again = digest(loaded), digest(reload())
        except Exception as error:  # the first load worked, so the run can go on
            self.warn(f"could not be loaded twice and compared ({type(error).__name__}: {error}).", _IN_DOUBT)
            return
        if again != expected:
            self.warn(f"gives something else when the same load is repeated under the same seeds. {_CAUSES}")
        elif states() != expected_states:
            self._shared[2] += 1
            if self._shared[2] > 1:  # a single time, it may have set itself up
                self.warn(
                    "draws random numbers only the first time that it loads a sample, as if it cached the result."
                )
        self._shared[1] += time.monotonic() - began

    def warn(self, finding: str, verdict: str = "This run is not exact") -> None:
        """Report a `finding` about the subject, and the `verdict` on the run, unless one was reported before."""
        if not self._shared[3]:
            self._shared[3] = 1
            log.warning(
                "%s: a pause, other workers or a rerun may change its results. %s %s", verdict, self.subject, finding
            )


class SeededLoads:
    """Seeds the generators that `owner`, a data set or a collate function, draws from.

    A generator that the `search` finds is left alone until a load draws from it. That load is then repeated with the
    generator seeded, as every later one is. So one that is never used changes nothing, and neither does one that only
    fills a table at the first load. The search is repeated too, since a generator may be made at the first load.

    Args:
        owner: Where the search begins.
        search: Finds the generators.
        numbered: The generators that are seeded for each sample by their number, and so not here.
        check: Compares some loads with a repeat.
    """

    def __init__(
        self, owner: object, search: Search, numbered: Sequence[seeding.Generator], check: RepeatCheck
    ) -> None:
        self.owner, self.search, self.numbered, self.check = owner, search, numbered, check
        found = search(owner, numbered)
        self._unused, self._used = found.generators, list[Held]()
        self._replaced: set[str] = set()  # the paths at which each load puts a new generator
        self._process = self._loads = self._searched_loads = self._visited = 0
        if found.unseedable:
            check.warn(f"holds {found.unseedable}.", _IN_DOUBT)

    def load(self, labels: Labels, prepare: Callable[[], Any], finish: Callable[[Any], T]) -> T:
        """Return `finish(prepare())`. `prepare` also seeds the global generators; the owner's follow from `labels`."""
        if self._process != os.getpid():  # a data set may make new generators in each worker
            self._process, self._loads, self._searched_loads, self._visited = os.getpid(), 0, 0, 0
        self._loads += 1
        searches = (self._loads <= FIRST_LOADS and self._visited < _SEARCHED_OBJECTS) or is_milestone(self._loads)
        result, drew = self._attempt(labels, prepare, finish)
        made = self._search_again() if searches else []
        for _ in range(_MOST_RELOADS):
            if not (drew or made):
                break
            result, drew = self._attempt(labels, prepare, finish)
            made = self._after_reload(made) if searches else []
        if searches:
            self._searched_loads = self._loads
        if self.check.is_due():
            self.check.compare(result, lambda: self._attempt(labels, prepare, finish)[0], self._states)
        return result

    def _attempt(self, labels: Labels, prepare: Callable[[], Any], finish: Callable[[Any], T]) -> tuple[T, bool]:
        """Load once. Also says whether that drew from a generator which was unused so far, and so not seeded."""
        prepared = prepare()
        for path, generator in self._used:
            seeding.seed_generator(generator, *labels, path)
        if not self._unused:
            return finish(prepared), False
        before = [seeding.state_of(held.generator) for held in self._unused]
        result = finish(prepared)
        drawn = [
            held for held, old in zip(self._unused, before, strict=True) if seeding.state_of(held.generator) != old
        ]
        if drawn:
            self._used += drawn
            self._unused = [held for held in self._unused if held not in drawn]
        return result, bool(drawn)

    def _search_again(self) -> list[Held]:
        """Return the generators that were made since the last search, and count them as used. Forget those gone."""
        found = self.search(self.owner, self.numbered, again=True)
        self._visited += found.visited
        present = {id(held.generator) for held in found.generators}
        self._used = [held for held in self._used if id(held.generator) in present]
        self._unused = [held for held in self._unused if id(held.generator) in present]
        known = {id(held.generator) for held in self._used + self._unused}
        made = [held for held in found.generators if id(held.generator) not in known]
        self._used += made
        return made

    def _after_reload(self, made: list[Held]) -> list[Held]:
        """The generators that a reload made in turn, but for those that each load replaces, which need no seed."""
        paths = {held.path for held in self._used}
        further = self._search_again()
        self._replaced |= {held.path for held in further} & paths
        lasting = [held for held in made if held in self._used]
        if lasting and self._searched_loads < self._loads - 1:
            self.check.warn(
                f"made a generator (at {lasting[0].path}) too late for it to be seeded in time. Make it in `__init__`.",
                _IN_DOUBT,
            )
        return [held for held in further if held.path not in paths]

    def _states(self) -> list[object]:
        generators = [*self.numbered, *(held.generator for held in self._used if held.path not in self._replaced)]
        return [seeding.next_draws(), *map(seeding.state_of, generators)]


def is_milestone(number: int) -> bool:
    """Whether `number` is a power of 4. Doing something only then costs next to nothing, however long the run."""
    return number.bit_count() == 1 and number.bit_length() % 2 == 1
