"""Divide this machine's GPUs and cores among the jobs of a sweep."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from runner.system.machine import JOBS

T = TypeVar("T")


@dataclass(frozen=True)
class Slot:
    gpus: list[str]
    cores: list[int]
    jobs: int
    """On this machine, which share its memory."""

    def occupy(self) -> None:
        """Confine this process and its children. Call it before torch is imported."""
        os.environ[JOBS] = str(self.jobs)
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        if self.cores:
            os.environ.setdefault("OMP_NUM_THREADS", str(len(self.cores)))
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, self.cores)


def divide(jobs: int, gpu_count: int) -> list[Slot]:
    """A lone job gets the machine as it is."""
    if jobs == 1:
        return [Slot([], [], 1)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [name.strip() for name in visible.split(",")] if visible else list(map(str, range(gpu_count)))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    return [Slot(_share(gpus[:gpu_count], job, jobs), _share(cores, job, jobs), jobs) for job in range(jobs)]


def _share(items: Sequence[T], job: int, jobs: int) -> list[T]:
    """As many for each, so that the points are trained alike. Where there are too few, jobs double up."""
    each = len(items) // jobs
    return list(items[job * each : (job + 1) * each] if each else items[job % max(len(items), 1) :][:1])
