"""Start the mirror, the process that copies runs to MLflow, and wait for it only while it makes progress."""

import json
import logging
import os
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

from runner.store.directory import RunDirectory
from runner.store.mlflow.target import MLFLOW_ENVIRONMENT, Target, is_behind
from runner.store.record import Record
from runner.system.processes import python_command

log = logging.getLogger(__name__)

STALL_SECONDS = 7.0
"""A run that has ended gives up on a mirror that has neither reported progress nor used the CPU for this long."""
SYNC_STALL_SECONDS = 60.0
"""The same limit for `runner sync` and `runner ui`, whose purpose is the copy."""

_NO_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class Mirror:
    """A child process that copies runs to MLflow. Constructing this starts it.

    After `finish`, `completed` holds the paths of the runs that were copied and the uuids that were retired. `error`
    holds the latest failure, if there was one.

    Args:
        target: The MLflow store.
        directories: The runs to copy.
        follow: Keep copying the first run as it trains, until `finish` is called.
        retire: The uuids of removed runs, whose MLflow runs are to be marked as deleted.
    """

    def __init__(
        self, target: Target, directories: Sequence[RunDirectory], follow: bool, retire: Sequence[str] = ()
    ) -> None:
        self.target = target
        self.completed: set[str] = set()
        self.error: str | None = None
        self._follow = follow
        self._reports = 0
        self._process = subprocess.Popen(
            python_command("runner.store.mlflow.mirror_main"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=MLFLOW_ENVIRONMENT | _NO_RETRIES | {"OMP_NUM_THREADS": "1"} | dict(os.environ),
            process_group=0,  # Ctrl-C does not reach it. In a new session, Linux would ignore its niceness.
            text=True,
        )
        # The URI may hold a password, so it is kept out of the command line.
        request = {
            "parent": os.getpid(),
            "root": str(target.root),
            "uri": target.uri,
            "follow": follow,
            "retire": retire,
        }
        self._send(json.dumps(request | {"runs": [str(directory.path) for directory in directories]}))
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def finish(self, stall_seconds: float) -> None:
        """Ask for a final copy and wait for the process to end. It is killed if it stalls for `stall_seconds`."""
        self._follow = False
        self._send("finish")
        progress, since = (0, 0.0), time.monotonic()
        try:
            with suppress(psutil.Error):
                watched = psutil.Process(self._process.pid)
                while self._process.poll() is None:
                    # Importing MLflow and creating a store report nothing, but they do use the processor.
                    now = self._reports, sum(watched.cpu_times()[:2])
                    if now[0] > progress[0] or now[1] > progress[1] + 0.2:
                        progress, since = now, time.monotonic()
                    if time.monotonic() - since > stall_seconds:
                        self.error = f"no answer for {stall_seconds:.0f} s"
                        break
                    time.sleep(0.02)
        finally:
            self.stop()

    def stop(self) -> None:
        """Kill the process at once. A later copy sends whatever is missing."""
        self._process.kill()
        self._process.wait()
        self._listener.join(1)
        with suppress(OSError):
            self._process.communicate()

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):
            print(line, file=self._process.stdin, flush=True)

    def _listen(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            report = json.loads(line) if line.startswith("{") and line.endswith("}\n") else {}
            if "done" in report:
                self.completed.add(report["done"])
            if "error" not in report:
                self._reports += 1
                continue
            if self._follow and self.error is None:
                log.warning("MLflow at %s is not answering (%s). Training goes on.", self.target, report["error"])
            self.error = report["error"]


@contextmanager
def following(directory: RunDirectory, target: Target | None) -> Iterator[None]:
    """Copy the run in `directory` to `target` while the block runs. With None as the target, nothing is copied.

    After the block, this waits for a working MLflow to catch up, but only warns about a dead one.
    """
    if target is None or not target.is_usable_here:
        yield
        return
    mirror = Mirror(target, [directory], follow=True)
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        mirror.stop()
        raise
    finally:
        mirror.finish(STALL_SECONDS)
        if not mirror.completed:
            log.warning(
                "MLflow at %s does not have all of this run (%s). Nothing is lost: run `runner sync` when it is back.",
                target,
                mirror.error or "the copy was interrupted",
            )


def copy_runs(target: Target, directories: Sequence[RunDirectory], stall_seconds: float) -> Mirror:
    """Bring the copies of the runs in `directories` up to date in `target`, and return the finished mirror.

    The store is created if there is none. The copy is given up if it stalls for `stall_seconds`.
    """
    mirror = Mirror(target, directories, follow=False)
    mirror.finish(stall_seconds)
    return mirror


def retire(target: Target, uuids: Sequence[str]) -> str | None:
    """Mark the runs with these `uuids` as deleted in `target`. Returns what went wrong, or None."""
    mirror = Mirror(target, [], follow=False, retire=uuids)
    mirror.finish(STALL_SECONDS)
    return None if mirror.completed >= set(uuids) else mirror.error or "it was interrupted"


def catch_up(directory: RunDirectory, record: Record, target: Target | None) -> None:
    """Copy to `target` what it lacks of the run in `directory`, which has this `record` and is not training.

    As at the end of training, a dead MLflow causes only a short wait and a warning.
    """
    if target and is_behind(directory, record, target):
        with following(directory, target):
            pass
