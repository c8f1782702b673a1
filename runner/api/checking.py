"""`runner.check`."""

from pathlib import Path

from runner.api.calling import as_guest
from runner.api.settings import Layer, read_settings, with_default_file
from runner.config.layers import Modifications
from runner.engine.task import Task
from runner.launch.options import pause_at
from runner.logs import Logging
from runner.promises import checks
from runner.promises.report import CheckFailedError, Report


def check(
    *configs: Layer,
    task: type[Task] | str | None = None,
    modify: Modifications = (),
    root: str | Path | None = None,
    until: str | None = None,
    quiet: bool = False,
) -> Report:
    """Check that a task keeps the runner's promises, as `runner check` does, and return the findings.

    If one is a failure, it raises `CheckFailedError`, so a test needs no more than the call:

        def test_my_task():
            runner.check("config.ini", modify={"task/width": 8})

    `configs`, `task`, `modify` and `quiet` are as for `runner.train`.

    Args:
        root: It is taken so that a call of `runner.train` can be repeated as it is. Nothing there is read or written.
        until: The length of each trial, in steps or epochs. The default is a few steps.
    """
    length = pause_at(until, f"until={until!r}")
    with as_guest(Logging(quiet=quiet)):
        report = checks.check(read_settings(with_default_file(configs), modify, task), length)
    if not report:
        raise CheckFailedError(report)
    return report
