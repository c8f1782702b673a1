"""`runner.train`, `runner.resume`, `runner.finetune` and `runner.fork`."""

from collections.abc import Callable, Mapping
from pathlib import Path

from runner.api.arguments import Reference, Texts, as_reference, as_texts, root_for
from runner.api.calling import as_guest
from runner.api.settings import Layer, holds_config, read_settings, with_default_file
from runner.config.layers import Modifications
from runner.engine.task import Task
from runner.launch.finetune import finetuning
from runner.launch.fork import forking
from runner.launch.launcher import launch
from runner.launch.options import Options, pause_at
from runner.launch.request import Request, resumption, training
from runner.logs import Logging
from runner.store.directory import resolve_root
from runner.store.index import queries
from runner.store.run import Run
from runner.system import signals


def train(
    *configs: Layer,
    task: type[Task] | str | None = None,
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

        runner.train("config.ini", {"optim/lr": 0.01})
        runner.train({"train": {"epochs": 3}, "task": {"width": 32}}, task=Parity)

    Args:
        configs: Config files and dicts of settings, of which a later one wins. With none, ./config.ini is read if it
            exists. A Task class among them sets `task/name`.
        task: The Task class to train, or a `task/name`. It wins over the configs.
        modify: Settings that win over all those: `section/key=value` texts, or a dict.
        root: The folder of runs. The default is `RUNNER_ROOT`, or else ./runs.
        until: Pause at this step, epoch or elapsed time, such as `2 epochs`.
        delete: Delete the run and start it over.
        accept_changes: Go on although the data or your code has changed.
        quiet: Show only warnings and errors.
    """

    def request() -> Request:
        return training(resolve_root(root), read_settings(with_default_file(configs), modify, task))

    return _launch(request, until, delete, accept_changes, quiet)


def resume(
    run: Reference,
    *,
    modify: Modifications = (),
    root: str | Path | None = None,
    until: str | None = None,
    delete: bool = False,
    accept_changes: bool = False,
    quiet: bool = False,
) -> Run:
    """Resume a run from its stored config, as `runner resume` does, and return it.

    `root`, `until`, `delete`, `accept_changes` and `quiet` are as for `runner.train`.

    Args:
        run: A run, or its id, name or directory.
        modify: Settings outside the id, such as `system/workers`.
    """

    def request() -> Request:
        return resumption(queries.find(root_for(run, root), as_reference(run)), read_settings((), modify))

    return _launch(request, until, delete, accept_changes, quiet)


def finetune(
    source: Reference | Mapping[str, object] | None = None,
    *configs: Layer,
    ignore: Texts = (),
    rename: Texts | Mapping[str, str] = (),
    task: type[Task] | str | None = None,
    modify: Modifications = (),
    root: str | Path | None = None,
    until: str | None = None,
    delete: bool = False,
    accept_changes: bool = False,
    quiet: bool = False,
) -> Run:
    """Train a new run that starts from another's best weights, as `runner finetune` does, and return it.

    `task`, `modify`, `until`, `delete`, `accept_changes` and `quiet` are as for `runner.train`.

        runner.finetune(run, {"data/root": "cones", "train/epochs": 5}, ignore="head.*")

    Args:
        source: A run, its id, name or directory, or a file of weights. Leave it out for the best finished run that is
            not a finetune.
        configs: Config files and dicts of settings, which are laid over the source's config.
        ignore: The weights to leave out: one regex or several, each matched from the start of a name.
        rename: Prefixes to replace in the source's weight names: a dict from old to new, or `OLD=NEW` texts.
        root: The folder of runs. The default is that of a `Run` given as the source, else `RUNNER_ROOT`, else ./runs.
    """
    parent, layers = (None, (source, *configs)) if isinstance(source, Mapping) else (source, configs)
    pairs = [f"{old}={new}" for old, new in rename.items()] if isinstance(rename, Mapping) else as_texts(rename)

    def request() -> Request:
        reference, settings = None if parent is None else as_reference(parent), read_settings(layers, modify, task)
        return finetuning(root_for(parent, root), reference, settings, holds_config(layers), as_texts(ignore), pairs)

    return _launch(request, until, delete, accept_changes, quiet)


def fork(
    run: Reference,
    *configs: Layer,
    at: int | str | None = None,
    task: type[Task] | str | None = None,
    modify: Modifications = (),
    root: str | Path | None = None,
    until: str | None = None,
    delete: bool = False,
    accept_changes: bool = False,
    quiet: bool = False,
) -> Run:
    """Continue from a run's checkpoint under a new config, as `runner fork` does, and return the new run.

    `task`, `modify`, `until`, `delete`, `accept_changes` and `quiet` are as for `runner.train`.

        runner.fork(run, {"train/epochs": 20})

    Args:
        run: A run, or its id, name or directory.
        configs: Config files and dicts of settings, which are laid over that run's config.
        at: The step of the checkpoint to continue from, or `best`. The default is the last.
        root: The folder of runs. The default is that of a given `Run`, else `RUNNER_ROOT`, else ./runs.
    """

    def request() -> Request:
        step, settings = None if at is None else str(at), read_settings(configs, modify, task)
        return forking(root_for(run, root), as_reference(run), step, settings)

    return _launch(request, until, delete, accept_changes, quiet)


def _launch(request: Callable[[], Request], until: str | None, delete: bool, accept_changes: bool, quiet: bool) -> Run:
    options = Options(delete, accept_changes, pause_at(until, f"until={until!r}"), Logging(quiet=quiet))
    with as_guest(options.logging):
        outcome = launch(request, options)
    signals.pass_on(outcome.signal)
    return outcome.run
