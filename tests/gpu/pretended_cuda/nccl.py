"""An NCCL group is a gloo group that takes only GPU tensors, and only from ranks that each have their own GPU."""

import functools
import inspect

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pretended_cuda import memory, trace

_COLLECTIVES = "all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "gather", "scatter"
_groups = {}  # each NCCL group, with this rank's GPU once the group has been used


def install():
    """Wrap the functions that make groups and those that use them."""
    dist.init_process_group = _over_gloo(dist.init_process_group)
    dist.new_group = _over_gloo(dist.new_group)
    for name in _COLLECTIVES:
        setattr(dist, name, _checked(getattr(dist, name)))
    construct = DistributedDataParallel.__init__

    def checked_construct(self, module, *arguments, **options):
        """DDP reduces gradients from C++, so its tensors are checked here, once."""
        given = inspect.signature(construct).bind(self, module, *arguments, **options).arguments
        _check("DistributedDataParallel", given.get("process_group"), [*module.parameters(), *module.buffers()])
        construct(self, module, *arguments, **options)

    DistributedDataParallel.__init__ = checked_construct


def reset():
    """Forget every group."""
    _groups.clear()


def _over_gloo(create):
    @functools.wraps(create)
    def wrapped(*arguments, **options):
        call = inspect.signature(create).bind(*arguments, **options)
        if call.arguments.get("backend") != "nccl":
            return create(*arguments, **options)
        call.arguments["backend"] = "gloo"
        group = create(*call.args, **call.kwargs)
        _groups[group or dist.group.WORLD] = None
        return group

    return wrapped


def _checked(collective):
    signature = inspect.signature(collective)

    @functools.wraps(collective)
    def wrapped(*arguments, **options):
        given = signature.bind(*arguments, **options).arguments
        if not _in_backward():
            _check(collective.__name__, given.get("group"), memory.tensors_in(given.values()))
        return collective(*arguments, **options)

    return wrapped


def _in_backward():
    """Tensors that are made during backward are not marked with their GPU."""
    return torch._C._current_graph_task_id() != -1


def _check(name, group, tensors):
    group = group or dist.group.WORLD
    if group not in _groups:
        return
    gpus = {memory.gpu_of(tensor) for tensor in tensors}
    if None in gpus:
        raise RuntimeError(f"No backend type associated with device type cpu: {name} gave NCCL a CPU tensor")
    if _groups[group] is None:
        _groups[group], taken = min(gpus), [None] * group.size()
        dist.all_gather_object(taken, _groups[group], group)
        if len(set(taken)) < len(taken):
            raise RuntimeError(f"Duplicate GPU detected: the ranks of an NCCL group are on the GPUs {taken}")
    if gpus != {_groups[group]}:
        raise RuntimeError(f"This rank's NCCL group is on GPU {_groups[group]}, but {name} has tensors on {gpus}")
    trace.note(f"nccl.{name}", _groups[group])
