"""The expected errors, and two aids for wording them. An error's message names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class RunnerError(Exception):
    """The base class of the errors that `runner` expects. The message names the cause and the remedy.

    The command line prints the message without a traceback, and exits with the class's `exit_code`. From Python, catch
    this class to handle all of them:

        try:
            runner.train("config.ini")
        except runner.RunnerError as error:
            print(error, error.exit_code)
    """

    exit_code = 1


class RunFailedError(RunnerError):
    """Training began and could not go on, as when the loss is not finite or the disk is full.

    The checkpoints that were saved before are intact, and the same command resumes from the newest. The exit code is 1.
    """


class InputError(RunnerError):
    """A config, an argument or a file cannot be used as it is. The exit code is 2.

    Raise it in your own task to report bad input without a traceback:

        if width % heads:
            raise runner.InputError("task/width must be a multiple of task/heads.")
    """

    exit_code = 2


class LockedError(RunnerError):
    """Another process is training the run, or a SLURM job needs it. The message says which.

    The run is not changed, so it is safe to try again later. The exit code is 75.
    """

    exit_code = 75


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the one of `choices` that is nearest to `word`, or lists them if none is near."""
    names = sorted(choices)
    if near := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {abridge(names, 20)}." if names else "There are none to choose from."


def abridge(names: Iterable[str], most: int = 5) -> str:
    """Join `names` with commas. If there are more than `most`, the rest are only counted."""
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")
