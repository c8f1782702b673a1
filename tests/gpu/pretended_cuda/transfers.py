"""Copies between devices: `to`, `cpu`, `cuda`, `type_as` and `copy_`."""

import torch

from pretended_cuda import memory
from pretended_cuda.driver import driver
from pretended_cuda.streams import stream_of


def to(tensor, *arguments, copy=False, **options):
    """As Tensor.to."""
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
    source = target = memory.gpu_of(tensor)
    if arguments and isinstance(arguments[0], torch.Tensor):
        target = memory.gpu_of(arguments[0])
    elif device is not None:
        target = driver.resolve(device)
    real = "cpu" if device is None or device.type == "cuda" else device
    result = tensor.to(
        tensor.device if device is None else real,
        dtype,
        copy=copy or target != source,
        memory_format=layout or torch.preserve_format,
    )
    if result is tensor:
        return tensor
    _read(tensor)
    if target is not None:
        memory.allocate(memory.storage_of(result), target)
    elif source is not None:
        _arrive(memory.pin(result) if non_blocking else result, source, non_blocking)
    return result


def cpu(tensor, **options):
    """As Tensor.cpu."""
    return to(tensor, "cpu", **options)


def cuda(tensor, device=None, non_blocking=False, **options):
    """As Tensor.cuda."""
    return to(tensor, torch.device("cuda", driver.chosen(device)), **options)


def copy_(target, source, non_blocking=False):
    """As Tensor.copy_."""
    if not isinstance(source, torch.Tensor):
        return target.copy_(source)
    _read(source)
    _read(target)
    target.copy_(source)
    if allocation := memory.allocation_of(memory.storage_of(target)):
        allocation.write()
    elif (gpu := memory.gpu_of(source)) is not None:
        _arrive(target, gpu, non_blocking and memory.is_pinned(target))
    return target


def _read(tensor):
    if allocation := memory.allocation_of(memory.storage_of(tensor)):
        allocation.check_use()


def _arrive(tensor, gpu, later):
    """A copy to the host that does not block holds rubbish until the host has waited for it."""
    if not later:
        stream_of(gpu).synchronize()
        return
    contents, values = tensor.data, tensor.data.clone()
    contents.fill_(float("nan") if tensor.is_floating_point() else 111)
    stream_of(gpu).deliver_later(lambda: contents.copy_(values))
