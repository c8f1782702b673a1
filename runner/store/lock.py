"""The lock that makes one process the only writer of a run directory."""

import fcntl
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from runner.errors import InputError, LockedError

LOOKING_SECONDS = 30.0
"""How long a launch waits for the shared lock of another process's `is_held`."""


@contextmanager
def holding(directory: Path) -> Iterator[Callable[[], bool]]:
    """Hold the lock of the run `directory` during the block, or raise LockedError at once if it is taken.

    The kernel releases the lock when its holder dies, so a crash leaves no stale lock. The block gets a function
    that says whether the locked directory is still the one at that path, and has not been moved or removed.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(directory / "lock", fallback_to_soft=False, preserve_lock_file=True)
    holder = directory / "lock.json"
    deadline = time.monotonic() + LOOKING_SECONDS
    while not lock.is_locked:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            refuse_if_held(directory)
            if time.monotonic() > deadline:
                raise LockedError(
                    f"A process that looks at run {directory.name} is stuck, and holds its lock."
                ) from None
            time.sleep(0.002)  # it was only another process's `is_held`
        except (OSError, NotImplementedError) as error:
            raise InputError(
                f"Cannot lock {directory}: {error}. Choose a --root that is writable, on a file system with flock."
            ) from None
    locked = (directory / "lock").stat()

    def is_in_place() -> bool:
        with suppress(OSError):
            return os.path.samestat(locked, (directory / "lock").stat())
        return False

    try:
        started = datetime.now().astimezone().isoformat(sep=" ", timespec="seconds")
        with suppress(OSError):  # --delete must work on a full disk
            holder.write_text(json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "started": started}))
        yield is_in_place
    finally:
        if is_in_place():
            holder.unlink(missing_ok=True)
        lock.release()


def is_held(directory: Path) -> bool:
    """Whether some process holds the lock of the run `directory`.

    The check briefly takes a shared lock. That does not disturb other checks, and `holding` waits it out.
    """
    try:
        with (directory / "lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def refuse_if_held(directory: Path) -> None:
    """Raise LockedError, naming the holder's pid and host, if the run `directory` is locked."""
    if is_held(directory):
        raise LockedError(f"Run {directory.name} is being trained by {_holder(directory)}. Wait for it, or stop it.")


def _holder(directory: Path) -> str:
    for _ in range(20):  # a holder writes its name just after it gets the lock
        with suppress(OSError, ValueError, KeyError):
            holder = json.loads((directory / "lock.json").read_bytes())
            return f"pid {holder['pid']} on host {holder['host']}, started {holder['started']}"
        time.sleep(0.025)
    return "another process"
