"""Python's collector walks every object again and again while large libraries load, and finds nothing to free."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused(library: str) -> Iterator[None]:
    """For a block that imports this library. What exists by its end is never walked again, not even at exit."""
    if library in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
