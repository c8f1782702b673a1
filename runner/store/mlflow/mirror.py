"""Start the mirror, the process that copies runs to MLflow, and wait for it only while it makes progress."""

import json
import logging
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import responses
from typing import Any, NamedTuple

import psutil

from runner.errors import InputError
from runner.store import slurm_queue
from runner.store.directory import RunDirectory
from runner.store.mlflow.target import MLFLOW_ENVIRONMENT, Target, is_behind
from runner.store.record import Record
from runner.system.processes import python_command

log = logging.getLogger(__name__)

STALL_SECONDS = 7.0
"""A run that has ended gives up on a mirror that has neither reported progress nor used the CPU for this long."""
SYNC_STALL_SECONDS = 60.0
"""The same limit for `runner sync` and `runner ui`, whose purpose is the copy."""

RATE_LIMIT_SECONDS = 15.0
"""Added to either limit while the server answers 429, which shows that it is alive."""
WORK_SECONDS = 600.0
"""The limit for a mirror that uses the CPU, but reports no progress."""
REQUEUE_SECONDS = 20.0
"""The whole wait of a paused cluster job, which must requeue itself before its time is up."""
NOTICE_SECONDS = 3.0
"""After this long, a run that has ended says what it waits for."""

# MLflow's client then retries after the server's Retry-After, or else within a second. Its default takes 4 minutes.
_QUICK_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "5", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0"}
_TICK = 0.05


class Failure(NamedTuple):
    """Why a run did not reach MLflow, or not all of it, and what to do about it."""

    reason: str
    remedy: str = "Run `runner sync` when it is back."


