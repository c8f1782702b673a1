"""Pretended GPUs: CPU tensors that report a `cuda` device, and that refuse what CUDA would refuse.

`operations.py` is the place to start reading. docs/pretended-gpus.md says what this does and does not show.
"""

import threading

from pretended_cuda import cuda_api, generators, nccl, serialization, streams, sync_batchnorm, trace
from pretended_cuda.driver import driver
from pretended_cuda.operations import CudaRules


def install(count):
    """Give this process `count` pretended GPUs. There is no way back, so never call this in pytest's own process."""
    reset(count)
    cuda_api.install()
    nccl.install()
    serialization.install()
    sync_batchnorm.install()
    _cover_new_threads()
    CudaRules().__enter__()


def reset(count):
    """Return to the state of a new process, with `count` GPUs."""
    driver.reset(count)
    for part in (generators, nccl, streams, trace):
        part.reset()


def _cover_new_threads():
    """A torch function mode holds only in the thread that entered it."""
    start = threading.Thread.start

    def start_under_the_rules(thread):
        thread.run = _under_the_rules(thread.run)
        start(thread)

    threading.Thread.start = start_under_the_rules


def _under_the_rules(function):
    def covered():
        with CudaRules():
            function()

    return covered
