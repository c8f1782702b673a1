"""Submit runs to SLURM through submitit, each as one job that resumes it."""

import dataclasses
import json
import logging
import math
import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from filelock import FileLock, Timeout

from runner.config import secrets
from runner.engine.code import changes, snapshot
from runner.errors import InputError, LockedError, RunnerError
from runner.launch import prepare
from runner.launch.options import Options
from runner.launch.request import Request
from runner.store import lock, slurm_queue
from runner.store.directory import RunDirectory
from runner.store.index import database
from runner.store.mlflow.target import choose_target
from runner.store.record import Record
from runner.store.slurm_queue import QueuedJob
from runner.sweep import slurm_environment
from runner.sweep.slurm_job import SECRETS, Work
from runner.system import extras

log = logging.getLogger(__name__)

GPU_CORES = 4  # for a process with a GPU, unless slurm/cpus says otherwise
SBATCH_SECONDS = 180
LOCK_SECONDS = 600  # longer than another command's submission can take
SETUP = "RUNNER_SETUP"
"""The variable that holds `slurm/setup` for a job whose script must not, because of a secret in it."""

_PASSING = re.compile(
    r"timed out|unable to contact|temporarily|connect(ion)? (failure|refused|reset)|communication|zero bytes"
    r"|transport endpoint|standby mode|unexpected (missing socket|message)|i/o error|try again|send/recv|broken pipe",
    re.IGNORECASE,
)
"""What sbatch says when the controller is busy or away, as opposed to refusing the job."""


def submit(
    requests: Sequence[Request], options: Options, max_parallel: int | None = None
) -> dict[RunDirectory, QueuedJob]:
    """Submit a job for each unfinished run in `requests` that has none, and return the jobs, old and new.

    Every run is checked before any is submitted. The jobs launch with `options`. With `max_parallel`, each new job
    waits for an earlier one, so that at most that many run at once.
    """
    submitit = require_submitit()
    jobs = slurm_queue.queued(request.directory for request in requests)
    for directory, job in jobs.items():
        if options.delete:
            raise job.removal_error(directory)
        log.info("Run %s is already job %s (%s), so it is not submitted again.", directory.path.name, job.id, job.state)
    checked = [(request, _check(request, options)) for request in requests if request.directory not in jobs]
    if ignored := sorted({n for request, _ in checked for n in slurm_environment.overruling(request.config.slurm)}):
        log.warning("The job does not get %s, which would overrule [slurm]. Use slurm/options.", ", ".join(ignored))
    new: list[QueuedJob] = []
    try:
        for request, record in checked:
            directory = request.directory
            if prepare.prepare(request, options, record).status == "finished":
                log.info("Run %s is already finished, so there is nothing to submit.", record.id)
                continue
            after = new[-max_parallel] if max_parallel and len(new) >= max_parallel else None
            directory.slurm.mkdir(exist_ok=True)
            with _submitting(directory):
                if not (found := slurm_queue.queued([directory]).get(directory)):
                    new.append(found := _submit(submitit, request, options, after))
                    log.info("Submitted run %s as job %s.", record.id, found.id)
                jobs[directory] = found
    finally:
        for root in {request.directory.root for request, _ in checked if request.directory.exists()}:
            database.update(root)
    return jobs


@contextmanager
def _submitting(directory: RunDirectory) -> Iterator[None]:
    """Hold the lock on submitting the run in `directory`. The same command may be running in another terminal."""
    try:
        with FileLock(directory.slurm / "lock", timeout=LOCK_SECONDS):
            yield
    except Timeout:
        raise LockedError(f"Another command is still submitting run {directory.path.name}. End that one.") from None


def require_submitit() -> ModuleType:
    """The `submitit` package. Raises `InputError` if it or SLURM's programs are missing."""
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise InputError("--slurm needs sbatch, srun and squeue on the PATH. Run this on a login node.")
    os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")  # importing it would close the log's handlers
    try:
        import submitit
    except ImportError:
        raise extras.missing("slurm", "--slurm") from None
    return submitit


def _check(request: Request, options: Options) -> Record:
    lock.refuse_if_held(request.directory.path)
    if any(mark in str(request.directory.root) for mark in "%\\'\"\n"):
        raise InputError(
            f"SLURM would misread the %, backslash or quote in {request.directory.root}. Choose another --root."
        )
    choose_target(request.directory.root, request.config.tracking.mlflow)
    config = request.config
    config.require_secrets("task", *config.task_sections, *config.named, "slurm")
    try:
        return prepare.check(request, options)
    except InputError as error:
        if "does not exist" in str(error) or "is not set" in str(error):
            error.add_note("If only the nodes can see the data, set slurm/check=false.")
        raise


