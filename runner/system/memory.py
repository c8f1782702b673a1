"""Settings of Python's garbage collector and of glibc's allocator that spare a run needless work."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_FROM_THE_HEAP = 32 * 2**20  # glibc's limit


@contextmanager
def gc_paused(library: str) -> Iterator[None]:
    """Pause the garbage collector for a block that imports `library`, unless that is loaded already.

    The collector would walk every object again and again while a large library loads, and find nothing to free. What
    exists by the block's end is never walked again, not even at exit.
    """
    if library in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Tell glibc to keep freed memory inside the block, unless the user has configured the allocator.

    It would otherwise hand a step's activations back to the kernel, and the next step would fault every page in again.
    """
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
