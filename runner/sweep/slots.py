"""Divide this machine's GPUs and cores among the jobs of a sweep."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from runner.system.machine import JOBS

T = TypeVar("T")


@dataclass(frozen=True)
class Slot:
    """The GPUs and cores of one job of a sweep. An empty list sets no limit."""

    gpus: list[str]
    cores: list[int]
    jobs: int
    """How many jobs run on this machine and share its memory."""

    def occupy(self) -> None:
        """Confine this process and its children to the slot. Call it before torch is imported."""
        os.environ[JOBS] = str(self.jobs)
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        if self.cores:
            os.environ.setdefault("OMP_NUM_THREADS", str(len(self.cores)))
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, self.cores)


def divide(jobs: int, gpu_count: int) -> list[Slot]:
    """Split the cores and the `gpu_count` visible GPUs into one slot for each of `jobs`. A lone job gets them all."""
    if jobs == 1:
        return [Slot([], [], 1)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [name.strip() for name in visible.split(",")] if visible else list(map(str, range(gpu_count)))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    return [Slot(_share(gpus[:gpu_count], job, jobs), _share(cores, job, jobs), jobs) for job in range(jobs)]


def _share(items: Sequence[T], job: int, jobs: int) -> list[T]:
    """One job's items. Each job gets as many, so that trials are trained alike. If there are too few, jobs share."""
    each = len(items) // jobs
    return list(items[job * each : (job + 1) * each] if each else items[job % max(len(items), 1) :][:1])
