"""Seeds for every use of randomness.

Each is derived from labels: the run's seed, what the numbers are for, and a step or an index. So no generator's state
is ever saved. The labels decide the weights of released runs, and must never change.
"""

import functools
import hashlib
import logging
import random
import struct
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch


def derive(*labels: int | str) -> tuple[int, int, int]:
    """Hash the labels into seeds for Python, NumPy and torch.

    The three libraries use one algorithm, and would give like numbers from like seeds.
    """
    return struct.unpack("<QIQ", hashlib.blake2b(repr(labels).encode(), digest_size=20).digest())


def seed_host(*labels: int | str) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU from the labels."""
    for_python, for_numpy, for_torch = derive(*labels)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)


def seed_all(*labels: int | str, device: torch.device | None = None) -> None:
    """Seed the host's generators from the labels, and that of `device` too."""
    seed_host(*labels)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(derive(*labels)[2])


def reset_host() -> None:
    """Put the host's global generators into one known state, for `was_drawn_from`."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def was_drawn_from() -> bool:
    """Whether any of the host's global generators has been used since `reset_host`. Asking uses them."""
    return (random.random(), np.random.random_sample(), _draw(torch.default_generator)) != _first_draws()


@functools.cache
def _first_draws() -> tuple[float, float, float]:
    return random.Random(0).random(), np.random.RandomState(0).random_sample(), _draw(torch.Generator().manual_seed(0))


def _draw(generator: torch.Generator) -> float:
    return torch.rand((), generator=generator, dtype=torch.float64, device="cpu").item()


Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
SEARCH_DEPTH = 6  # a subset of a data set with a list of transforms that each have a generator is 5 deep
SEARCH_WIDTH = 64  # a longer list holds data, not transforms


def find_generators(owner: object) -> list[Generator]:
    """Find the random generators among the attributes of `owner`, such as a data set's `self.rng`."""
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


def seed_generators(generators: Sequence[Generator], *labels: int | str) -> None:
    """Seed each of `generators` from the labels and its place in the list."""
    for number, generator in enumerate(generators):
        seed = derive(*labels, number)[1]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)
