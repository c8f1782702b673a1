"""The ranks that train one run together, and the collectives between them."""

import atexit
import gc
import importlib
import os
import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")

# Rank 0 may read a large data set or score a large split while the others wait. A rank that dies is noticed at once.
_TIMEOUT = timedelta(hours=3)
_PEER_LOST = re.compile(r"by peer|Connection (closed|reset)|Broken pipe|Socket closed", re.IGNORECASE)


@dataclass(frozen=True)
class Group:
    """This process's place among the ranks. With a world size of 1 it does without torch.distributed.

    Every rank must call each collective, in the same order, or the others hang.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @staticmethod
    def is_launched() -> bool:
        """Whether a launcher such as torchrun started this process as one of a group."""
        return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))

    @classmethod
    def join(cls) -> "Group":
        """Join the group that the environment describes. Its messages go over gloo, so they never wait for a GPU."""
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=_TIMEOUT)
            atexit.register(_leave)
        return cls(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", 0)))

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the only one that writes to the run."""
        return self.rank == 0

    def wrap(self, task: nn.Module, device: torch.device, sync_batchnorm: bool) -> nn.Module:
        """Wrap `task`, which is on `device`, in DistributedDataParallel if there are several ranks.

        With `sync_batchnorm`, its BatchNorm layers on GPUs take their statistics over all ranks.
        """
        if self.world_size == 1:
            return task
        process_group = None
        if device.type == "cuda":
            process_group = dist.new_group(backend="nccl", timeout=_TIMEOUT)
            if sync_batchnorm:
                synchronise_batchnorm(task, process_group)
        # Looking for unused weights lets a task leave a term out, as it can on one process. It also stops DDP from
        # reordering its buckets after the first step, which would change the rounding of a resumed run.
        return DistributedDataParallel(task, process_group=process_group, find_unused_parameters=True)

    def broadcast(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def all_gather(self, value: T) -> list[T]:
        """Return each rank's `value`, in rank order, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def gather(self, value: T) -> list[T]:
        """Return each rank's `value` on rank 0, in rank order, and an empty list on the others."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.gather_object(value, values if self.is_main else None)
        return values if self.is_main else []

    def all_reduce_max(self, *numbers: float) -> list[float]:
        """Return the maximum over the ranks of each of `numbers`."""
        if self.world_size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def broadcast_buffers(self, task: nn.Module) -> None:
        """Give `task` rank 0's buffers on every rank. Its BatchNorm statistics are the ones that get saved."""
        if self.world_size > 1:
            for buffer, value in zip(task.buffers(), self.broadcast([b.cpu() for b in task.buffers()]), strict=True):
                if not self.is_main:
                    buffer.copy_(value)

    def lost_a_peer(self, error: BaseException) -> bool:
        """Whether `error` only follows from another rank's end."""
        is_network = isinstance(error, RuntimeError) and bool(_PEER_LOST.search(str(error)))
        return self.world_size > 1 and (isinstance(error, dist.DistError) or is_network)


def synchronise_batchnorm(module: nn.Module, process_group: Any) -> None:
    """Convert the BatchNorm layers of `module` to SyncBatchNorm over `process_group`, in place.

    torch's converter would strip a subclass of its own `forward`, such as the activation inside timm's layers.
    """
    for name, child in module.named_children():
        if not isinstance(child, _BatchNorm):
            synchronise_batchnorm(child, process_group)
        elif type(child).forward is _BatchNorm.forward:
            setattr(module, name, nn.SyncBatchNorm.convert_sync_batchnorm(child, process_group))
        elif type(child).__module__.startswith("timm."):
            convert = importlib.import_module("timm.layers").convert_sync_batchnorm
            setattr(module, name, convert(child, process_group).train(child.training))


def _leave() -> None:
    """gloo's threads abort the process if they are still there when Python shuts down."""
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


SINGLE_PROCESS = Group()
