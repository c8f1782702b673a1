"""A record of what ran where, so that a test can tell that the GPU path was taken.

Each distinct operation is one JSON line in the file that PRETENDED_GPUS_TRACE names. It is written at once, because
ranks end without running exit handlers.
"""

import json
import os
from pathlib import Path

from pretended_cuda.driver import device_name

_seen = set()


def reset():
    """Begin a new record."""
    _seen.clear()


def note(name, gpu, dtype=None):
    """Record that the operation `name` ran on a GPU, or on the CPU, and gave a result of this type."""
    if (name, gpu, dtype) in _seen:
        return
    _seen.add((name, gpu, dtype))
    if path := os.environ.get("PRETENDED_GPUS_TRACE"):
        line = [int(os.environ.get("RANK", 0)), name, device_name(gpu), dtype and str(dtype).removeprefix("torch.")]
        with Path(path).open("a") as file:
            file.write(json.dumps(line) + "\n")
