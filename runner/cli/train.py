"""The commands `train`, `resume`, `finetune`, `fork` and `lr-find`."""

import functools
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
    """Add the options that every training command has.

    The command's `function` gets `slurm` and `as_json` as they are, and the others as `run_options`.
    """

    @click.option(
        "--until", metavar="INTERVAL", help="Pause at this step, epoch or elapsed time, such as '2 epochs' or '30 min'."
    )
    @click.option("--slurm", is_flag=True, help="Submit to a SLURM cluster. The [slurm] section sets the resources.")
    @click.option(
        "--profile", is_flag=True, help="Profile some steps, and say whether data or compute limits the speed."
    )
    @click.option("-d", "--delete", is_flag=True, help="Delete the run and start it over.")
    @click.option("--accept-changes", is_flag=True, help="Resume even though the data or your code has changed.")
    @click.option(
        "--code-of",
        metavar="RUN",
        shell_complete=options.complete_run,
        help="Use your code as this run recorded it, instead of the current files.",
    )
    @click.option("-q", "--quiet", is_flag=True, help="Show only warnings, errors and the result.")
    @click.option(
        "--logging",
        "logging_file",
        type=Path,
        metavar="FILE",
        help="A logging config to use instead of the shipped logging.yml.",
    )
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
        from runner.launch.options import Options, pause_at
        from runner.logs import Logging

        logging = Logging(logging_file, quiet)
        logging.apply()
        pause = pause_at(until, f"--until {until}")
        with _code_of(rest["root"], code_of):
            function(run_options=Options(delete, accept_changes, pause, logging, profile), **rest)

    return wrapper


def training_command(function: Function) -> Function:
    """Turn `function` into a command that trains one run, here or on SLURM, and prints it.

    `function` returns a callable that builds the request, because only rank 0 is to build it.
    """

    @launch_options
    @functools.wraps(function)
    def wrapper(run_options: "Options", slurm: bool, as_json: bool, **rest: Any) -> None:
        from runner.system import memory

        make_request = function(**rest)
        if slurm:
            _submit(make_request, run_options, as_json)
            return
        with signals.exiting(), redirect_stdout(sys.stderr):  # keep a task's prints out of the result on stdout
            with memory.gc_paused("torch"):
                import torch

                from runner.launch.launcher import launch

                torch.optim.SGD([torch.zeros(())])  # the first optimizer makes torch import as much again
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
    """Train a run, or resume it if it has begun.

    Without -c, the config is read from ./config.ini.
    """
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
    """Resume a run from its stored config.

    -m can change only the settings that are outside the id.
    """
    from runner.config.layers import read_layers
    from runner.store import lock
    from runner.store.index import queries

    settings = read_layers((), modify)

    def make() -> "Request":
        from runner.launch.request import resumption

        directory = queries.find(root, reference)
        if not click.get_current_context().params["slurm"]:  # with --slurm, the holder may be the run's own job
            lock.refuse_if_held(directory.path)
        if directory.read().is_adaptation:
            from runner.sequences.adapt.requests import resuming

            return resuming(directory, settings)
        return resumption(directory, settings)

    return make


@options.command()
@click.option(
    "-f",
    "--from",
    "source",
    metavar="RUN|FILE",
    shell_complete=options.complete_run,
    help="The weights to start from.  [default: the best finished run that is not a finetune]",
)
@click.option(
    "-i",
    "--ignore",
    cls=options.MultiValueOption,
    multiple=True,
    metavar="REGEX...",
    help="Weights to leave out. Each regex is matched from the start of a name.",
)
@click.option(
    "--rename",
    multiple=True,
    metavar="OLD=NEW",
    help="Replace a prefix of the source's weight names. 'model.=' drops that prefix.",
)
@options.layered_config
@training_command
def finetune(
    root: Path, source: str | None, ignore: tuple[str, ...], rename: tuple[str, ...], layers: Layers
) -> MakeRequest:
    """Train a new run that starts from another's best weights.

    The new run inherits the other's config. The settings that you give override it.
    """
    settings = layers.read(default_file=False)

    def make() -> "Request":
        from runner.launch.finetune import finetuning

        return finetuning(root, source, settings, bool(layers.files), ignore, rename)

    return make


@options.command()
@options.run_argument
@click.option("--at", metavar="STEP|best|last", help="The checkpoint to continue from.  [default: last]")
@options.layered_config
@training_command
def fork(root: Path, reference: str, at: str | None, layers: Layers) -> MakeRequest:
    """Continue from a run's checkpoint under a new config.

    The new run gets its own id, and takes over the whole training state. Use this to train a finished run for longer.
    """
    settings = layers.read(default_file=False)

    def make() -> "Request":
        from runner.launch.fork import forking

        return forking(root, reference, at, settings)

    return make


@options.command("lr-find")
@options.layered_config
@click.option(
    "--min-lr",
    type=click.FloatRange(0, 1e9, min_open=True),
    default=1e-6,
    show_default=True,
    metavar="RATE",
    help="The learning rate to start at.",
)
@click.option(
    "--max-lr",
    type=click.FloatRange(0, 1e9, min_open=True),
    default=10.0,
    show_default=True,
    metavar="RATE",
    help="The learning rate to end at.",
)
@click.option(
    "--steps",
    type=click.IntRange(10, 100_000),
    default=100,
    show_default=True,
    metavar="N",
    help="The steps from --min-lr to --max-lr.",
)
@click.option(
    "-o", "--output", type=Path, default="lr-find.png", show_default=True, metavar="FILE", help="The file for the plot."
)
@options.as_json
def lr_find(root: Path, layers: Layers, min_lr: float, max_lr: float, steps: int, output: Path, as_json: bool) -> None:
    """Suggest a learning rate.

    It raises the learning rate step by step until the loss diverges, and plots the loss. No run is created or changed.
    """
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
