"""A tiny process that makes sure that a second stopping signal ends its parent.

Python runs a signal's handler only between two bytecodes of the main thread, and runs no other thread while a C call
holds the GIL. But it writes each signal's number to its wakeup file at once, and that file is this process's stdin.

For each signal, the sentinel writes a byte with its number to stdout, which the parent's watchdog reads. When the
parent's time is up, it writes `END` plus the number. A parent that does not end even then is killed.

It runs as a script with the standard library alone, so that it starts in a hundredth of a second. Its arguments are
the parent's pid, and the numbers of SIGKILL and of `signals.STOPPING`. Importing `signal` would double that time.
"""

import os
import select
import sys
import time

END = 128

ECHO_SECONDS = 0.5
"""Signals this close together are one request. A scheduler signals each process, and launchers pass theirs on."""
SCHEDULER_SECONDS = 20.0
"""The time left to save after such an echo, or after a SIGTERM that follows SLURM's warning by SIGUSR1."""
REPEAT_SECONDS = 2.0
"""The time left after any other second signal but Ctrl-C, which leaves none."""
KILL_SECONDS = 7.0
"""How long after `END` the parent is killed."""


def main() -> None:
    """Follow the parent's signals until it ends."""
    parent, sigkill, *stopping = map(int, sys.argv[1:])
    sigint, sigterm, sigusr1, _ = stopping
    seen: list[int] = []
    latest, deadline, told = 0.0, float("inf"), False
    while os.getppid() == parent:
        readable = select.select([0], [], [], 0.25)[0]
        numbers, now = os.read(0, 256) if readable else b"", time.monotonic()
        if readable and not numbers:
            return
        for number in numbers:
            if number not in stopping or told:
                continue
            os.write(1, bytes([number]))
            if seen:
                is_scheduler = now - latest < ECHO_SECONDS or (number == sigterm and set(seen) == {sigusr1})
                left = 0 if number == sigint else SCHEDULER_SECONDS if is_scheduler else REPEAT_SECONDS
                deadline = min(deadline, now + left)
            if not seen or now - latest >= ECHO_SECONDS:
                latest = now
            seen.append(number)
        if now >= deadline and not told:
            os.write(1, bytes([END + seen[-1]]))
            deadline, told = now + KILL_SECONDS, True
        elif now >= deadline and os.getppid() == parent:
            try:
                os.write(2, b"Killed without saving, because a second signal had no effect.\n")
            finally:
                os.kill(parent, sigkill)


if __name__ == "__main__":
    main()
