"""A signal asks for a stop, which the loop grants after the step."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class StopRequest:
    def __init__(self, relay: Path | None = None) -> None:
        """`relay` is a file into which the launcher writes the number of a signal that it got."""
        self._number = 0
        self._relay = relay

    @property
    def number(self) -> int:
        """Of the signal, or 0."""
        if self._relay and not self._number and self._relay.exists():
            return int(self._relay.read_text())
        return self._number

    def handle(self, number: int, frame: FrameType | None) -> None:
        earlier, self._number = self._number, self._number or number
        if earlier and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not earlier and not self._relay:
            with suppress(OSError):  # print and logging take locks, which the interrupted code may hold
                os.write(2, b"\nStopping after this step. Ctrl-C again stops at once, without saving.\n")


@contextmanager
def catching(relay: Path | None = None) -> Iterator[StopRequest]:
    request = StopRequest(relay)
    with _handled_by(request.handle, STOPPING):
        yield request


@contextmanager
def blocked() -> Iterator[None]:
    """A process that is forked inside the block never sees the stopping signals; this one sees them afterwards."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def exiting() -> Iterator[None]:
    """Before and after training there is nothing to save, and a stopping signal gives its exit code at once."""

    def leave(number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    with _handled_by(leave, STOPPING):  # SIGINT too, which a shell ignores for a command that it starts with &
        yield


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None], numbers: Iterable[int]) -> Iterator[None]:
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                before[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
