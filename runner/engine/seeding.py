"""Every random number is a function of the run's seed and of what it is for, so no generator's state is ever saved."""

import hashlib
import logging
import random
import struct
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch

_CPU = torch.device("cpu")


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


Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
SEARCH_DEPTH = 6  # a subset of a data set with a list of transforms that each have a generator is 5 deep
SEARCH_WIDTH = 64  # a longer list holds data, not transforms


def find_generators(owner: object) -> list[Generator]:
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


def seed_generators(generators: Sequence[Generator], *parts: int | str) -> None:
    for number, generator in enumerate(generators):
        seed = derive(*parts, number)[1]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)
