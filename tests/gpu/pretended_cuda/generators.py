"""Each GPU draws from a generator of its own, which seeding the CPU's does not reach."""

import collections
import re

import torch

from pretended_cuda.driver import driver

DRAWS = re.compile(r"rand|.*dropout|bernoulli|multinomial|poisson|(normal|uniform|exponential)_?$|gumbel|rrelu")
"""Matches the names of the operations that draw random numbers."""

_generators = collections.defaultdict(torch.Generator)


def reset():
    """Forget every seed."""
    _generators.clear()


def draw_on(gpu, call, generator):
    """Make one operation's call with a GPU's state in the CPU's generator. `generator` is the one that it names."""
    if generator is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(_generators[gpu].get_state())
    try:
        return call()
    finally:
        _generators[gpu].set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host)


def manual_seed(seed):
    """As torch.cuda.manual_seed, which seeds only the current GPU."""
    _seed(driver.current.gpu, seed)


def manual_seed_all(seed):
    """As torch.cuda.manual_seed_all."""
    for gpu in range(driver.count):
        _seed(gpu, seed)


def get_rng_state(device=None):
    """As torch.cuda.get_rng_state."""
    return _generators[driver.chosen(device)].get_state()


def set_rng_state(state, device=None):
    """As torch.cuda.set_rng_state."""
    _generators[driver.chosen(device)].set_state(state)


def _seed(gpu, seed):
    _generators[gpu].manual_seed(seed ^ 1)  # a GPU and the CPU draw different numbers from one seed
