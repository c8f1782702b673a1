"""Every random number is a function of the run's seed and of what it is for, so no generator's state is ever saved."""

import hashlib
import logging
import random
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch

_CPU = torch.device("cpu")
_SCRATCH = torch.zeros((), dtype=torch.int64, device="cpu")
_STATE_READERS = frozenset(["initial_seed", "get_rng_state", "get_state", "getstate", "get_bit_generator"])


def derive(*parts: int | str) -> tuple[int, int, int]:
    """Three unrelated seeds. The libraries all use one algorithm, and would give like numbers from like seeds."""
    return struct.unpack("<QIQ", hashlib.blake2b(repr(parts).encode(), digest_size=20).digest())


def seed_host(*parts: int | str) -> None:
    """Seed Python, NumPy and torch on the CPU. With no parts, it is only to put them in a known state."""
    for_python, for_numpy, for_torch = derive(*parts) if parts else (1, 2, 3)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)


def seed_all(*parts: int | str, device: torch.device | None = None) -> None:
    seed_host(*parts)
    if device is not None and device != _CPU:
        torch.get_device_module(device).manual_seed(derive(*parts)[2])


def next_draws() -> tuple[float, float, float]:
    """Equal only for generators in the same states. It advances them."""
    return random.random(), np.random.random_sample(), _SCRATCH.random_().item()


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


Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
SEARCH_DEPTH = 6  # a subset of a data set with a list of transforms that each have a generator is 5 deep
SEARCH_WIDTH = 64  # a longer list holds data, not transforms


def own_generators(owner: object) -> list[Generator]:
    """The generators among an object's attributes, such as a data set's `self.rng` or its transforms'."""
    found: dict[int, Generator] = {}
    level = [owner]
    for _ in range(SEARCH_DEPTH):
        inner: dict[int, object] = {}
        for value in level:
            if isinstance(value, Generator):
                found.setdefault(id(value), value)
            elif isinstance(value, list | tuple | dict):
                items = (value.values() if isinstance(value, dict) else value) if len(value) <= SEARCH_WIDTH else ()
                inner |= {id(item): item for item in items}
            elif not isinstance(value, type | ModuleType | logging.Logger):
                inner |= {id(item): item for item in getattr(value, "__dict__", {}).values()}
        level = list(inner.values())
    return list(found.values())


def seed_own(generators: Sequence[Generator], *parts: int | str) -> None:
    for number, generator in enumerate(generators):
        seed = derive(*parts, number)[1]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)
