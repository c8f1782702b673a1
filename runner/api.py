"""`runner.train` and `runner.load`."""

import signal
from pathlib import Path

from runner.config.intervals import Interval
from runner.config.layers import Modifications, default_files, read_layers
from runner.deploy.overrides import LOADED, refuse_unused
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

    After saving, Ctrl-C raises KeyboardInterrupt and the other stopping signals SystemExit, so that a loop over runs
    stops too.

    Args:
        files: Config files, of which a later one wins. With none, ./config.ini is read if it exists.
        modify: Settings that win over the files: `section/key=value` texts, or a dict by `section/key`.
        root: The folder of runs. The default is `RUNNER_ROOT`, or else ./runs.
        until: Pause at this step, epoch or elapsed time, such as `2 epochs`.
        delete: Delete the run and start it over.
        accept_changes: Go on although the data or your code has changed.
        quiet: Show only warnings and errors.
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
    """Return a trained task, on the CPU and in eval mode.

    Args:
        run_or_file: A run, its id, name or directory, or a checkpoint file.
        root: The folder of runs. The default is `RUNNER_ROOT`, or else ./runs.
        at: A checkpoint's step, or `last`. The default is the best weights.
        modify: Settings to lay over the stored config, as for `train`. One that would have no effect is refused.
        trust: Load a checkpoint that lies outside its run although it names a user's task, which runs that task's code.
    """
    reference = run_or_file.dir if isinstance(run_or_file, Run) else run_or_file
    trained = open_trained(resolve_root(root), reference, at, read_layers((), modify), trust)
    refuse_unused(trained, "load", LOADED)
    return trained.task
