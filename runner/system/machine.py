"""The cores and the memory that this process can really use: a container or a cluster job gets less than it sees."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

JOBS = "RUNNER_SWEEP_JOBS"
"""The environment variable that tells a sweep's job how many jobs share the machine."""
CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The number of cores that this process may use, given its CPU affinity, cgroup quota and SLURM allocation."""
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    if (granted := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():  # a cluster need not enforce it
        limits.append(int(granted))
    for folder in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such version of cgroups, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                limits += [math.ceil(quota / period)] if quota > 0 else []
    return max(min(limits), 1)


def usable_memory() -> int:
    """The bytes of memory that are available, or the cgroup's limit if that is less."""
    limits = [psutil.virtual_memory().available]
    for folder in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, any of which may set a limit."""
    lines = []
    with suppress(OSError):
        lines = MEMBERSHIP.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (own, *own.parents))
