"""`torch.autocast("cuda")` runs as it is, and the CPU's autocast does the casting for it."""

import contextlib

import torch


@contextlib.contextmanager
def as_on_cuda(name):
    """For one operation on a GPU, give the CPU's autocast the state of CUDA's. So neither touches the other's work."""
    enabled = torch.is_autocast_enabled("cuda")
    if enabled and name == "binary_cross_entropy":
        raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast")
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    _set(enabled, torch.get_autocast_dtype("cuda"))
    try:
        yield
    finally:
        _set(*before)


def _set(enabled, dtype):
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)
