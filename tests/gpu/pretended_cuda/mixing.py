"""Which operations may take tensors from several devices, and where their result lives."""

import functools

import torch

from pretended_cuda import memory
from pretended_cuda.driver import device_name

# These look only at the shapes of their other arguments, or copy from them.
_FOLLOW_THE_FIRST = {"expand_as", "view_as", "reshape_as", "new_tensor", "new_zeros", "new_ones", "new_full"}
_FOLLOW_THE_FIRST |= {"new_empty", "_foreach_copy_", "tensor_split", "_pack_padded_sequence"}
# These read a tensor among their arguments as a plain number.
_FACTORIES = {"arange", "linspace", "zeros", "ones", "empty", "full", "eye", "rand", "randn", "randint", "randperm"}
_CONVERTERS = {"tensor", "as_tensor", "asarray"}
_NO_CPU_SCALARS = {"stack", "cat", "concat"}


def result_gpu(name, arguments, tensors):
    """The GPU of an operation that names no device. `tensors` are all those among its arguments."""
    if name in _FACTORIES or not tensors:
        return None
    if name in _CONVERTERS:
        return memory.gpu_of(tensors[0]) if arguments and arguments[0] is tensors[0] else None
    if name in _FOLLOW_THE_FIRST:
        return memory.gpu_of(tensors[0])
    if name in ("__getitem__", "__setitem__"):
        return _indexed_gpu(*arguments)
    devices = {
        gpu
        for tensor in tensors
        if (gpu := memory.gpu_of(tensor)) is not None or tensor.dim() or name in _NO_CPU_SCALARS
    }
    if writes_in_place(name):
        devices.add(memory.gpu_of(tensors[0]))
    return _the_only(devices, name)


@functools.cache
def writes_in_place(name):
    """Whether an operation changes its first argument."""
    operators = "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__iand__", "__ior__"
    return name in operators or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")


def _indexed_gpu(tensor, index, value=None):
    """Indices may always be on the CPU. Assigning to a slice is a copy, which may cross devices."""
    gpu = memory.gpu_of(tensor)
    indices = [part for part in memory.tensors_in([index]) if part.dim()]
    _the_only({gpu} | ({memory.gpu_of(part) for part in indices} - {None}), "indexing")
    if indices and isinstance(value, torch.Tensor) and value.dim():
        _the_only({gpu, memory.gpu_of(value)}, "index_put_")
    return gpu


def _the_only(devices, name):
    if len(devices) > 1:
        found = " and ".join(sorted(map(device_name, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {found}")
    return next(iter(devices), None)
