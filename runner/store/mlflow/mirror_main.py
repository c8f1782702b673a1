"""The entry point of the mirror process. It reads a request from stdin and writes reports to stdout, as JSON lines.

The reports are:

- `{"progress": seconds}`: something got through, and that many seconds of silence may rightly follow.
- `{"busy": status}`: the server answered with an HTTP status that asks for a retry.
- `{"registered": version}`: the requested model is in the registry. Its key is "model".
- `{"done": key}`: the run with this path was copied, or the one with this uuid was retired. The key
  "overview" stands for the root's overview.
- `{"failed": key, "reason": ..., "remedy": ...}`: it was not, or not all of it.
"""

import json
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.store.directory import RunDirectory
from runner.store.mlflow.failures import CopyError, RunGoneError, answers, explain
from runner.store.mlflow.target import OVERVIEW, Target
from runner.system.memory import gc_paused
from runner.system.processes import BACKGROUND_NICENESS, die_with

if TYPE_CHECKING:
    from runner.store.mlflow.upload import MlflowStore

PUSH_SECONDS = 3.0
RETRY_SECONDS = 20.0
PAUSES = (3.0, 6.0, 12.0)
"""The seconds before each new start of a copy, once MLflow's client has used up its retries on a busy server."""

Work = Callable[[], CopyError | None]
"""The copy or the retirement of one run. It returns an error for what was refused, and raises any other."""


def main() -> None:
    """Copy the requested runs to MLflow, then exit. Stopping signals are ignored: it dies with its parent instead."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals a job's every process
        signal.signal(number, signal.SIG_IGN)
    request = json.loads(sys.stdin.readline())
    die_with(request["parent"])
    sys.stdout = sys.stderr  # MLflow prints links
    warnings.simplefilter("ignore")
    answers.listen(_report_answer)
    target = Target(Path(request["root"]), request["uri"])
    runs = {path: _Copy(target, RunDirectory(Path(path))) for path in request["runs"]}
    if request["follow"]:
        os.nice(BACKGROUND_NICENESS)
        _follow(*next(iter(runs.items())))
    jobs: dict[str, Work] = {uuid: partial(_retire, target, uuid) for uuid in request["retire"]}
    jobs |= {path: partial(run.push, final=True) for path, run in runs.items()}
    if request.get("model"):
        jobs["model"] = partial(_register, target, request["model"])
    jobs |= {OVERVIEW: partial(_overview, target)} if request["overview"] else {}
    _finish(jobs or {"": partial(_create, target)})
    os._exit(0)  # tearing down what MLflow imported would keep the run waiting for another second


class _Copy:
    """The copy of one run. After an error it starts over, from what the store says it has."""

    def __init__(self, target: Target, directory: RunDirectory) -> None:
        self._target, self._directory = target, directory
        self._uuid: str | None = None
        self._push: Callable[[bool], CopyError | None] | None = None

    def push(self, final: bool) -> CopyError | None:
        with gc_paused("mlflow"):
            from runner.store.mlflow.copier import RunCopier, require_run

        push, self._push = self._push, None
        try:
            self._uuid = self._uuid or self._directory.read().uuid
            require_run(self._directory, self._uuid)
            push = push or RunCopier(_store(self._target), self._directory, self._uuid).push
            refused = push(final)
        except Exception:
            if self._directory.exists():
                raise
            _take_back_folders(self._target)
            raise RunGoneError from None
        self._push = None if final else push
        return refused


def _follow(key: str, run: _Copy) -> None:
    """Copy the run as it trains, until the launcher sends another line."""

    def await_the_end() -> None:
        sys.stdin.readline()
        ended.set()

    ended = threading.Event()
    threading.Thread(target=await_the_end, daemon=True).start()
    while not ended.is_set():
        error, raised = _outcome(partial(run.push, final=False))
        if error:
            _report(failed=key, reason=str(error), remedy=error.remedy)
        ended.wait(RETRY_SECONDS if raised else PUSH_SECONDS)


def _finish(jobs: dict[str, Work]) -> None:
    """Do each of the `jobs`, and report on it under its key."""
    pauses, fatal = iter(PAUSES), None
    for key, job in jobs.items():
        error, raised = (fatal, False) if fatal else _outcome(job)
        while error and error.busy and raised and (pause := next(pauses, None)):
            time.sleep(max(pause, answers.pause))
            error, raised = _outcome(job)
        if error is None:
            pauses = iter(PAUSES)
            _report(done=key)
            continue
        _report(failed=key, reason=str(error), remedy=error.remedy)
        if error.unreachable or error.status in (401, 429, 502, 503, 504):  # waited for once, and not once a run
            fatal = error


def _outcome(job: Work) -> tuple[CopyError | None, bool]:
    """The error of `job`, if it has one, and whether that cut it short."""
    try:
        return job(), False
    except Exception as error:
        return explain(error), True


@cache
def _store(target: Target) -> "MlflowStore":
    from runner.store.mlflow.upload import MlflowStore

    return MlflowStore(target, lambda seconds: _report(progress=seconds))


def _create(target: Target) -> None:
    _store(target)


def _retire(target: Target, uuid: str) -> None:
    from runner.store.mlflow.copier import retire

    retire(_store(target), uuid)


def _overview(target: Target) -> None:
    from runner.store.mlflow.overview import publish

    publish(_store(target))


def _register(target: Target, model: dict[str, Any]) -> None:
    from runner.store.mlflow.registry import register

    _report(registered=register(_store(target), **model))


def _take_back_folders(target: Target) -> None:
    """Remove what MLflow made of a root that vanished in the middle of a call. It creates any folder that it misses."""
    if target.uri is None and (database := target.database) and not database.exists():
        shutil.rmtree(database.with_name("artifacts"), ignore_errors=True)
        with suppress(OSError):
            database.parent.rmdir()
            target.root.rmdir()


def _report_answer(status: int) -> None:
    if status in (408, 429) or status >= 500:
        _report(busy=status)
    else:
        _report(progress=0)


def _report(**fields: Any) -> None:
    with suppress(OSError):
        os.write(1, json.dumps(fields).encode() + b"\n")
