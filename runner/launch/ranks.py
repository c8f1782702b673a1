"""Train a job on several ranks that the runner starts itself."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from runner import logs
from runner.config.intervals import Interval
from runner.engine.distributed.group import Group
from runner.engine.job import Job
from runner.engine.loop import train_job
from runner.system import failures
from runner.system.signals import StopRequest

log = logging.getLogger(__name__)


def train_on_ranks(job: Job, stop: StopRequest, timeout: Interval) -> int:
    """Start the ranks of `job` and wait for them, passing on what `stop` catches. Returns that signal, or 0.

    They wait for each other for `timeout` at most.
    """
    from runner.engine.distributed.spawn import RankDiedError, run_on_ranks  # the elastic launcher is slow to import

    try:
        return run_on_ranks(Training(job, timeout), job.placement, stop)
    except RankDiedError as error:
        # A rank may be signalled before it can install its handlers, or die when all is saved.
        if stop.number or job.directory.read().status != "running":
            log.warning("%s", error)
            failures.forget(job.directory.path)
            return stop.number
        raise


@dataclass(frozen=True)
class Training:
    """A job as the `Work` that each rank is handed."""

    job: Job
    timeout: Interval

    @property
    def logging(self) -> logs.Logging:
        """How the rank sets up its logging."""
        return self.job.logging

    @property
    def reports(self) -> Path:
        """The folder in which a rank that fails leaves its error."""
        return self.job.directory.path

    def perform(self, group: Group, stop: StopRequest) -> int:
        """Train as one rank of `group`. Returns the signal that `stop` caught, or 0."""
        with logs.also_to(self.job.directory.log_file) if group.is_main else nullcontext():
            return train_job(self.job, group, stop)
