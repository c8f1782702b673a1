"""Seeds for every use of randomness.

Each is derived from labels: the run's seed, what the numbers are for, and a step or an index. So no generator's state
is ever saved. The labels decide the weights of released runs, and must never change.
"""

import functools
import hashlib
import logging
import pickle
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
    python, numpy, state = _after_reset()
    return not (
        random.random() == python
        and np.random.random_sample() == numpy
        and torch.default_generator.get_state().equal(state)
    )


def next_draws() -> tuple[float, float, float]:
    """Draw from each of the host's global generators. The numbers are equal only for equal states."""
    return random.random(), np.random.random_sample(), torch.rand((), dtype=torch.float64, device="cpu").item()


@functools.cache
def _after_reset() -> tuple[float, float, torch.Tensor]:
    """Python's and NumPy's first draws, and torch's state: of each library, what is the quickest to ask for."""
    state = torch.Generator().manual_seed(0).get_state()
    return random.Random(0).random(), np.random.RandomState(0).random_sample(), state


_Numbered = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
Generator = _Numbered | np.random.BitGenerator
SEARCH_DEPTH = 6
SEARCH_WIDTH = 64


def find_generators(owner: object) -> list[Generator]:
    """List the generators among the nearer attributes of `owner`, such as a data set's `self.rng`.

    Their places in this list are part of released runs' seeds, so what it holds must never change. `randomness` finds
    all the others, and seeds them by their paths.
    """
    found: dict[int, Generator] = {}
    level = [owner]
    for _ in range(SEARCH_DEPTH):
        inner: dict[int, object] = {}
        for value in level:
            if isinstance(value, _Numbered):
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
        seed_generator(generator, *labels, number)


def seed_generator(generator: Generator, *labels: int | str) -> None:
    """Seed one `generator`, of any of the three libraries, from the labels."""
    seed = derive(*labels)[1]
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        try:
            generator.seed(seed)
        except TypeError:  # a RandomState seeds itself only if its bit generator is the default one
            if not isinstance(generator, np.random.RandomState):
                raise
            generator.set_state(getattr(np.random, generator.get_state(legacy=False)["bit_generator"])(seed).state)


def state_of(generator: Generator) -> object:
    """The state of `generator`, in a form that can be compared. It changes with each draw."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps((generator.bit_generator if isinstance(generator, np.random.Generator) else generator).state)
