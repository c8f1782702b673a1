"""Settings of the whole process that hold while a run trains."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_FROM_THE_HEAP = 32 * 2**20  # glibc's limit


@contextmanager
def threads_within(most: int) -> Iterator[None]:
    """Unless OMP_NUM_THREADS has settled it."""
    before = torch.get_num_threads()
    lowered = before > most and "OMP_NUM_THREADS" not in os.environ
    if lowered:
        torch.set_num_threads(most)
    try:
        yield
    finally:
        if lowered:
            torch.set_num_threads(before)


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """glibc would hand a step's activations back to the kernel, and the next step would fault every page in again."""
    if platform.libc_ver()[0] != "glibc" or any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MOST_FROM_THE_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MOST_FROM_THE_HEAP)  # where glibc's own rule ends up
        libc.malloc_trim(0)


@contextmanager
def kernels(deterministic: bool) -> Iterator[None]:
    """Repeatable kernels, or the fastest ones."""
    before = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before[1]
        if deterministic:
            torch.use_deterministic_algorithms(before[0])
