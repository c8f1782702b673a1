"""The functions of `torch.cuda` and `torch.accelerator`. One that is not listed fails as it does without a GPU."""

import contextlib
import importlib
import os
import types

import torch

from pretended_cuda import generators, memory, streams
from pretended_cuda.driver import driver

NAME = "Pretended GPU"
ARCH_LIST = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"


def install():
    """Replace those functions."""
    importlib.import_module("torch._dynamo")  # as it loads, it makes a table of the real ones
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: driver.count,
        current_device=lambda: driver.current.gpu,
        set_device=_set_device,
        device=_on_device,
        get_device_name=_answer(NAME),
        get_device_capability=_capability,
        get_device_properties=_properties,
        get_arch_list=lambda: os.environ.get("PRETENDED_ARCH_LIST", ARCH_LIST).split(),
        is_bf16_supported=lambda including_emulation=True: True,
        max_memory_allocated=_answer(0),
        empty_cache=lambda: None,
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.using,
        current_stream=streams.current_stream,
        synchronize=streams.synchronize,
        is_current_stream_capturing=lambda: False,
        manual_seed=generators.manual_seed,
        manual_seed_all=generators.manual_seed_all,
        get_rng_state=generators.get_rng_state,
        set_rng_state=generators.set_rng_state,
    )
    vars(torch.accelerator).update(
        is_available=torch.cuda.is_available,
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        current_device_index=torch.cuda.current_device,
        set_device_index=_set_device,
        current_stream=streams.current_stream,
        synchronize=streams.synchronize,
    )
    torch.Tensor.record_stream = memory.record_stream  # the real one refuses our streams before a mode hears of it
    torch.compiler.set_stance("force_eager")  # torchvision compiles its deterministic RoIAlign
    _group_by_pretended_device()


def _answer(value):
    def ask(device=None):
        driver.start()
        driver.chosen(device)
        return value

    return ask


def _capability(device=None):
    """PRETENDED_CAPABILITIES gives one for each GPU, as in `8.0 6.1`."""
    driver.start()
    listed = os.environ.get("PRETENDED_CAPABILITIES", "8.0 " * driver.count).split()
    return tuple(map(int, listed[driver.chosen(device)].split(".")))


def _properties(device=None):
    major, minor = _capability(device)
    return types.SimpleNamespace(name=NAME, major=major, minor=minor)


def _set_device(device):
    driver.start()
    driver.current.gpu = driver.chosen(device)


@contextlib.contextmanager
def _on_device(device):
    before = driver.current.gpu
    _set_device(device)
    try:
        yield
    finally:
        driver.current.gpu = before


def _group_by_pretended_device():
    """Optimizers and gradient clipping ask C++ for their tensors' device, and it would answer `cpu`."""
    group = torch._C._group_tensors_by_device_and_dtype

    def regroup(lists, with_indices=False):
        return {(found[0][0][0].device, dtype): found for (_, dtype), found in group(lists, with_indices).items()}

    torch._C._group_tensors_by_device_and_dtype = regroup
