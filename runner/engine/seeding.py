"""Every random number is a function of the run's seed and of what it is for, so no generator's state is ever saved."""

import hashlib
import random
import struct

import numpy as np
import torch


def derive(*parts: int | str) -> tuple[int, int, int]:
    """Three unrelated seeds. The libraries all use one algorithm, and would give like numbers from like seeds."""
    return struct.unpack("<QIQ", hashlib.blake2b(repr(parts).encode(), digest_size=20).digest())


def seed_host(*parts: int | str) -> None:
    """Seed Python, NumPy and torch on the CPU."""
    for_python, for_numpy, for_torch = derive(*parts)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)


def seed_all(*parts: int | str, device: torch.device | None = None) -> None:
    seed_host(*parts)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(derive(*parts)[2])
