"""The process of one rank that the runner started itself."""

import logging
import os
import pickle
import sys
from contextlib import ExitStack
from pathlib import Path

from runner import logs
from runner.engine import failures, signals
from runner.orphans import die_with
from runner.store import atomic


def main() -> None:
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
        went_well = _train(scratch, stop)
        if went_well:
            alive.unlink()
        sys.stdout.flush()
        # An orderly exit would wait for the other ranks after a failure, and otherwise races with gloo's threads.
        os._exit(0 if went_well else 1)


def _train(scratch: Path, stop: signals.StopRequest) -> bool:
    from runner.engine.group import Group  # only now, because torch reads the environment as it loads
    from runner.engine.loop import train_job

    job, group = pickle.loads((scratch / "job").read_bytes()), None
    try:
        job.logging.apply()
        group = Group.join()
        with ExitStack() as stack:
            if group.leads:
                stack.enter_context(logs.also_to(job.directory.log_file))
            else:
                logging.disable(logging.INFO)
            number = train_job(job, group, stop)
        if number and group.leads:
            atomic.write_text(scratch / "signal", str(number))
        group.largest(0)  # no rank leaves while another may still be reading from it
    except BaseException as error:
        if not (group and group.lost_a_peer(error)):
            failures.report(job.directory, int(os.environ["RANK"]), error)
        return False
    return True
