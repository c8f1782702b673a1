"""eval and replay: commands that run a trained model."""

import dataclasses
import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from runner.cli import options
from runner.cli.printing import print_json, print_table
from runner.errors import abridge


@options.command("eval")
@options.run_argument
@click.option("--split", default="val", show_default=True, metavar="SPLIT", help="train, val or test.")
@click.option("--at", metavar="STEP|last", help="Use this checkpoint instead of the best weights.")
@click.option("--trust", is_flag=True, help="Run the task that a checkpoint file names.")
@options.modify
@options.as_json
def eval_(
    root: Path, reference: str, split: str, at: str | None, trust: bool, modify: tuple[str, ...], as_json: bool
) -> None:
    """Score a run's best weights, or a checkpoint file, on a split."""
    from runner.config.layers import read_layers
    from runner.engine.trained import open_trained

    with redirect_stdout(sys.stderr):
        trained = open_trained(root, reference, at, read_layers((), modify), trust)
        scores = trained.score(split)
    if as_json:
        print_json({"split": split, "step": trained.state["step"], "metrics": scores})
    else:
        print_table([f"{split}, step {trained.state['step']}", "value"], scores.items())


@options.command()
@options.run_argument
@options.modify
@options.as_json
def replay(root: Path, reference: str, modify: tuple[str, ...], as_json: bool) -> None:
    """Run a failed step again, and name the first module whose output or gradient is not finite."""
    from runner.config.layers import read_layers
    from runner.engine.replay import replay as run_again
    from runner.store import queries

    with redirect_stdout(sys.stderr):
        found = run_again(queries.find(root, reference), read_layers((), modify))
    if as_json:
        print_json(dataclasses.asdict(found))
        return
    culprit = f"{found.module}, in {found.operation}" if found.operation else found.module
    rows = [
        ("step", found.step),
        ("failed with", found.error),
        ("learning rate", found.lr),
        ("samples", abridge(map(str, found.samples), 32) + (" (the batch is not finite)" if found.bad_batch else "")),
        ("loss terms", "  ".join(f"{name} {value:.4g}" for name, value in found.terms.items())),
        (f"first non-finite {found.kind}", culprit) if found.kind else ("result", "everything is finite this time"),
    ]
    print_table(None, rows)
