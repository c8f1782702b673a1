"""The entry point of the mirror process. It reads a request from stdin and writes reports to stdout, as JSON lines."""

import json
import logging
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.config.secrets import redact
from runner.store.directory import RunDirectory
from runner.store.mlflow.target import Target
from runner.system.processes import die_with

PUSH_SECONDS = 3.0
RETRY_SECONDS = 20.0
NICENESS = 10  # where training fills every core, this leaves the copy a tenth of one

_reports = sys.stdout


def main() -> None:
    """Copy the requested runs to MLflow, then exit. Stopping signals are ignored: it dies with its parent instead."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals a job's every process
        signal.signal(number, signal.SIG_IGN)
    request = json.loads(sys.stdin.readline())
    die_with(request["parent"])
    sys.stdout = sys.stderr  # MLflow prints links
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    target = Target(Path(request["root"]), request["uri"])
    directories = [RunDirectory(Path(path)) for path in request["runs"]]
    if request["follow"]:
        os.nice(NICENESS)
        _follow(target, directories[0])
    _copy_once(target, directories, request["retire"])
    os._exit(0)  # tearing down what MLflow imported would keep the run waiting for another second


def _follow(target: Target, directory: RunDirectory) -> None:
    """Copy the run as it trains, until the launcher sends another line. Returns only if the final copy is pending."""
    from runner.store.mlflow.upload import MlflowStore, RunUploader

    def await_the_end() -> None:
        sys.stdin.readline()
        ended.set()

    ended = threading.Event()
    threading.Thread(target=await_the_end, daemon=True).start()
    while not ended.is_set():
        try:
            uploader = RunUploader(MlflowStore(target, _heartbeat), directory, _heartbeat)
            while True:
                last = ended.is_set()
                uploader.push(final=last)
                if last:
                    _report(done=str(directory.path))
                    os._exit(0)
                ended.wait(PUSH_SECONDS)
        except Exception as error:
            _report(error=_reason(error))
            ended.wait(RETRY_SECONDS)


def _copy_once(target: Target, directories: list[RunDirectory], removed: list[str]) -> None:
    from runner.store.mlflow.upload import MlflowStore, RunUploader

    try:
        store = MlflowStore(target, _heartbeat)
        store.client.get_experiment_by_name("Default")  # a dead server should be waited for once, not once a run
        for uuid in removed:
            store.retire(uuid)
            _report(done=uuid)
    except Exception as error:
        _report(error=_reason(error))
        return
    for directory in directories:
        try:
            RunUploader(store, directory, _heartbeat).push(final=True)
            _report(done=str(directory.path))
        except Exception as error:
            _report(error=_reason(error))


def _reason(error: BaseException) -> str:
    """The innermost cause of an error. It says "Connection refused" where MLflow's own message is a paragraph."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(redact((str(error).strip() or type(error).__name__).splitlines()[0]))[:300]


def _heartbeat() -> None:
    _report()


def _report(**fields: Any) -> None:
    with suppress(OSError):
        print(json.dumps(fields), file=_reports, flush=True)
