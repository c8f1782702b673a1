"""The entry point of a rank that the runner started itself."""

import logging
import os
import pickle
import signal
import sys
from pathlib import Path

from runner.system import atomic, failures, signals
from runner.system.processes import die_with
from runner.system.watchdog import Interrupted


def main() -> None:
    """Perform the work that the launcher left in its scratch folder, then end the process."""
    parent, folder, threads = sys.argv[1:]
    die_with(int(parent))
    scratch = Path(folder)
    alive = scratch / f"pid.{os.getpid()}"
    alive.touch()
    os.dup2(2, 1)  # stdout is for the command's result
    sys.path[:] = [*(scratch / "path").read_text().split("\n"), *sys.path]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    defaults = {
        "OMP_NUM_THREADS": threads,
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    os.environ.update(defaults | dict(os.environ))
    with signals.catching(relay=scratch / "signal") as stop:
        code = _work(scratch, stop)
        if code == 0:
            alive.unlink()
        sys.stdout.flush()
        # An orderly exit would wait for the other ranks after a failure, and otherwise races with gloo's threads.
        os._exit(code)


def _work(scratch: Path, stop: signals.StopRequest) -> int:
    """Returns the exit code."""
    from runner.engine.distributed.group import Group  # only now, because torch reads the environment as it loads

    work = pickle.loads((scratch / "work").read_bytes())
    group = Group(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    def report(error: BaseException) -> None:
        if not isinstance(error, Interrupted | KeyboardInterrupt):
            failures.report(work.reports, group.rank, group.explain(error), group.lost_a_peer(error))

    try:
        work.logging.apply()
        group = Group.join().with_timeout(work.timeout)
        if not group.is_main:
            logging.disable(logging.INFO)
        with signals.watched() as watchdog, watchdog.before_exit(report):
            number = work.perform(group, stop)
        if number and group.is_main:
            atomic.write_text(scratch / "signal", str(number))
        group.all_reduce_max(0)  # no rank leaves while another may still be reading from it
    except BaseException as error:
        report(error)
        if isinstance(error, KeyboardInterrupt):
            return 128 + signal.SIGINT
        return 128 + error.number if isinstance(error, Interrupted) else 1
    return 0
