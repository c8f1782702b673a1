"""Run a command in a forked process that is killed at an exact write, or that cannot write much."""

import itertools
import multiprocessing
import os
import resource
import signal
import sys

from runner.cli import main

# A fork server that has imported torch makes a real process in a tenth of a second.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "runner.launch.launcher", "alembic.command", "PIL.PngImagePlugin"])


def run(folder, arguments, **harm):
    """The exit code and stderr."""
    process = FORKS.Process(target=_child, args=(folder, arguments), kwargs=harm)
    process.start()
    process.join()
    return process.exitcode, (folder / "stderr").read_text()


def run_together(folder, commands, **environment):
    """The exit codes."""
    processes = [FORKS.Process(target=_child, args=(folder, command, environment)) for command in commands]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def _child(folder, arguments, environment=(), kill_at_sync=None, kill_at_sql=None, max_file_bytes=None):
    os.chdir(folder)
    os.environ.update(environment)
    sys.stderr = sys.stdout = (folder / "stderr").open("w")
    syncs, statements, fsync, pid = itertools.count(), itertools.count(), os.fsync, os.getpid()

    def die_if(now):
        if now and os.getpid() == pid:  # and not in the process that draws the run's images
            os.kill(pid, signal.SIGKILL)

    # Each replacement syncs twice, just before and just after its rename.
    os.fsync = lambda file: die_if(next(syncs) == kill_at_sync) or fsync(file)
    if kill_at_sql is not None:
        import sqlalchemy as sa

        sa.event.listen(sa.Engine, "after_cursor_execute", lambda *_: die_if(next(statements) == kill_at_sql))
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    main(arguments)
