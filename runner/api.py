"""`runner.train` and `runner.load`."""

import signal
from pathlib import Path

from runner.config.intervals import Interval
from runner.config.layers import Modifications, default_files, read_layers
from runner.engine.task import Task
from runner.engine.trained import open_trained
from runner.errors import InputError
from runner.launch.launcher import launch
from runner.launch.options import Options
from runner.launch.request import training
from runner.logs import Logging
from runner.store.directory import resolve_root
from runner.store.run import Run


def train(
    *files: str | Path,
    modify: Modifications = (),
    root: str | Path | None = None,
    until: str | None = None,
    delete: bool = False,
    accept_changes: bool = False,
    quiet: bool = False,
) -> Run:
    """Train or resume a run, as `runner train` does, and return it.

    `modify` holds `section/key=value` texts, or is a dict by `section/key`. After saving, Ctrl-C raises
    KeyboardInterrupt and the other stopping signals SystemExit, so that a loop over runs stops too.
    """
    try:
        options = Options(
            delete, accept_changes, None if until is None else Interval.parse(until), Logging(quiet=quiet)
        )
    except ValueError as error:
        raise InputError(f"until={until!r}: {error}.") from None
    with options.logging.unless_configured():
        settings = read_layers(files or default_files(), modify)
        outcome = launch(lambda: training(resolve_root(root), settings), options)
    if outcome.signal:
        raise KeyboardInterrupt if outcome.signal == signal.SIGINT else SystemExit(128 + outcome.signal)
    return outcome.run


def load(
    run_or_file: Run | str | Path,
    root: str | Path | None = None,
    *,
    at: int | str | None = None,
    modify: Modifications = (),
    trust: bool = False,
) -> Task:
    """The task with its best weights (or those `at` a step or "last"), on the CPU and in eval mode.

    A checkpoint outside its run that names a user's task is loaded only with `trust`, since that runs the task's code.
    """
    reference = run_or_file.dir if isinstance(run_or_file, Run) else run_or_file
    return open_trained(resolve_root(root), reference, at, read_layers((), modify), trust).task
