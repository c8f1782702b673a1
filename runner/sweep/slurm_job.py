"""The code that runs inside a SLURM job. It resumes the run, and requeues the job if that ends before the run."""

import json
import logging
import os
import re
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass

from runner.config.settings import from_stored
from runner.errors import LockedError, RunnerError
from runner.launch.options import Options
from runner.logs import also_to
from runner.store import lock, slurm_queue
from runner.store.directory import RunDirectory
from runner.system import failures, signals

log = logging.getLogger(__name__)

SECRETS = "RUNNER_SECRETS"
"""The variable that hands a job, as JSON, the settings that its run's stored config has only in masked form."""
SCONTROL_SECONDS = 15  # for each try, since all of them must fit into slurm/grace


@dataclass(frozen=True)
class Work:
    """Resumes the run in `directory` with `options`, and requeues its job at most `requeues` times.

    submitit pickles this and calls it in each of the job's tasks. Queued jobs hold those pickles, so the class's import
    path and its fields must not change.
    """

    directory: RunDirectory
    options: Options
    requeues: int

    def __call__(self) -> None:
        self.options.logging.apply()
        is_main, began_at = os.environ.get("SLURM_PROCID", "0") == "0", self.directory.read().step
        try:
            with signals.exiting():
                signal_number = self._train()
        except SystemExit as stop:  # signalled before or after the training itself
            signal_number = stop.code - 128 if isinstance(stop.code, int) and stop.code > 128 else 0
        except Exception as error:
            print(f"Error: {failures.describe(error)}", file=sys.stderr)
            if is_main and not isinstance(error, LockedError):
                self._record(error)
            sys.exit(error.exit_code if isinstance(error, RunnerError) else 1)
        for stopping in signals.STOPPING:
            signal.signal(stopping, signal.SIG_IGN)
        if signal_number and is_main and self.directory.read().status != "finished":
            with also_to(self.directory.log_file):
                self._requeue(signal_number, began_at)

    def _train(self) -> int:
        import submitit

        if submitit.JobEnvironment().num_tasks > 1:
            submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
        from runner.launch.launcher import launch
        from runner.launch.request import resumption

        whole = json.loads(os.environ.pop(SECRETS, "{}"))
        settings = from_stored(whole, "the submission", self.directory.read().bases, inherited=True)
        return launch(lambda: resumption(self.directory, settings), self.options).signal

    def _record(self, error: Exception) -> None:
        """Mark the run as failed. Nobody watches a job, so an error before the first step must show in `runner ls`."""
        with suppress(RunnerError, OSError), lock.holding(self.directory.path):
            record = self.directory.read()
            if record.status not in ("finished", "failed"):
                record.status, record.error = "failed", failures.summarise(error)
                self.directory.write(record)

    def _requeue(self, signal_number: int, began_at: int) -> None:
        job = os.environ["SLURM_JOB_ID"]
        try:
            state = slurm_queue.insist("scontrol", "show", "job", job, seconds=SCONTROL_SECONDS)
        except RunnerError as error:
            log.warning("Cannot tell why job %s was stopped: %s", job, error)
            state = "JobState=RUNNING"  # then the signal decides: only the time limit sends SIGUSR1
        preempted = re.search(r"\bPreemptTime=\d", state)
        if "JobState=RUNNING" not in state or not (preempted or signal_number == signal.SIGUSR1):
            return  # it was cancelled, or SLURM is requeueing it by itself
        if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= self.requeues:
            log.warning("Job %s has used up slurm/requeues (%d). Repeat the command to go on.", job, self.requeues)
        elif not preempted and self.directory.read().step == began_at:
            log.warning("Job %s ended before it took a step, so it is not requeued. Raise slurm/time.", job)
        else:
            log.info(
                "Job %s %s, so it goes back into the queue.", job, "is preempted" if preempted else "is out of time"
            )
            try:
                slurm_queue.insist("scontrol", "requeue", job, seconds=SCONTROL_SECONDS)
            except RunnerError as error:
                log.error("Job %s could not be requeued, and its run stays paused: %s", job, error)
                sys.exit(error.exit_code)
