"""The environment that sbatch is called in, and that it hands to the job.

SLURM lets variables overrule a job's script. So only those are kept that give a default where the config is silent.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from runner.config.slurm import SlurmSection
from runner.store import slurm_queue

_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_DEFAULTS = {
    "ACCOUNT": ("account",),
    "ACCTG_FREQ": ("acctg-freq",),
    "BATCH": ("batch",),
    "BURST_BUFFER": ("bb", "bbf"),
    "CLUSTERS": ("clusters",),
    "CLUSTER_CONSTRAINT": ("cluster-constraint",),
    "CONSTRAINT": ("constraint",),
    "CONTAINER": ("container",),
    "DEBUG": ("verbose",),
    "DELAY_BOOT": ("delay-boot",),
    "EXCLUSIVE": ("exclusive", "oversubscribe"),
    "GPU_FREQ": ("gpu-freq",),
    "GRES": ("gres",),
    "GRES_FLAGS": ("gres-flags",),
    "HINT": ("hint",),
    "MEM_BIND": ("mem-bind",),
    "MEM_PER_CPU": _MEMORY,
    "MEM_PER_GPU": _MEMORY,
    "MEM_PER_NODE": _MEMORY,
    "NETWORK": ("network",),
    "PARTITION": ("partition",),
    "PROFILE": ("profile",),
    "QOS": ("qos",),
    "REQ_SWITCH": ("switches",),
    "RESERVATION": ("reservation",),
    "THREADS_PER_CORE": ("threads-per-core",),
    "WAIT4SWITCH": ("switches",),
    "WAIT_ALL_NODES": ("wait-all-nodes",),
    "WCKEY": ("wckey",),
}
"""The `SBATCH_` variables that may give a default, each with the options of sbatch that replace it."""

_OF_SRUN = re.compile(
    r"SRUN_|SLURM_(ARRAY_|BCAST|CORE_SPEC|CPU|DEPENDENCY|DIST|EXACT|EXCLUSIVE|EXIT_|EXPORT_ENV|GPUS|GPU_BIND|GRES|HET_"
    r"|HOSTFILE|IMMEDIATE|JOB|KILL_BAD_EXIT|LABELIO|MEM_PER_|NCORES|NNODES|NODELIST|NO_KILL|NPROCS|NSOCKETS|NTASKS"
    r"|OPEN_MODE|OVERCOMMIT|PROCID|REMOTE_CWD|RESTART_COUNT|SIGNAL|SRUN_|STD|STEP|TEST_EXEC|THREAD|TIMELIMIT|TRES_|WAIT"
    r"|WORKING_DIR|ACCOUNT|CONSTRAINT|PARTITION|QOS|RESERVATION)"
)
"""The variables that would change the tasks which srun starts inside the job, or what they are given."""
_OF_THE_OUTER_JOB = re.compile(r"SLURM_(?!CONF|CLUSTERS$|JWT)|SUBMITIT_(?!LOG)")


def overruling(wanted: SlurmSection) -> list[str]:
    """The names of the user's variables that would overrule the `wanted` resources, or the way in which a job runs."""
    given = {option.partition("=")[0] for option in wanted.options}
    given |= {key for key in ("partition", "account", "qos", "constraint") if getattr(wanted, key)}
    given |= {"mem"} if wanted.memory else set()
    given |= {"gres"} if "gpu" in os.environ.get("SBATCH_GRES", "") else set()  # slurm/gpus decides, even at 0

    def overrules(name: str) -> bool:
        if name.startswith("SBATCH_") or name == "SLURM_HINT":
            options = _DEFAULTS.get(name.partition("_")[2])
            return options is None or not given.isdisjoint(options)
        if name == "SLURM_CLUSTERS":
            return "clusters" in given
        return bool(_OF_SRUN.match(name)) and not (slurm_queue.in_job() and _OF_THE_OUTER_JOB.match(name))

    return sorted(filter(overrules, os.environ))


@contextmanager
def for_sbatch(wanted: SlurmSection, variables: Mapping[str, str]) -> Iterator[None]:
    """During the block, this process has the `variables`, and none that is `overruling` the `wanted` resources.

    Inside a job, it also loses those that describe that job.
    """
    before = dict(os.environ)
    outer = [name for name in before if _OF_THE_OUTER_JOB.match(name)] if slurm_queue.in_job() else []
    for name in (*overruling(wanted), *outer):
        os.environ.pop(name, None)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
