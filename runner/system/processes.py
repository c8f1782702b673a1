"""Start child processes, and make sure that none outlives the process that holds the run's lock."""

import ctypes
import os
import signal
import sys
import threading
import time

from runner.resources import PACKAGE

BACKGROUND_NICENESS = 10
"""For work beside a run. Where training fills every core, it leaves that work a tenth of one."""
_PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """Have this process killed as soon as the process that started it, with the pid `parent`, ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if os.getppid() != parent:  # it ended before we could ask
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)


def python_command(module: str) -> list[str]:
    """The command line that calls `main()` of `module` in a new interpreter.

    Unlike `python -m`, it cannot pick up a runner.py from the working directory.
    """
    code = f"import sys; sys.path.append({str(PACKAGE.parent)!r}); from {module} import main; main()"
    return [sys.executable, "-P", "-c", code]
