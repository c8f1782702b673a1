"""A thread that gets the main thread out of a wait that has to end, and ends the process if that fails.

It first has the main thread raise an exception, which works in Python code and in most system calls. A collective or
a stalled mount does not return to Python. Then this thread records the end itself, and exits.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

from runner.errors import RunFailedError
from runner.system import sentinel

T = TypeVar("T")

POKE = signal.SIGURG
"""The signal by which the thread interrupts the main thread. Its default action is to do nothing."""
POLL_SECONDS = 0.2
PATIENCE_SECONDS = 2.0
"""How long a wait may go on after a stopping signal. A batch that is merely slow is not torn apart."""
UNWIND_SECONDS = 4.0
"""How long the main thread has to react, before the process is ended without it."""
LAST_WORDS_SECONDS = 120.0
"""The limit for saving and recording before that end. The disk may be what hangs."""


class Interrupted(SystemExit):
    """The signal `number` ends the work at once. Uncaught, it exits with 128 plus that number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


class WaitAbandoned(Interrupted):
    """The wait for `subject` gave way to a first signal, `number`. Nothing is half done, so the caller may save."""

    def __init__(self, number: int, subject: str) -> None:
        super().__init__(number)
        self.subject = subject


class _Raise(BaseException):
    """Carries an ordinary error past a data set's `except Exception`, which might retry for ever."""


@dataclass
class _Wait:
    limit: float
    subject: Callable[[], str]
    overdue: Callable[[], RunFailedError]
    seconds: float = 0.0
    seconds_since_signal: float = 0.0
    error: BaseException | None = None


