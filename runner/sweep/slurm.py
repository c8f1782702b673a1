"""Submit runs to SLURM through submitit, each as one job that resumes it."""

import dataclasses
import logging
import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from filelock import FileLock

from runner.config.secrets import MASK
from runner.engine.code import changes, snapshot
from runner.errors import InputError
from runner.launch import prepare
from runner.launch.options import Options
from runner.launch.request import Request
from runner.store import lock, slurm_queue
from runner.store.directory import RunDirectory
from runner.store.index import database
from runner.store.mlflow.target import choose_target
from runner.store.record import Record
from runner.store.slurm_queue import QueuedJob
from runner.sweep.slurm_job import Work

log = logging.getLogger(__name__)

GPU_CORES = 4  # for a process with a GPU, unless slurm/cpus says otherwise


def submit(
    requests: Sequence[Request], options: Options, max_parallel: int | None = None
) -> dict[RunDirectory, QueuedJob]:
    """Submit a job for each unfinished run in `requests` that has none, and return the jobs, old and new.

    Every run is checked before any is submitted. The jobs launch with `options`. With `max_parallel`, each new job
    waits for an earlier one, so that at most that many run at once.
    """
    submitit = _submitit()
    jobs = slurm_queue.queued(request.directory for request in requests)
    for directory, job in jobs.items():
        if options.delete:
            raise job.removal_error(directory)
        log.info("Run %s is already job %s (%s), so it is not submitted again.", directory.path.name, job.id, job.state)
    checked = [(request, _check(request, options)) for request in requests if request.directory not in jobs]
    new: list[QueuedJob] = []
    try:
        for request, record in checked:
            directory = request.directory
            if prepare.prepare(request, options, record).status == "finished":
                log.info("Run %s is already finished, so there is nothing to submit.", record.id)
                continue
            after = new[-max_parallel] if max_parallel and len(new) >= max_parallel else None
            directory.slurm.mkdir(exist_ok=True)
            with FileLock(directory.slurm / "lock"):  # the same command may be running in another terminal
                if not (found := slurm_queue.queued([directory]).get(directory)):
                    new.append(found := _submit(submitit, request, options, after))
                    log.info("Submitted run %s as job %s.", record.id, found.id)
                jobs[directory] = found
    finally:
        for root in {request.directory.root for request, _ in checked if request.directory.exists()}:
            database.update(root)
    return jobs


def _submitit() -> ModuleType:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError("--slurm needs sbatch and srun, which are not on the PATH. Run this on a login node.")
    os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")  # importing it would close the log's handlers
    try:
        import submitit
    except ImportError:
        raise InputError("--slurm needs submitit. Install it: pip install submitit") from None
    return submitit


def _check(request: Request, options: Options) -> Record:
    lock.refuse_if_held(request.directory.path)
    if any(mark in str(request.directory.root) for mark in "%\\'\"\n"):
        raise InputError(
            f"SLURM would misread the %, backslash or quote in {request.directory.root}. Choose another --root."
        )
    choose_target(request.directory.root, request.config.tracking.mlflow)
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

    executor = submitit.SlurmExecutor(directory.slurm, python=f"{shlex.quote(sys.executable)} -P")
    executor.update_parameters(**_parameters(request, after))
    # What the check accepted is in the record, and a requeued job must not accept more.
    accepts = options.accept_changes and not wanted.check
    work = Work(directory, dataclasses.replace(options, delete=False, accept_changes=accepts), wanted.requeues)
    variables = {snapshot.VARIABLE: str(code), "SBATCH_JOB_NAME": slurm_queue.job_name(directory)}
    uri = resolved.config.tracking.mlflow
    if uri and MASK in str(resolved.config.values["tracking"]["mlflow"]) and MASK not in uri:
        variables["MLFLOW_TRACKING_URI"] = uri  # a password travels in the job's environment, and is never stored
    try:
        with _environment(variables, without=_variables_to_unset(request)):
            return QueuedJob(executor.submit(work).job_id, "PENDING")
    except submitit.core.utils.FailedJobError as error:
        reason = " ".join(str(error).replace("sbatch: error: ", "").split())
        raise InputError(f"SLURM refused run {directory.path.name}: {reason}. Change the [slurm] section.") from None


def _parameters(request: Request, after: QueuedJob | None) -> dict[str, Any]:
    wanted, processes = request.config.slurm, request.config.system.processes
    on_each_node = wanted.gpus or (1 if processes == "auto" else processes)
    # On one node the runner starts its own ranks, which meet on loopback. On several, each rank is a SLURM task.
    tasks = on_each_node if wanted.nodes > 1 else 1
    extra: dict[str, Any] = {"signal": f"USR1@{min(math.ceil(wanted.grace.amount), 65535)}", "requeue": True}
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
        "setup": wanted.setup.splitlines() if wanted.setup else None,
        "wckey": None,
        "stderr_to_stdout": True,
        "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={cpus}"],  # srun does not inherit the latter
        "additional_parameters": extra,
    }


def _variables_to_unset(request: Request) -> list[str]:
    """The variables that would override the config, or that describe the job from which this one is submitted."""
    wanted = request.config.slurm
    names = [f"SBATCH_{key.upper()}" for key in ("partition", "account", "qos", "constraint") if getattr(wanted, key)]
    outer = [name for name in os.environ if re.match(r"SLURM_(?!CONF|CLUSTERS)|SUBMITIT_(?!LOG)", name)]
    return [*names, "SBATCH_TIMELIMIT", "SBATCH_SIGNAL", *(outer if slurm_queue.in_job() else ())]


@contextmanager
def _environment(variables: dict[str, str], without: Sequence[str]) -> Iterator[None]:
    """Change this process's environment during the block, because sbatch hands its own environment to the job."""
    before = dict(os.environ)
    for name in without:
        os.environ.pop(name, None)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
