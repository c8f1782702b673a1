"""Start one process for each rank through torch's elastic launcher, and watch over them."""

import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import psutil
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from runner.config.intervals import Interval
from runner.engine.devices import Placement
from runner.engine.distributed.group import Group
from runner.errors import RunFailedError, RunnerError
from runner.logs import Logging
from runner.system import atomic, failures
from runner.system.processes import python_command
from runner.system.signals import StopRequest

GRACE_SECONDS = 4.0
"""How long the other ranks have to end by themselves after one has failed."""
SAVING_SECONDS = 25.0
"""The same after a stopping signal, when rank 0 is to save although another had to be ended."""


class Work(Protocol):
    """What each rank is handed, pickled."""

    @property
    def logging(self) -> Logging:
        """How the rank sets up its logging."""

    @property
    def reports(self) -> Path:
        """The folder in which a rank that fails leaves its error."""

    @property
    def timeout(self) -> Interval:
        """How long a rank waits for the others."""

    def perform(self, group: Group, stop: StopRequest) -> int:
        """Do one rank's part, in `group`. Returns the signal that `stop` caught, or 0."""


class RankDiedError(RunFailedError):
    """A rank ended without reporting an error, as when it was killed."""


def run_on_ranks(work: Work, placement: Placement, stop: StopRequest) -> int:
    """Perform `work` in as many new processes as `placement` says, and wait for them.

    A signal that `stop` catches is passed on to them. Returns its number, or 0.
    """
    with tempfile.TemporaryDirectory(prefix="runner-") as name, socket.create_server(("127.0.0.1", 0)) as listener:
        scratch, port = Path(name), listener.getsockname()[1]
        (scratch / "work").write_bytes(pickle.dumps(work))  # read only by our own children, from a private folder
        (scratch / "path").write_text("\n".join(sys.path))
        # The launcher's own store would listen on every interface; finding this one on its port, it shares it.
        store = TCPStore(
            "127.0.0.1",
            port,
            1,
            True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=os.dup(listener.fileno()),
        )
        # On the main thread the launcher would take over the signals, and kill ranks that are still saving.
        with ThreadPoolExecutor(1) as thread:
            launched = thread.submit(_launch, placement, scratch, port)
            try:
                killed = _watch(launched, scratch, stop)
            finally:
                while not launched.done():
                    _kill(scratch)
                    wait([launched], 0.05)
        del store
        try:
            launched.result()
        except ChildFailedError as error:
            raise _cause(error, killed, work.reports) from None
        return stop.number or (int((scratch / "signal").read_text()) if (scratch / "signal").exists() else 0)


def _launch(placement: Placement, scratch: Path, port: int) -> None:
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=placement.processes,
        logs_specs=DefaultLogsSpecs(log_dir=str(scratch / "logs")),
        run_id=scratch.name,
        rdzv_backend="static",
        rdzv_endpoint=f"127.0.0.1:{port}",
        rdzv_configs={"rank": 0},
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(("torch.distributed.elastic", "torch.distributed.launcher")):
            logging.getLogger(name).disabled = True  # its account of a failure would bury the rank's own
    python, *arguments = python_command("runner.engine.distributed.rank_main")
    threads = placement.threads if placement.kind == "cpu" else 1
    elastic_launch(config, python)(*arguments, str(os.getpid()), str(scratch), str(threads))


def _watch(launched: Future[Any], scratch: Path, stop: StopRequest) -> set[int]:
    """Pass a signal on, and end the ranks that hang once another has failed. Returns the pids that were killed."""
    deadline = None
    while not wait([launched], 0.05).done:
        if stop.number and not (scratch / "signal").exists():
            atomic.write_text(scratch / "signal", str(stop.number))
        if deadline is None and not all(map(psutil.pid_exists, _pids(scratch))):
            deadline = time.monotonic() + (SAVING_SECONDS if stop.number else GRACE_SECONDS)
        if deadline and time.monotonic() > deadline:
            return _kill(scratch)
    return set()


def _pids(scratch: Path) -> list[int]:
    """Of the ranks that have started and have not ended well."""
    return [int(path.suffix[1:]) for path in scratch.glob("pid.*")]


def _kill(scratch: Path) -> set[int]:
    alive = {child.pid for child in psutil.Process().children()} & set(_pids(scratch))
    for pid in alive:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return alive


def _cause(error: ChildFailedError, killed: set[int], reports: Path) -> RunnerError:
    """A rank's own error, or else a death without a word, or else a lost connection."""
    if reported := failures.first_reported(reports):
        return reported
    silent = {rank: failure for rank, failure in error.failures.items() if not failures.has_reported(reports, rank)}
    died = {rank: failure for rank, failure in silent.items() if failure.pid not in killed}
    if not died and (reported := failures.first_reported(reports, or_following=True)):
        return reported
    rank, failure = min((died or error.failures).items(), key=lambda item: item[1].exitcode == 1)
    how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else f"exited with {failure.exitcode}"
    hint = {
        -signal.SIGKILL: " The machine may have run out of memory.",
        -signal.SIGABRT: " NCCL does that after a GPU's error, or after system/collective_timeout; see stderr.",
    }.get(failure.exitcode, "")
    return RankDiedError(f"Rank {rank} (pid {failure.pid}) {how}.{hint} Repeat the command to resume.")