def _submit(submitit: ModuleType, request: Request, options: Options, after: QueuedJob | None) -> QueuedJob:
    directory, resolved, wanted = request.directory, request.resolved, request.config.slurm
    code = directory.slurm / "submission.json"
    snapshot.Snapshot.of(snapshot.origin(changes.project_folder(resolved.task_class)), resolved.project_files()).write(
        code
    )

    # What the check accepted is in the record, and a requeued job must not accept more.
    accepts = options.accept_changes and not wanted.check
    work = Work(directory, dataclasses.replace(options, delete=False, accept_changes=accepts), wanted.requeues)
    submitit.helpers.DelayedSubmission(work).dump(pickled := directory.slurm / "work.pkl")
    executor = submitit.SlurmExecutor(directory.slurm, python=f"{shlex.quote(sys.executable)} -P")
    executor.update_parameters(**_parameters(request, after), setup=_setup(request, code, pickled))
    # Secrets travel in the job's environment, and are never stored.
    variables = {SECRETS: json.dumps(resolved.config.secret_values), SETUP: wanted.setup or ""}
    try:
        with slurm_environment.for_sbatch(wanted, variables), _time_limit(SBATCH_SECONDS):
            return QueuedJob(executor.submit(work).job_id, "PENDING")
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError, TimeoutError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, TimeoutError) else error
        reason = " ".join(str(cause).replace("sbatch: error: ", "").split())
        if isinstance(cause, submitit.core.utils.FailedJobError) and reason and not _PASSING.search(reason):
            raise InputError(
                f"SLURM refused run {directory.path.name}: {reason}. Change the [slurm] section."
            ) from None
    return _queued_all_the_same(directory, reason or "sbatch gave no reason")


def _parameters(request: Request, after: QueuedJob | None) -> dict[str, Any]:
    wanted, processes = request.config.slurm, request.config.system.processes
    on_each_node = wanted.gpus or (1 if processes == "auto" else processes)
    # On one node the runner starts its own ranks, which meet on loopback. On several, each rank is a SLURM task.
    tasks = on_each_node if wanted.nodes > 1 else 1
    extra: dict[str, Any] = {"signal": f"USR1@{min(math.ceil(wanted.grace.amount), 65535)}", "requeue": True}
    extra |= {"export": "ALL"}  # a cluster may have another default
    extra |= {"dependency": f"afterany:{after.id}"} if after else {}
    extra |= {name: value or True for name, _, value in (option.partition("=") for option in wanted.options)}
    return {
        "job_name": slurm_queue.job_name(request.directory),
        **{key: getattr(wanted, key) for key in ("partition", "nodes", "account", "qos", "constraint")},
        "time": math.ceil(wanted.time.amount / 60),
        "ntasks_per_node": tasks,
        "gpus_per_node": wanted.gpus or None,
        "cpus_per_task": (cpus := (wanted.cpus or (GPU_CORES if wanted.gpus else 1)) * on_each_node // tasks),
        "mem": wanted.memory,
        "wckey": None,
        "stderr_to_stdout": True,
        "srun_args": ["--kill-on-bad-exit=1", "--export=ALL", f"--cpus-per-task={cpus}"],  # srun inherits no cores
        "additional_parameters": extra,
    }


def _setup(request: Request, code: Path, work: Path) -> list[str]:
    """The lines of the job's script before srun, given the files of its `code` snapshot and its pickled `work`."""
    setup, folder = request.config.slurm.setup or "", shlex.quote(str(request.directory.slurm))
    named = f'{folder}/"$SLURM_JOB_ID"_submitted.pkl'
    return [
        *(setup.splitlines() if secrets.masked(setup) == setup else [f'eval "${SETUP}"']),
        f"export {snapshot.VARIABLE}={shlex.quote(str(code))}",  # here, so that no --export can lose it
        # submitit names its pickle after the job only if sbatch has told it the job's id.
        f"[ -e {named} ] || cp {shlex.quote(str(work))} {named}",
    ]


def _queued_all_the_same(directory: RunDirectory, reason: str) -> QueuedJob:
    """The job of a submission that SLURM did not confirm, for this `reason`. It is never submitted a second time."""
    with suppress(RunnerError):
        for pause in (0, *slurm_queue.PAUSES):
            time.sleep(pause)
            if job := slurm_queue.queued([directory]).get(directory):
                return job
    raise RunnerError(
        f"SLURM did not answer the submission of run {directory.path.name} ({reason}). Repeat the command when it "
        "does: a job that was queued all the same is found, and is not submitted twice."
    )


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise TimeoutError in the block after `seconds`. submitit has no limit of its own, but then kills its sbatch."""

    def expire(number: int, frame: FrameType | None) -> None:
        raise TimeoutError(f"sbatch took over {seconds:.0f} s")

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