class Mirror:
    """A child process that copies runs to MLflow. Constructing this starts it.

    After `finish`, `completed` holds the paths of the runs that were copied and the uuids that were retired.
    `failure` tells why another is not among them.

    Args:
        target: The MLflow store.
        directories: The runs to copy.
        follow: Keep copying the first run as it trains, until `finish` is called.
        retire: The uuids of removed runs, whose MLflow runs are to be marked as deleted.
        model: A model to register, as the arguments of `registry.register`. Its version is then in `registered`.
        overview: Update the root's overview after the runs.
    """

    def __init__(
        self,
        target: Target,
        directories: Sequence[RunDirectory],
        follow: bool,
        retire: Sequence[str] = (),
        model: dict[str, Any] | None = None,
        overview: bool = False,
    ) -> None:
        self.registered: dict[str, Any] | None = None
        self.target = target
        self.completed: set[str] = set()
        self._failures: dict[str, Failure] = {}
        self._given_up = Failure("the copy was interrupted", "Run `runner sync`.")
        self._follow = follow
        self._reports = 0
        self._silence = 0.0  # the seconds of it that the latest progress justifies
        self._busy = 0  # the HTTP status that asked for a retry since the latest progress
        self._process = subprocess.Popen(
            python_command("runner.store.mlflow.mirror_main"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=MLFLOW_ENVIRONMENT | _QUICK_RETRIES | {"OMP_NUM_THREADS": "1"} | dict(os.environ),
            process_group=0,  # Ctrl-C does not reach it. In a new session, Linux would ignore its niceness.
            text=True,
            errors="replace",
        )
        # The URI may hold a password, so it is kept out of the command line.
        request = {
            "parent": os.getpid(),
            "root": str(target.root),
            "uri": target.uri,
            "follow": follow,
            "retire": retire,
            "model": model,
            "overview": overview,
        }
        self._send(json.dumps(request | {"runs": [str(directory.path) for directory in directories]}))
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def finish(self, stall_seconds: float, most_seconds: float = math.inf) -> None:
        """Ask for a final copy and wait for the process to end.

        It is killed if it stalls for `stall_seconds`, or has not ended after `most_seconds`.
        """
        self._follow = False
        self._send("finish")
        try:
            with suppress(psutil.Error):  # it has ended
                self._wait(stall_seconds, time.monotonic() + most_seconds)
        finally:
            self.stop()

    def failure(self, key: str) -> Failure | None:
        """What went wrong for the run whose path or uuid is `key`, or None if it is completed."""
        return None if key in self.completed else self._failures.get(key, self._given_up)

    def stop(self) -> None:
        """Kill the process at once. A later copy sends whatever is missing."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any program that it started to get credentials
        with suppress(subprocess.TimeoutExpired):  # a process that waits for a dead file system cannot be killed
            self._process.wait(5)
        self._listener.join(1)
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def _wait(self, stall_seconds: float, deadline: float) -> None:
        watched = psutil.Process(self._process.pid)
        reports, cpu, idle, working = self._reports, 0.0, 0.0, 0.0
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(_TICK)
            working += _TICK
            # A mirror that waits for its turn on the processor is not waiting for MLflow. Only Linux tells them apart.
            idle += 0 if psutil.LINUX and watched.status() == psutil.STATUS_RUNNING else _TICK
            if (used := sum(watched.cpu_times()[:2])) > cpu + 0.2:  # importing MLflow and creating a store
                cpu, idle = used, 0.0
            if self._reports > reports:
                reports, cpu, idle, working = self._reports, used, 0.0, 0.0
            limit = stall_seconds + self._silence + (RATE_LIMIT_SECONDS if self._busy == 429 else 0)
            if idle > limit or working > limit + WORK_SECONDS:
                answer = (
                    f"only HTTP {self._busy} {responses.get(self._busy, '')}".strip() if self._busy else "no answer"
                )
                self._given_up = Failure(f"{answer} for {working:.0f} s")
                return

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):
            print(line, file=self._process.stdin, flush=True)

    def _listen(self) -> None:
        assert self._process.stdout
        warned = False
        with self._process.stdout as lines:
            for line in lines:
                match _parse(line):
                    case {"progress": seconds}:
                        self._silence, self._busy, self._reports = seconds, 0, self._reports + 1
                    case {"busy": status}:
                        self._busy = status
                    case {"registered": version}:
                        self.registered = version
                    case {"done": key}:
                        self.completed.add(key)
                        self._reports += 1
                    case {"failed": key, "reason": reason, "remedy": remedy} if not self._follow:
                        self._failures[key] = Failure(reason, remedy)
                    case {"reason": reason} if not warned:
                        warned = True
                        log.warning("The copy to MLflow at %s is behind: %s. Training goes on.", self.target, reason)


def _parse(line: str) -> object:
    with suppress(ValueError):  # a plugin may print too
        return json.loads(line)
    return None


@contextmanager
def following(directory: RunDirectory, target: Target | None) -> Iterator[None]:
    """Copy the run in `directory` to `target` while the block runs. With None as the target, nothing is copied.

    After the block, this waits for a working MLflow to catch up, but only warns about a dead one.
    """
    if target is None or not target.is_usable_here:
        yield
        return
    mirror = None
    try:
        mirror = Mirror(target, [directory], follow=True)
    except OSError as error:  # out of memory or of processes
        log.warning("The copy to MLflow could not start: %s. Run `runner sync` later.", error)
    if mirror is None:
        yield
        return
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        mirror.stop()
        raise
    finally:
        notice = threading.Timer(NOTICE_SECONDS, log.info, ["Waiting for the copy to MLflow to catch up."])
        notice.start()
        try:
            mirror.finish(STALL_SECONDS, REQUEUE_SECONDS if _is_paused_job(directory) else math.inf)
        finally:
            notice.cancel()
        if failure := mirror.failure(str(directory.path)):
            log.warning("MLflow at %s does not have all of this run: %s. %s", target, *failure)


def _is_paused_job(directory: RunDirectory) -> bool:
    with suppress(InputError):  # the run may have been removed
        return slurm_queue.in_job() and directory.read().status == "paused"
    return False


def copy_runs(
    target: Target, directories: Sequence[RunDirectory], stall_seconds: float, overview: bool = False
) -> Mirror:
    """Bring the copies of the runs in `directories` up to date in `target`, and return the finished mirror.

    The store is created if there is none. The copy is given up if it stalls for `stall_seconds`. With `overview`,
    the root's overview is updated too.
    """
    mirror = Mirror(target, directories, follow=False, overview=overview)
    mirror.finish(stall_seconds)
    return mirror


def retire(target: Target, uuids: Sequence[str]) -> str | None:
    """Mark the runs with these `uuids` as deleted in `target`. Returns what went wrong, or None."""
    mirror = Mirror(target, [], follow=False, retire=uuids)
    mirror.finish(STALL_SECONDS)
    return next((failure.reason for failure in map(mirror.failure, uuids) if failure), None)


def register_model(target: Target, model: dict[str, Any]) -> dict[str, Any] | Failure:
    """Enter a `model` into the registry of `target`, and return what `registry.register` does, or what went wrong."""
    mirror = Mirror(target, [], follow=False, model=model)
    mirror.finish(SYNC_STALL_SECONDS)
    return mirror.failure("model") or mirror.registered or {}


def catch_up(directory: RunDirectory, record: Record, target: Target | None) -> None:
    """Copy to `target` what it lacks of the run in `directory`, which has this `record` and is not training.

    As at the end of training, a dead MLflow causes only a short wait and a warning.
    """
    if target and is_behind(directory, record, target):
        with following(directory, target):
            pass
