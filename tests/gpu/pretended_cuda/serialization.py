"""A saved or pickled tensor remembers its GPU, so that such a file does not open on a machine without one."""

import torch

from pretended_cuda import memory
from pretended_cuda.driver import device_name, driver


def install():
    """Register with torch.save and torch.load, ahead of their own handlers for the CPU (10) and for CUDA (20)."""
    torch.serialization.register_package(1, _location, _restore)


def _location(storage):
    allocation = memory.allocation_of(storage)
    return allocation and device_name(allocation.gpu)


def _restore(storage, location):
    if not location.startswith("cuda"):
        return None
    memory.allocate(storage, driver.resolve(location))
    return storage
