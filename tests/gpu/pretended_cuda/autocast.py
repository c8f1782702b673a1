"""`torch.autocast("cuda")` runs as it is, and the CPU's autocast does the casting for it."""

import torch


def as_on_cuda(name, call):
    """Make one GPU operation's call with CUDA's autocast state in place of the CPU's, so that the two stay apart."""
    on_cuda, on_cpu = torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")
    if not (on_cuda or on_cpu):
        return call()
    if on_cuda and name == "binary_cross_entropy":
        raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast")
    cpu_dtype = torch.get_autocast_dtype("cpu")
    _set(on_cuda, torch.get_autocast_dtype("cuda"))
    try:
        return call()
    finally:
        _set(on_cpu, cpu_dtype)


def _set(enabled, dtype):
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)
