"""Take part in a group that torchrun started, possibly over several machines."""

import dataclasses
import logging
from collections.abc import Callable

from runner.engine.distributed.group import Group
from runner.engine.job import Job, TaskAndData
from runner.engine.loop import train_job
from runner.errors import RunFailedError, RunnerError
from runner.launch.request import Outcome
from runner.system import failures, signals


class Torchrun:
    """One rank's part in a launch by torchrun's `group`.

    Rank 0 sends the others a job, if there is one to do, and then the outcome. If it refuses the launch, it sends the
    error.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self._job_sent = False

    def launch(self, on_main: Callable[["Torchrun"], Outcome]) -> Outcome:
        """Call `on_main` on rank 0, and follow what it sends on the others. Every rank returns the outcome."""
        if not self.group.is_main:
            return self._follow()
        try:
            outcome = on_main(self)
        except RunnerError as error:
            if not self._job_sent:
                self.group.broadcast(error)
            raise
        return self.group.broadcast(outcome)

    def train(self, job: Job, built: TaskAndData, stop: signals.StopRequest) -> int:
        """On rank 0, send `job` to the others and train the `built` task with them. Returns the signal that `stop`
        caught, or 0.
        """
        self._job_sent = True
        try:
            return train_job(self.group.broadcast(job), self.group, stop, built)
        except Exception as error:
            if not self.group.lost_a_peer(error):
                raise
            died = RunFailedError("Another rank died. Repeat the command on every node to resume.")
            raise failures.first_reported(job.directory.path) or died from None

    def _follow(self) -> Outcome:
        logging.disable(logging.INFO)
        message: Job | Outcome | RunnerError | None = None
        with signals.catching() as stop:
            try:
                message = self.group.broadcast(message)
                if isinstance(message, Job):
                    train_job(message, self.group, stop)
                    message = self.group.broadcast(None)
            except Exception as error:
                if self.group.lost_a_peer(error):
                    raise RunFailedError(f"Rank {self.group.rank} stops, because another rank has failed.") from None
                if isinstance(message, Job):
                    failures.report(message.directory.path, self.group.rank, error)
                raise
        if isinstance(message, RunnerError):
            raise message
        assert isinstance(message, Outcome)
        return dataclasses.replace(message, is_main=False)
