"""Tell a slow upload from a stalled one. MLflow's client reports no progress, so the kernel is asked for it."""

import os
import socket
import struct
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

Heartbeat = Callable[[float], None]
"""A function that is called after each bit of progress, with the seconds of silence that may rightly follow."""

LEAST_BYTES = 16_384  # less than this is a trickle, and no progress
FORWARDED_BYTES_A_SECOND = 1_000_000  # a proxy or a server may take a whole file, and be silent while it passes it on
LONGEST_SILENCE_SECONDS = 120.0  # MLflow's client waits no longer for an answer
SLOWEST_BYTES_A_SECOND = 100_000  # assumed where the kernel cannot be asked

_BYTES_ACKED = struct.Struct("120xQ")  # in Linux's struct tcp_info


@contextmanager
def watching(size: int, heartbeat: Heartbeat) -> Iterator[None]:
    """Call `heartbeat` for as long as bytes leave this process during the block, which uploads `size` bytes."""
    if sys.platform != "linux":
        heartbeat(size / SLOWEST_BYTES_A_SECOND)
        yield
        return

    def watch(before: Counter[str]) -> None:
        moved = reported = 0
        while not ended.wait(0.25):
            now = _bytes_sent()
            moved, before = moved + (now - before).total(), now
            if moved >= reported + LEAST_BYTES:
                reported = moved
                heartbeat(min(min(moved, size) / FORWARDED_BYTES_A_SECOND, LONGEST_SILENCE_SECONDS))

    ended = threading.Event()
    watcher = threading.Thread(target=watch, args=(_bytes_sent(),), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _bytes_sent() -> Counter[str]:
    """The bytes that this process has written to files, and those that the peer of each connection has confirmed."""
    counts: Counter[str] = Counter()
    with suppress(psutil.Error, AttributeError, ValueError):  # a kernel may be built without these counters
        counts["files"] = psutil.Process().io_counters().write_chars
    with suppress(OSError):
        for entry in list(os.scandir("/proc/self/fd")):
            with suppress(OSError, struct.error):  # closed by now, or no TCP socket
                if (name := os.readlink(entry)).startswith("socket:"):  # noqa: PTH115 (it is no path)
                    with socket.fromfd(int(entry.name), socket.AF_INET, socket.SOCK_STREAM) as twin:
                        info = twin.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
                    (counts[name],) = _BYTES_ACKED.unpack(info)
    return counts
