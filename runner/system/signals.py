"""Handle the signals that stop a run. During training a signal only requests a stop, which follows the step.

A second signal ends the process whatever it is doing. `sentinel` decides when, and `watchdog` sees to it.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

from runner.system.watchdog import POKE, Interrupted, Watchdog

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)

_watchdogs: list[Watchdog] = []  # the one that runs in this process, if any


class StopRequest:
    """Remembers the first stopping signal, so that the loop can save and stop at a safe point.

    A rank that a launcher started also passes `relay`, the file into which the launcher writes the number of a signal
    that it got.
    """

    def __init__(self, relay: Path | None = None) -> None:
        self._number = 0
        self._relay = relay

    @property
    def number(self) -> int:
        """The number of the signal that asked for a stop, or 0 if none has."""
        if self._relay and not self._number and self._relay.exists():
            return int(self._relay.read_text())
        return self._number

    def handle(self, number: int, frame: FrameType | None) -> None:
        """Handle the signal `number`; `frame` is not used. A Ctrl-C after any earlier signal interrupts at once."""
        earlier, self._number = self._number, self._number or number
        if earlier and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not earlier and not self._relay:
            more = f", because of {signal.Signals(number).name}"
            if number == signal.SIGINT:
                more = ". Ctrl-C again stops at once, without saving"
            with suppress(OSError):  # print and logging take locks, which the interrupted code may hold
                os.write(2, f"\nStopping after this step{more}.\n".encode())


@contextmanager
def catching(relay: Path | None = None) -> Iterator[StopRequest]:
    """Turn stopping signals into the yielded `StopRequest` during the block. `relay` is passed on to it."""
    request = StopRequest(relay)
    with watched() as watchdog, _handled_by(request.handle, STOPPING):
        before = watchdog.relayed, watchdog.exits_on_signal
        watchdog.relayed, watchdog.exits_on_signal = lambda: request.number, False
        try:
            yield request
        finally:
            watchdog.relayed, watchdog.exits_on_signal = before[0], before[1] and not request.number


@contextmanager
def watched() -> Iterator[Watchdog]:
    """Have the yielded watchdog run during the block. Nested blocks share one.

    Only the main thread can be interrupted, so any other gets a watchdog that does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield Watchdog()
    elif _watchdogs:
        yield _watchdogs[0]
    else:
        watchdog = Watchdog()
        with _handled_by(watchdog.interrupt, [POKE]), ExitStack() as running:
            with blocked():
                watchdog.start(STOPPING)
                running.callback(_stop_the_watchdog)
                _watchdogs.append(watchdog)
            yield watchdog


@contextmanager
def blocked() -> Iterator[None]:
    """Block the stopping signals during the block. This process gets them afterwards, and one forked in it never."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def exiting() -> Iterator[None]:
    """Exit at once on a stopping signal during the block, with the code 128 + its number.

    This is for the time before and after training, when there is nothing to save. Ctrl-C raises KeyboardInterrupt.
    """

    def leave(number: int, frame: FrameType | None) -> None:
        watchdog.exits_on_signal = False
        raise KeyboardInterrupt if number == signal.SIGINT else Interrupted(number)

    # SIGINT too, which a shell ignores for a command that it starts with &.
    with watched() as watchdog, _handled_by(leave, STOPPING):
        before, watchdog.exits_on_signal = watchdog.exits_on_signal, True
        try:
            yield
        finally:
            watchdog.exits_on_signal &= before


def pass_on(number: int) -> None:
    """End the caller as the signal `number`, which has paused a run, would have. 0 stands for no signal."""
    if number:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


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


def _stop_the_watchdog() -> None:
    if _watchdogs:  # a forked child has none
        _watchdogs.pop().stop()


def _leave_the_watchdog_behind() -> None:
    """A forked child has no watchdog thread, and its signals must not count as its parent's."""
    if _watchdogs:
        _watchdogs.clear()
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_leave_the_watchdog_behind)
