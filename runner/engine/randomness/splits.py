"""Seed what a split's data set and the task's `collate` draw from."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from runner.engine import seeding
from runner.engine.randomness.loads import FIRST_LOADS, Labels, RepeatCheck, SeededLoads
from runner.engine.randomness.search import Search

T = TypeVar("T")

_FIRST_BATCHES = 8


class SplitSeeder:
    """Loads the samples and batches of one split under seeds that follow from their labels.

    Args:
        name: The split's name.
        dataset: Its data set.
        search: Finds the generators in a user's code. It is None for a built-in task, which holds none.
    """

    def __init__(self, name: str, dataset: Any, search: Search | None) -> None:
        self.dataset, self.search = dataset, search
        self.numbered: Sequence[seeding.Generator] = seeding.find_generators(dataset)
        self._sample_check = RepeatCheck(f"The {name} split", FIRST_LOADS)
        self._collate_check = RepeatCheck(f"The task's collate, or the {name} split,", _FIRST_BATCHES)
        self._parts: dict[int, SeededLoads] = {}
        self._collating: SeededLoads | None = None

    @functools.cached_property
    def holds_generators(self) -> bool:
        """Whether the data set can reach any generator but the global ones."""
        if self.numbered or self.search is None:
            return bool(self.numbered)
        found = self.search(self.dataset)
        return bool(found.generators or found.unseedable)

    def sample(self, labels: Labels, index: int, load: Callable[[int], T]) -> T:
        """Return `load(index)`, with every generator that it uses seeded from the `labels`."""

        def seed() -> int:
            seeding.seed_host(*labels)
            seeding.seed_generators(self.numbered, *labels)
            return index

        if self.search is None or type(part := _part_with(self.dataset, index)) in (TensorDataset, list, tuple):
            return load(seed())
        if id(part) not in self._parts:
            self._parts[id(part)] = SeededLoads(part, self.search, self.numbered, self._sample_check)
        return self._parts[id(part)].load(labels, seed, load)

    def batch(self, labels: Labels, samples: Callable[[], list[Any]], collate: Callable[..., T], step: int | None) -> T:
        """Return `collate(samples(), step)`, with every generator that `collate` uses seeded from the `labels`."""

        def load() -> list[Any]:
            loaded = samples()
            seeding.seed_host(*labels)
            return loaded

        if self.search is None:
            return collate(load(), step)
        if self._collating is None or self._collating.owner != collate:
            search = dataclasses.replace(self.search, ends_at=(Dataset,))
            self._collating = SeededLoads(collate, search, self.numbered, self._collate_check)
        return self._collating.load(labels, load, lambda loaded: collate(loaded, step))


def _part_with(dataset: Any, index: int) -> Any:
    """Look through torch's wrappers, so that a sample does not pay for the generators of a thousand other parts."""
    while type(dataset) in (Subset, ConcatDataset):
        if type(dataset) is Subset:
            dataset, index = dataset.dataset, dataset.indices[index]
        else:
            index = int(index) % len(dataset)
            number = bisect.bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[number], index - (dataset.cumulative_sizes[number - 1] if number else 0)
    return dataset
