"""Every torch operation passes through here: it is checked, run on the CPU, and its result is marked with its GPU."""

import functools

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pretended_cuda import autocast, determinism, generators, memory, mixing, trace, transfers
from pretended_cuda.driver import device_name, driver
from pretended_cuda.streams import stream_of

# These touch no tensor's contents, so they are allowed on any stream and after a fork.
_METADATA = {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "data_ptr", "storage_offset"}
_METADATA |= {"is_contiguous", "is_floating_point", "is_complex", "untyped_storage", "is_set_to", "__len__", "__hash__"}
_METADATA |= {"_has_compatible_shallow_copy_type", "__set__", "__reduce_ex__", "device", "_parse_to"}
_WAIT_FOR_THE_GPU = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}


class CudaRules(TorchFunctionMode):
    """While a handler runs the mode is off, so the code below sees plain CPU tensors."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        """Take one call of a torch function, a tensor's method or a tensor's property."""
        options, name = options or {}, getattr(function, "__name__", "")
        if function in _REPLACED:
            return _REPLACED[function](*arguments, **options)
        if name in _METADATA:
            return function(*arguments, **options)
        if name in ("__get__", "__deepcopy__"):  # such as `.grad`, which backward makes out of this mode's sight
            value = function(*arguments, **options)
            return _placed(value, memory.gpu_of(arguments[0]), arguments[:1]) if isinstance(value, Tensor) else value
        return _run(function, name, arguments, options)


def _run(function, name, arguments, options):
    tensors = memory.tensors_in([*arguments, *options.values()])
    if options.get("device") is None:
        gpu = mixing.result_gpu(name, arguments, tensors)
    elif name in ("as_tensor", "asarray") and isinstance(arguments[0], Tensor):
        return transfers.to(arguments[0], device=options["device"], dtype=options.get("dtype"))
    elif (gpu := driver.resolve(options["device"])) is not None:
        options = options | {"device": "cpu"}
    if options.get("pin_memory"):
        return memory.pin(function(*arguments, **options | {"pin_memory": False}))
    for allocation in _allocations(tensors):
        allocation.check_use()
    result = function(*arguments, **options) if gpu is None else _run_on(gpu, function, name, arguments, options)
    trace.note(name, gpu, result.dtype if isinstance(result, Tensor) else None)
    return _placed(result, gpu, tensors)


def _run_on(gpu, function, name, arguments, options):
    call = functools.partial(function, *arguments, **options)
    if generators.DRAWS.match(name):
        call = functools.partial(generators.draw_on, gpu, call, options.get("generator"))
    with determinism.as_on_cuda():
        result = autocast.as_on_cuda(name, call)
    if mixing.writes_in_place(name):
        for allocation in _allocations(memory.tensors_in(arguments[:1])):
            allocation.write()
    if name in _WAIT_FOR_THE_GPU:
        stream_of(gpu).synchronize()
    return result.clone() if name in ("as_tensor", "asarray") and "device" in options else result  # not NumPy's memory


def _allocations(tensors):
    return [allocation for tensor in tensors if (allocation := memory.allocation_of(memory.storage_of(tensor)))]


def _placed(result, gpu, inputs):
    """Put the new tensors of a result on a GPU. A view of an input stays where that is."""
    if gpu is not None:
        for storage in map(memory.storage_of, memory.tensors_in([result])):
            if not memory.allocation_of(storage) and id(storage) not in map(id, map(memory.storage_of, inputs)):
                memory.allocate(storage, gpu)
    return result


def _device(tensor):
    gpu = memory.gpu_of(tensor)
    return tensor.device if gpu is None else torch.device("cuda", gpu)


def _numpy(tensor, force=False):
    return (transfers.cpu(tensor) if force else _only_on_the_cpu(tensor, "convert to numpy")).numpy(force=force)


def _only_on_the_cpu(tensor, action):
    if (gpu := memory.gpu_of(tensor)) is not None:
        raise TypeError(f"Cannot {action} a tensor on {device_name(gpu)}. Use Tensor.cpu() first")
    return tensor


def _pin_memory(tensor):
    trace.note("pin_memory", None)
    return memory.pin(_only_on_the_cpu(tensor, "pin").clone())


_REPLACED = {
    Tensor.device.__get__: _device,
    Tensor.is_cuda.__get__: lambda tensor: _device(tensor).type == "cuda",
    Tensor.is_cpu.__get__: lambda tensor: _device(tensor).type == "cpu",
    Tensor.get_device: lambda tensor: -1 if (gpu := memory.gpu_of(tensor)) is None else gpu,
    Tensor.to: transfers.to,
    Tensor.type_as: transfers.to,
    Tensor.cpu: transfers.cpu,
    Tensor.cuda: transfers.cuda,
    Tensor.copy_: transfers.copy_,
    Tensor.numpy: _numpy,
    Tensor.__array__: lambda tensor, dtype=None: _only_on_the_cpu(tensor, "convert to numpy").__array__(dtype),
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: memory.is_pinned,
}
