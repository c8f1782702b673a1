"""Word errors for the user, and pass a failed rank's error through a file to the process that reports it."""

import json
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from runner.config.secrets import redact
from runner.errors import InputError, RunFailedError, RunnerError
from runner.system import atomic


def explain(error: BaseException) -> BaseException:
    """Turn a failed write into a RunFailedError, which is shown without a traceback. Any other `error` is returned."""
    if isinstance(error, atomic.WriteError):
        return RunFailedError(
            f"Cannot write {error.filename}: {error.strerror}. What was saved before is whole; "
            "make room, and repeat the command to resume."
        )
    return error


def describe(error: BaseException) -> str:
    """The text to show for `error`: the message of an expected error, or else a traceback. Passwords are masked."""
    if isinstance(error, RunnerError):
        return str(redact(" ".join([str(error), *getattr(error, "__notes__", ())])))
    return str(redact("".join(traceback.format_exception(error)).rstrip()))


def summarise(error: BaseException) -> str:
    """One line about `error`, for run.json."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    if isinstance(error, RunnerError):
        return str(redact(next((line for line in reversed(lines) if "Error" in line.split()[0]), lines[0])))[:500]
    return str(redact(f"{type(error).__name__}: {lines[0]}"))[:500]


def report(folder: Path, rank: int, error: BaseException, follows: bool = False) -> None:
    """Write the `error` of this `rank` to a file in `folder`, where `first_reported` finds it.

    `follows` says that it looks like a mere result of another rank's end.
    """
    error = explain(error)
    text = describe(error) if isinstance(error, RunnerError) else f"Rank {rank} failed:\n{describe(error)}"
    found = {"time": time.time(), "text": text, "bad_input": isinstance(error, InputError), "follows": follows}
    try:
        atomic.write_json(folder / f".failure-{rank}.json", found)
    except OSError:  # the disk may be what failed
        print(text, file=sys.stderr)


def has_reported(folder: Path, rank: int) -> bool:
    """Whether `rank` has left an error in `folder`."""
    return (folder / f".failure-{rank}.json").exists()


def first_reported(folder: Path, or_following: bool = False) -> RunnerError | None:
    """The earliest error that a rank reported in `folder`, or None. Later ones are usually its consequences.

    Those that only seem to follow from another rank's end count with `or_following`, and only if there is no other.
    """
    reports = []
    with suppress(OSError):
        for path in folder.glob(".failure-*.json"):
            with suppress(OSError, ValueError):
                reports.append(json.loads(path.read_bytes()))
    reports = [found for found in reports if or_following or not found.get("follows")]
    if not reports:
        return None
    first = min(reports, key=lambda found: (bool(found.get("follows")), found["time"]))
    return (InputError if first["bad_input"] else RunFailedError)(first["text"])


def forget(folder: Path) -> None:
    """Delete the error reports in `folder`, so that a later launch does not take them for its own."""
    for path in folder.glob(".failure-*.json"):
        path.unlink(missing_ok=True)
