"""train, resume, finetune, fork and lr-find."""

import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runner.cli import options
from runner.cli.options import Function, Layers
from runner.cli.output import note, print_json, print_run
from runner.system import signals

if TYPE_CHECKING:
    from runner.launch.options import Options
    from runner.launch.request import Request

MakeRequest = Callable[[], "Request"]


def launch_options(function: Function) -> Function:
    """The options of every command that trains. The function gets most of them as `how`."""

    @click.option(
        "--until", metavar="INTERVAL", help="Pause at this step, epoch or elapsed time: '2 epochs', '30 min'."
    )
    @click.option("--slurm", is_flag=True, help="Submit to a SLURM cluster, as the [slurm] section says.")
    @click.option("--profile", is_flag=True, help="Trace some steps, and say whether data or compute is the limit.")
    @click.option("-d", "--delete", is_flag=True, help="Delete the run and start it over.")
    @click.option("--accept-changes", is_flag=True, help="Go on although the data or the task's code has changed.")
    @click.option(
        "--code-of",
        metavar="RUN",
        shell_complete=options.complete_run,
        help="Import your task's code as that run recorded it, whatever the files say now.",
    )
    @click.option("-q", "--quiet", is_flag=True, help="Show only warnings, errors and the result.")
    @click.option("--logging", "logging_file", type=Path, metavar="FILE", help="A logging config, like logging.yml.")
    @options.as_json
    @functools.wraps(function)
    def wrapper(
        until: str | None,
        code_of: str | None,
        profile: bool,
        delete: bool,
        accept_changes: bool,
        quiet: bool,
        logging_file: Path | None,
        **rest: Any,
    ) -> None:
        from runner.config.intervals import Interval
        from runner.errors import InputError
        from runner.launch.options import Options
        from runner.logs import Logging

        logging = Logging(logging_file, quiet)
        logging.apply()
        try:
            pause = None if until is None else Interval.parse(until)
        except ValueError as error:
            raise InputError(f"--until {until}: {error}.") from None
        with _code_of(rest["root"], code_of):
            function(run_options=Options(delete, accept_changes, pause, logging, profile), **rest)

    return wrapper


def training_command(function: Function) -> Function:
    """A command that trains one run. The function returns a maker of the request, for rank 0 to call."""

    @launch_options
    @functools.wraps(function)
    def wrapper(run_options: "Options", slurm: bool, as_json: bool, **rest: Any) -> None:
        from runner.system import memory

        make_request = function(**rest)
        if slurm:
            _submit(make_request, run_options, as_json)
            return
        with signals.exiting(), redirect_stdout(sys.stderr):  # what a task prints is no result
            with memory.gc_paused("torch"):
                from runner.launch.launcher import launch

                importlib.import_module("torch._dynamo")  # as the first optimizer would
            outcome = launch(make_request, run_options)
        if outcome.is_main:
            print_run(outcome.run, as_json)
        if outcome.signal:
            sys.exit(128 + outcome.signal)

    return wrapper


def _code_of(root: Path, reference: str | None) -> AbstractContextManager[None]:
    if reference is None:
        return nullcontext()
    from runner.engine.code.snapshot import code_of
    from runner.store.index import queries

    return code_of(queries.find(root, reference))


def _submit(make_request: MakeRequest, run_options: "Options", as_json: bool) -> None:
    with redirect_stdout(sys.stderr):
        from runner.store.run import Run
        from runner.sweep import slurm

        request = make_request()
        job = slurm.submit([request], run_options).get(request.directory)
    run = Run.read(request.directory)
    if as_json:
        print_json(run.to_json() | {"job": job and vars(job)})
    else:
        print_run(
            run, False, [("SLURM job", job and f"{job.id} {job.state}"), ("output", job and request.directory.slurm)]
        )


@options.command()
@options.layered_config
@training_command
def train(root: Path, layers: Layers) -> MakeRequest:
    """Train a run, or resume it. With no -c, ./config.ini is read."""
    settings = layers.read()

    def make() -> "Request":
        from runner.launch.request import training

        return training(root, settings)

    return make