class Watchdog:
    """Watches the main thread's waits, and the signals that the process gets. `signals.watched` runs one."""

    def __init__(self) -> None:
        self.relayed: Callable[[], int] = lambda: 0
        """Gives the number of a signal that a launcher has passed on, or 0."""
        self.exits_on_signal = False
        """Whether a first signal is to end the process, and its handler has yet to run."""
        self._signal = 0
        self._wait: _Wait | None = None
        self._check: Callable[[], BaseException | None] = lambda: None
        self._ending: BaseException | None = None
        self._raised: BaseException | None = None
        self._last_words: list[Callable[[BaseException], None]] = []
        self._exiting = threading.Lock()
        self._done = threading.Event()

    def start(self, stopping: Sequence[int]) -> None:
        """Start the thread and the sentinel, which counts the `stopping` signals. The caller must have them blocked."""
        numbers = map(str, [os.getpid(), int(signal.SIGKILL), *map(int, stopping)])
        command = [sys.executable, "-I", "-S", sentinel.__file__, *numbers]
        self._sentinel = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        assert self._sentinel.stdin and self._sentinel.stdout
        os.set_blocking(self._sentinel.stdin.fileno(), False)
        os.set_blocking(self._sentinel.stdout.fileno(), False)
        self._wakeup = signal.set_wakeup_fd(self._sentinel.stdin.fileno(), warn_on_full_buffer=False)
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread and the sentinel."""
        self._done.set()
        signal.set_wakeup_fd(self._wakeup)
        with self._sentinel:
            self._sentinel.kill()
            self._thread.join()

    def wait_for(
        self, result: Callable[[], T], subject: Callable[[], str], limit: float, overdue: Callable[[], RunFailedError]
    ) -> T:
        """Return `result()`, or after `limit` seconds raise the error that `overdue` makes.

        Raises `WaitAbandoned` if a stopping signal has come, and the result does not follow soon. `subject` gives
        the words for what was awaited.
        """
        if not hasattr(self, "_thread"):
            return result()
        wait = self._wait = _Wait(limit, subject, overdue)
        try:
            value = result()
        except (_Raise, Exception):
            if wait.error is None:
                raise
        finally:
            self._wait = None
        if wait.error:  # also where a bare `except` swallowed it, and may have made up another result
            raise wait.error from None
        return value

    @property
    def is_waiting(self) -> bool:
        """Whether the main thread is inside `wait_for`."""
        return self._wait is not None

    @contextmanager
    def checking(self, check: Callable[[], BaseException | None]) -> Iterator[None]:
        """Call `check` every few seconds during the block. An error that it returns twice ends the block."""
        self._check = check
        try:
            yield
        except _Raise:
            assert self._ending
            raise self._ending from None
        finally:
            self._check = lambda: None
            if isinstance(self._ending, Exception):
                self._ending = None

    @contextmanager
    def before_exit(self, last_words: Callable[[BaseException], None]) -> Iterator[None]:
        """If the process has to be ended during the block, first call `last_words` with the cause, on another thread.

        The main thread stands still meanwhile. Those of inner blocks are called first.
        """
        self._last_words.append(last_words)
        try:
            yield
        finally:
            self._last_words.remove(last_words)

    def interrupt(self, number: int, frame: FrameType | None) -> None:
        """Handle `POKE`, the signal `number`, by raising in the main thread's `frame` whatever is due."""
        if self._exiting.locked():
            threading.Event().wait()
        if self._ending is not None and self._ending is not self._raised:
            self._raised = self._ending
            raise _Raise if isinstance(self._ending, Exception) else self._ending
        if self._wait and self._wait.error and not (frame and frame.f_code is Watchdog.wait_for.__code__):
            raise _Raise

    def _watch(self) -> None:
        """Time is counted in polls, so that it stands still while the job is suspended."""
        polls, stuck, suspected = 0, 0.0, False
        while not self._done.wait(POLL_SECONDS):
            polls += 1
            self._read_sentinel()
            if polls % round(2 / POLL_SECONDS) == 0 and self._ending is None:
                found = (check := self._check)()
                found = found if check is self._check else None  # its block may have ended meanwhile
                self._ending, suspected = found if suspected else None, found is not None
            cause = self._ending or self._overdue()
            if cause is None and self._signal and self.exits_on_signal:
                cause = Interrupted(self._signal)
            if cause is not None and not stuck:
                self._poke()
            stuck = 0.0 if cause is None else stuck + POLL_SECONDS
            if cause is not None and stuck > UNWIND_SECONDS:
                self._exit(cause)

    def _read_sentinel(self) -> None:
        assert self._sentinel.stdout
        for byte in self._sentinel.stdout.read(256) or b"":
            if byte < sentinel.END:
                self._signal = self._signal or byte
                continue
            self._ending = Interrupted(byte - sentinel.END)
            if byte - sentinel.END == signal.SIGINT:
                self._raised = self._ending  # its own handler raises KeyboardInterrupt
            self._poke()

    def _overdue(self) -> BaseException | None:
        if (wait := self._wait) is None:
            return None
        if wait.error is None:
            wait.seconds += POLL_SECONDS
            number = self._signal or self.relayed()
            wait.seconds_since_signal += POLL_SECONDS if number else 0
            if wait.seconds_since_signal > PATIENCE_SECONDS:
                wait.error = WaitAbandoned(number, wait.subject())
            elif wait.seconds > wait.limit + POLL_SECONDS:
                wait.error = wait.overdue()
        return wait.error

    def _poke(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, POKE)

    def _exit(self, cause: BaseException) -> None:
        self._exiting.acquire()
        self._poke()  # should the main thread wake up after all, it stops in the handler

        def say_last_words() -> None:
            for last_words in reversed(self._last_words):
                try:
                    last_words(cause)
                except Exception as error:
                    _tell(f"Warning: while stopping: {error}")

        speaker = threading.Thread(target=say_last_words, daemon=True)
        speaker.start()
        speaker.join(LAST_WORDS_SECONDS)
        if isinstance(cause, WaitAbandoned):
            _tell(f"Warning: Stopped waiting for {cause.subject}.")
        if isinstance(cause, Interrupted):
            _tell(f"Stopped by {signal.Signals(cause.number).name}, inside a call that did not return.")
            os._exit(128 + cause.number)
        _tell(f"Error: {cause}")
        os._exit(1)


def _tell(text: str) -> None:
    with suppress(OSError):  # print and logging take locks, which the main thread may hold
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))
