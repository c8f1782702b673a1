"""The entry point of the process that trains one trial of a sweep."""

import os
import pickle
import sys
from pathlib import Path

from runner.errors import RunnerError
from runner.system import failures, signals
from runner.system.processes import die_with


def main() -> None:
    """Train the trial that the parent pickled to stdin, and exit with the code that `runner train` would.

    A failure's summary is written to the file that the first argument names.
    """
    report = Path(sys.argv[1])
    # sys.argv is replaced, so that the run records the sweep's command.
    parent, sys.argv, root, settings, options, slot = pickle.load(sys.stdin.buffer)
    die_with(parent)
    slot.occupy()
    options.logging.apply()
    try:
        with signals.exiting():
            from runner.launch.launcher import launch
            from runner.launch.request import training

            signal_number = launch(lambda: training(root, settings), options).signal
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        print(failures.describe(error), file=sys.stderr)
        report.write_text(failures.summarise(error), errors="backslashreplace")
        sys.exit(error.exit_code if isinstance(error, RunnerError) else 1)
    sys.exit(128 + signal_number if signal_number else os.EX_OK)
