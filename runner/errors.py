"""Expected errors. Each carries its exit code, and its text names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class RunnerError(Exception):
    """An error that the command line shows without a traceback."""

    exit_code = 1


class RunFailedError(RunnerError):
    """Training began and could not go on."""


class InputError(RunnerError):
    """A config, an argument or a file cannot be used as it is."""

    exit_code = 2


class LockedError(RunnerError):
    """Another process is training the run."""

    exit_code = 75


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them when none is near."""
    names = sorted(choices)
    if near := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {abridge(names, 20)}." if names else "There are none to choose from."


def abridge(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and how many follow."""
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")
