"""What CUDA knows of a process: how many GPUs it has, which one is current, and whether it was forked."""

import os
import threading

import torch


class Selection(threading.local):
    """The current GPU, and the current stream of each GPU. As in CUDA, every thread has its own."""

    def __init__(self):
        self.gpu, self.streams = 0, {}


class Driver:
    """Throughout this package a GPU is its index, and None is the CPU."""

    def __init__(self):
        self.reset(0)

    def reset(self, count):
        """Become the driver of a process that has `count` GPUs and has not used any."""
        self.count, self.current, self.owner = count, Selection(), None

    def start(self):
        """Note that this process uses CUDA, which a process that was forked from such a one may not."""
        self.owner = self.owner or os.getpid()
        if self.owner != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    def resolve(self, device):
        """The GPU that a torch.device, a string or an index names. A bare `cuda` is the current one."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return None
        if device.index is not None and device.index >= self.count:
            raise RuntimeError(f"CUDA error: invalid device ordinal ({device}, with {self.count} GPUs)")
        return self.current.gpu if device.index is None else device.index

    def chosen(self, device=None):
        """The GPU that the optional argument of a torch.cuda function names."""
        gpu = self.current.gpu if device is None else self.resolve(device)
        if gpu is None:
            raise ValueError(f"Expected a cuda device, but got: {device}")
        return gpu


def device_name(gpu):
    """`cpu` or `cuda:N`."""
    return "cpu" if gpu is None else f"cuda:{gpu}"


driver = Driver()
