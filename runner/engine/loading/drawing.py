"""Notice whether some code uses the global random generators."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch

_SCRATCH = torch.zeros((), dtype=torch.int64, device="cpu")
_STATE_READERS = frozenset(["initial_seed", "fork_rng", "get_rng_state", "get_state", "getstate", "get_bit_generator"])


def next_draws() -> tuple[float, float, float]:
    """Equal only for generators in the same states. It advances them."""
    return random.random(), np.random.random_sample(), _SCRATCH.random_().item()


class StateWatch:
    """Notices, at next to no cost, when the block reads a generator's state through its library's usual functions."""

    def __init__(self) -> None:
        self.was_read = False
        # torch.initial_seed, get_rng_state and fork_rng all go through torch.random's name for the generator.
        places = [(torch.random, "default_generator"), (np.random, "get_state"), (random, "getstate")]
        self._swaps = [(vars(module), name, getattr(module, name)) for module, name in places]
        self._spies = [_Spy(self, real) for _, _, real in self._swaps]

    def __enter__(self) -> None:
        for (names, name, _), spy in zip(self._swaps, self._spies, strict=True):
            names[name] = spy

    def __exit__(self, *_: object) -> None:
        for names, name, real in self._swaps:
            names[name] = real


class _Spy:
    def __init__(self, watch: StateWatch, real: Any) -> None:
        self._watch, self._real = watch, real

    def __getattr__(self, name: str) -> Any:
        self._watch.was_read = True
        return getattr(self._real, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._watch.was_read = True
        return self._real(*arguments, **keywords)


@contextmanager
def state_readers() -> Iterator[list[str]]:
    """Lists what the block's functions name that reads a generator without advancing it, as `initial_seed` does."""
    found: list[str] = []

    def watch(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            found.extend(_STATE_READERS.intersection(frame.f_code.co_names))

    if sys.getprofile():  # a profiler is at work, and there can be only one
        yield ["unknown"]
        return
    sys.setprofile(watch)
    try:
        yield found
    finally:
        sys.setprofile(None)
