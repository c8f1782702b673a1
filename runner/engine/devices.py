"""Where a run computes: the device, the number of processes and threads, the precision and the kernels."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from runner.config.standard import SystemSection
from runner.engine.autocast import autocast
from runner.engine.task import Task
from runner.errors import InputError
from runner.system.machine import JOBS, usable_cores, usable_memory

log = logging.getLogger(__name__)

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Placement:
    """What the `auto` settings of `[system]` and `train/precision` came to on this machine."""

    kind: str
    """`cpu`, `cuda` or `mps`."""
    processes: int
    workers: int
    """The loader workers of each process."""
    precision: str
    """`fp32`, `bf16` or `fp16`."""

    @property
    def fuses_optimizers(self) -> bool:
        """Whether Adam, AdamW and SGD use their fused kernels."""
        return self.kind == "cuda"

    @property
    def threads(self) -> int:
        """The most threads that torch should use in each process. torch's own default ignores a container's quota."""
        return max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", self.processes)), 1)

    def device(self, local_rank: int) -> torch.device:
        """Return the device of this machine's process number `local_rank`, and make it the current GPU."""
        if self.kind != "cuda":
            return torch.device(self.kind)
        usable = usable_gpus()
        if local_rank >= len(usable):  # on one of several machines, which the launch could not look at
            raise InputError(f"Process {local_rank} of this machine has no GPU: torch can use {len(usable)} here.")
        torch.cuda.set_device(usable[local_rank])
        return torch.device("cuda", usable[local_rank])

    def autocast(self, fallbacks: bool = True) -> AbstractContextManager[Any]:
        """A context in which operations run at this precision.

        With `fallbacks`, those that half precision refuses run in float32. That slows each call a little.
        """
        if self.kind == "cpu" and self.precision == "fp32":
            return nullcontext()
        return autocast(self.kind, _HALF.get(self.precision), fallbacks)

    def gpus(self) -> list[str]:
        """The names of the usable GPUs, or none if the run does not use them."""
        return [torch.cuda.get_device_name(i) for i in usable_gpus()] if self.kind == "cuda" else []


def usable_gpus() -> list[int]:
    """The numbers of the visible GPUs for which the installed torch has kernels."""
    built = [re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", name) for name in torch.cuda.get_arch_list()]
    visible = range(torch.cuda.device_count())
    if not (built and all(built)):  # ROCm names them in another way
        return list(visible)
    targets = [(found[1], (int(found[2]), int(found[3])), found[4]) for found in built if found]
    return [gpu for gpu in visible if any(_runs_on(torch.cuda.get_device_capability(gpu), *one) for one in targets)]


def _runs_on(capability: tuple[int, int], form: str, target: tuple[int, int], suffix: str) -> bool:
    """Machine code (`sm`) runs on the later GPUs of its generation, and PTX (`compute`) on any later one."""
    if suffix == "a":  # it uses features of that one architecture
        return capability == target
    return capability >= target and (capability[0] == target[0] or (form == "compute" and not suffix))


def _choose_gpus(system: SystemSection) -> list[int]:
    """The GPUs that a run may use. It says which ones are left out, and why."""
    if system.device not in ("auto", "cuda") or not torch.cuda.is_available():
        return []
    usable = usable_gpus()
    if others := [gpu for gpu in range(torch.cuda.device_count()) if gpu not in usable]:
        named = ", ".join(
            "GPU {} ({}, sm_{}{})".format(gpu, torch.cuda.get_device_name(gpu), *torch.cuda.get_device_capability(gpu))
            for gpu in others
        )
        problem = f"The installed torch has no kernels for {named}, only for {' '.join(torch.cuda.get_arch_list())}."
        if system.device == "cuda" and not usable:
            raise InputError(f"{problem} Install a build of torch that has, or set system/device=cpu.")
        instead = f"only GPU {', '.join(map(str, usable))}" if usable else "the CPU"
        log.warning("%s This command uses %s. Install another build of torch to use them all.", problem, instead)
    return usable


def choose_placement(system: SystemSection, precision: str, processes: int | None = None) -> Placement:
    """Settle the `system` section and the `precision` for this machine, or refuse what it cannot do.

    `processes` overrides the config where the number is settled already, as under torchrun.
    """
    usable = _choose_gpus(system)
    gpus = len(usable)
    kind = ("cuda" if gpus else "cpu") if system.device == "auto" else system.device
    if (kind == "cuda" and not gpus) or (kind == "mps" and not torch.backends.mps.is_available()):
        raise InputError(f"system/device = {kind}, but torch sees no such device. Use -m system/device=auto.")
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if processes is None:
        here = processes = max(gpus, 1) if system.processes == "auto" else system.processes
    if kind != "cpu" and here > max(gpus, 1):
        raise InputError(f"{here} processes need {here} GPUs, not {max(gpus, 1)}. Lower system/processes.")
    if precision == "auto":
        has_bf16 = kind == "cuda" and all(torch.cuda.get_device_capability(gpu) >= (8, 0) for gpu in usable[:here])
        precision = "bf16" if has_bf16 else "fp32"
    if precision == "fp16" and kind == "cpu":
        raise InputError("train/precision = fp16 needs a GPU. On the CPU use fp32 or bf16.")
    spare_cores = 0 if kind == "cpu" else min(max(usable_cores() // here - 1, 1), 8)
    return Placement(kind, processes, spare_cores if system.workers == "auto" else system.workers, precision)


def cache_bytes(system: SystemSection) -> int:
    """One rank's share, in bytes, of the `cache` setting of `system`. Ranks and a sweep's jobs divide it."""
    whole = usable_memory() // 4 if system.cache == "auto" else 0 if system.cache == "off" else system.cache
    return whole // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) // int(os.environ.get(JOBS, 1))


def apply_memory_format(task: Task, system: SystemSection, placement: Placement) -> None:
    """Make the convolutions of `task` channels-last, if `system` says so or, for `auto`, if it suits the `placement`.

    A convolution whose weight is channels-last gives its output in that format too.
    """
    suits = task.channels_last and placement.kind == "cuda" and placement.precision in _HALF
    if suits if system.channels_last == "auto" else system.channels_last:
        for module in task.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=torch.channels_last)


@contextmanager
def threads_within(most: int) -> Iterator[None]:
    """Keep torch to at `most` this many threads inside the block, unless OMP_NUM_THREADS has settled the number."""
    before = torch.get_num_threads()
    lowered = before > most and "OMP_NUM_THREADS" not in os.environ
    if lowered:
        torch.set_num_threads(most)
    try:
        yield
    finally:
        if lowered:
            torch.set_num_threads(before)


@contextmanager
def kernel_choice(deterministic: bool) -> Iterator[None]:
    """Use repeatable kernels inside the block if `deterministic`, and otherwise let cuDNN search for the fastest.

    An operation that has no such kernel raises an `InputError` with its name.
    """
    before = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        operation, refused, _ = str(error).partition(" does not have a deterministic implementation")
        if not (deterministic and refused):
            raise
        raise InputError(
            f"system/deterministic is on, but the task uses {operation}, which has no deterministic kernel on this "
            "device. Replace that operation, or set system/deterministic=false."
        ) from error
    finally:
        torch.backends.cudnn.benchmark = before[1]
        if deterministic:
            torch.use_deterministic_algorithms(before[0])