@options.command()
@options.run_argument
@options.modify
@training_command
def resume(root: Path, reference: str, modify: tuple[str, ...]) -> MakeRequest:
    """Carry on with a run, from its stored config. -m changes settings outside the id."""
    from runner.config.layers import read_layers
    from runner.store import lock
    from runner.store.index import queries

    settings = read_layers((), modify)

    def make() -> "Request":
        from runner.launch.request import resumption

        directory = queries.find(root, reference)
        if not click.get_current_context().params["slurm"]:  # which knows its own job
            lock.refuse_if_held(directory.path)
        return resumption(directory, settings)

    return make


@options.command()
@click.option(
    "-f",
    "--from",
    "source",
    metavar="RUN|FILE",
    shell_complete=options.complete_run,
    help="The weights.  [default: the best finished run that is no finetune]",
)
@click.option(
    "-i",
    "--ignore",
    cls=options.MultiValueOption,
    multiple=True,
    metavar="REGEX...",
    help="Weights to leave out, matched from the start of their names.",
)
@click.option(
    "--rename", multiple=True, metavar="OLD=NEW", help="Change how the source's names start, as in 'model.='."
)
@options.layered_config
@training_command
def finetune(
    root: Path, source: str | None, ignore: tuple[str, ...], rename: tuple[str, ...], layers: Layers
) -> MakeRequest:
    """Train a new run from another's best weights, with these settings laid over its config."""
    from runner.config.settings import Setting

    settings = layers.read(default_file=False)
    for flag, values in (("ignore", ignore), ("rename", rename)):
        if values:
            settings[f"finetune/{flag}"] = Setting(list(values), f"--{flag}")

    def make() -> "Request":
        from runner.launch.finetune import finetuning

        return finetuning(root, source, settings, bool(layers.files))

    return make


@options.command()
@options.run_argument
@click.option("--at", metavar="STEP|best|last", help="The checkpoint to go on from.  [default: last]")
@options.layered_config
@training_command
def fork(root: Path, reference: str, at: str | None, layers: Layers) -> MakeRequest:
    """Go on from a checkpoint's whole state under a new config and id: the way to train a finished run longer."""
    settings = layers.read(default_file=False)

    def make() -> "Request":
        from runner.launch.fork import forking

        return forking(root, reference, at, settings)

    return make


@options.command("lr-find")
@options.layered_config
@click.option("--min-lr", type=click.FloatRange(0, 1e9, min_open=True), default=1e-6, show_default=True, metavar="RATE")
@click.option("--max-lr", type=click.FloatRange(0, 1e9, min_open=True), default=10.0, show_default=True, metavar="RATE")
@click.option("--steps", type=click.IntRange(10, 100_000), default=100, show_default=True, metavar="N")
@click.option("-o", "--output", type=Path, default="lr-find.png", show_default=True, metavar="FILE", help="The plot.")
@options.as_json
def lr_find(root: Path, layers: Layers, min_lr: float, max_lr: float, steps: int, output: Path, as_json: bool) -> None:
    """Raise the learning rate until the loss diverges, plot that, and suggest a rate. No run is touched."""
    settings = layers.read()
    from runner.diagnostics import lr_finder
    from runner.engine.resolve import resolve_config

    with redirect_stdout(sys.stderr):
        found = lr_finder.sweep(resolve_config(settings), min_lr, max_lr, steps)
    lr_finder.plot(found, output)
    if as_json:
        print_json({"suggestion": found.suggestion, "plot": output, **vars(found)})
        return
    ending = "diverged" if found.diverged else "had not diverged"
    note(f"The loss {ending} by a rate of {found.rates[-1]:.2g}. The plot is {output}.")
    click.echo(f"optim/lr={found.suggestion:g}" if found.suggestion else "The loss never fell. Try a lower --min-lr.")
