"""Where a run computes, in how many processes, and at what precision."""

import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.config.standard import SystemSection
from runner.errors import InputError
from runner.store.machine import usable_cores, usable_memory

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Placement:
    kind: str
    processes: int
    workers: int
    precision: str

    def device(self, local_rank: int) -> torch.device:
        if self.kind != "cuda":
            return torch.device(self.kind)
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.kind, _HALF[self.precision]) if self.precision in _HALF else nullcontext()

    def gpus(self) -> list[str]:
        return [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())] if self.kind == "cuda" else []


def place(system: SystemSection, precision: str, processes: int | None = None) -> Placement:
    """`processes` overrides the config where the number is settled already, as under torchrun."""
    gpus = torch.cuda.device_count() if system.device in ("auto", "cuda") and torch.cuda.is_available() else 0
    kind = ("cuda" if gpus else "cpu") if system.device == "auto" else system.device
    if (kind == "cuda" and not gpus) or (kind == "mps" and not torch.backends.mps.is_available()):
        raise InputError(f"system/device = {kind}, but torch sees no such device. Use -m system/device=auto.")
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if processes is None:
        here = processes = max(gpus, 1) if system.processes == "auto" else system.processes
    if kind != "cpu" and here > max(gpus, 1):
        raise InputError(f"{here} processes need {here} GPUs, not {max(gpus, 1)}. Lower system/processes.")
    if precision == "auto":
        precision = "bf16" if kind == "cuda" and torch.cuda.get_device_capability(0) >= (8, 0) else "fp32"
    if precision == "fp16" and kind == "cpu":
        raise InputError("train/precision = fp16 needs a GPU. On the CPU use fp32 or bf16.")
    spare_cores = 0 if kind == "cpu" else min(max(usable_cores() // here - 1, 1), 8)
    return Placement(kind, processes, spare_cores if system.workers == "auto" else system.workers, precision)


def cache_bytes(system: SystemSection) -> int:
    """The share of `system/cache` of one of this machine's ranks."""
    whole = usable_memory() // 4 if system.cache == "auto" else 0 if system.cache == "off" else system.cache
    return whole // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def kernels(deterministic: bool) -> Iterator[None]:
    """Repeatable kernels, or the fastest ones."""
    before = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before[1]
        if deterministic:
            torch.use_deterministic_algorithms(before[0])


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors of nested lists, tuples, dicts and dataclasses, and whatever else has a `to` method."""
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, Mapping):
        moved = copy.copy(value) if isinstance(value, MutableMapping) else {}
        moved.update({key: to_device(item, device) for key, item in value.items()})
        return moved
    if isinstance(value, list | tuple):
        items = [to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, to_device(getattr(value, field.name), device))
        return twin
    return value.to(device) if callable(getattr(value, "to", None)) else value
