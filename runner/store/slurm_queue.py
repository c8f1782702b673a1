"""Ask SLURM which runs are in its queue. A job is named after its run's directory, so no job id has to be stored."""

import hashlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from runner.errors import LockedError, RunnerError
from runner.store.directory import RunDirectory

PAUSES = (1.0, 2.0, 4.0)
"""The seconds to wait before each further try of a command that has failed. A busy controller often fails once."""


@dataclass(frozen=True)
class QueuedJob:
    """A SLURM job that is waiting, running or just ending."""

    id: str
    state: str
    """The state in SLURM's words, such as PENDING or RUNNING."""

    def removal_error(self, directory: RunDirectory) -> LockedError:
        """The error for an attempt to remove the run in `directory` while this job needs it."""
        return LockedError(f"Run {directory.path.name} is SLURM job {self.id}. Cancel that first: scancel {self.id}")


def in_job() -> bool:
    """Whether this process runs inside a SLURM job, including one that a user's own script submitted."""
    return "SLURM_JOB_ID" in os.environ


def has_run_in_job(directory: RunDirectory) -> bool:
    """Whether any launch of the run in `directory` was inside a SLURM job."""
    with suppress(RunnerError):
        return any(attempt.get("job") for attempt in directory.read().attempts)
    return False


def job_name(directory: RunDirectory) -> str:
    """The name of the job for the run in `directory`. A digest of the root tells equal ids in two roots apart."""
    return f"runner-{directory.path.name}-{hashlib.sha256(bytes(directory.root)).hexdigest()[:6]}"


def queued(directories: Iterable[RunDirectory], required: bool = True) -> dict[RunDirectory, QueuedJob]:
    """The queued job of each run in `directories` that has one.

    If SLURM does not answer, that is an error when the answer is `required`. Otherwise the wait is short, and no jobs
    are returned.
    """
    by_name = {job_name(directory): directory for directory in directories if directory.slurm.is_dir()}
    if not (by_name and shutil.which("squeue")):
        return {}
    command = "squeue", "--all", "--noheader", "--format=%i %T %j"
    try:
        listing = insist(*command, seconds=60) if required else run_command(*command, seconds=3)
    except RunnerError:
        if required:
            raise
        return {}
    rows = (line.split(maxsplit=2) for line in listing.splitlines())
    return {by_name[row[2]]: QueuedJob(row[0], row[1]) for row in rows if len(row) == 3 and row[2] in by_name}


def insist(*command: str, seconds: float) -> str:
    """Like `run_command` with `seconds`, but repeat a `command` that fails, after each of `PAUSES`."""
    for pause in PAUSES:
        with suppress(RunnerError):
            return run_command(*command, seconds=seconds)
        time.sleep(pause)
    return run_command(*command, seconds=seconds)


def run_command(*command: str, seconds: float) -> str:
    """Run one of SLURM's commands and return its output. Raises RunnerError if it fails or exceeds `seconds`.

    The user's filters and formats are left out of its environment, because they would hide jobs or garble the answer.
    """
    unwanted = ("SQUEUE_", "SCONTROL_", "SLURM_TIME_FORMAT")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    if command[0] == "squeue" and (clusters := os.environ.get("SBATCH_CLUSTERS")):  # look where sbatch submits
        environment["SLURM_CLUSTERS"] = clusters
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=seconds, env=environment
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunnerError(f"SLURM's {command[0]} did not answer ({error}). Repeat this when it does.") from None
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or ["no reason given"])[-1]
        raise RunnerError(f"SLURM's {command[0]} failed ({reason}). Repeat this when the cluster answers.")
    return done.stdout
