"""The command `sweep`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from runner.cli import options
from runner.cli.options import Layers
from runner.cli.output import note
from runner.cli.search import run_search
from runner.cli.train import launch_options
from runner.errors import InputError, RunFailedError
from runner.system import signals

if TYPE_CHECKING:
    from runner.launch.options import Options


@options.command()
@options.layered_config
@click.option(
    "-g",
    "--grid",
    cls=options.MultiValueOption,
    multiple=True,
    metavar="SECTION/KEY=A,B,C...",
    help="A setting and the values to try. Repeat it for more settings.",
)
@click.option(
    "--search",
    cls=options.MultiValueOption,
    multiple=True,
    metavar="SECTION/KEY=SPACE...",
    help="A setting to search, in place of a grid. Its space is log:1e-5:1, uniform:0:1, int:1:8 or a,b,c.",
)
@click.option("--trials", type=click.IntRange(1, 10_000), metavar="N", help="How many runs a search has in the end.")
@click.option("--halving", is_flag=True, help="Pause a search's runs early, and let only the best third go on, twice.")
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="How many runs train at once. They divide the GPUs and cores.  "
    "[default: 1; with --slurm, all of a grid or 4 of a search]",
)
@click.option("-n", "--dry-run", is_flag=True, help="Only list the runs, and what would be done with each.")
@launch_options
def sweep(
    root: Path,
    layers: Layers,
    grid: tuple[str, ...],
    jobs: int | None,
    dry_run: bool,
    slurm: bool,
    run_options: "Options",
    as_json: bool,
    search: tuple[str, ...] = (),
    trials: int | None = None,
    halving: bool = False,
) -> None:
    """Train a run for every combination of some settings, or search for the best.

    Repeat the command to go on: finished runs are skipped, and interrupted ones resume.
    """
    from runner.sweep.grid import parse

    if bool(grid) == bool(search):
        raise InputError("Give either --grid, as in --grid optim/lr=1e-3,3e-4, or --search with --trials.")
    if bool(search) != bool(trials) or (halving and not search):
        raise InputError("--search needs --trials, and --trials and --halving need --search.")
    if slurm and not dry_run:
        with signals.exiting():
            from runner.sweep.slurm import require_submitit

            require_submitit()
    if trials:
        from runner.sweep.search import spaces

        run_search(
            root,
            layers.read(),
            spaces.parse(search),
            count=trials,
            halving=halving,
            jobs=jobs,
            slurm=slurm,
            dry_run=dry_run,
            options=run_options,
            as_json=as_json,
        )
        return
    settings, axes = layers.read(), parse(grid)
    with signals.exiting(), redirect_stdout(sys.stderr):
        import torch

        from runner.cli.sweep_table import SweepTable
        from runner.store import lock, slurm_queue
        from runner.store.mlflow.sync import catch_up_runs
        from runner.sweep import slots
        from runner.sweep.plan import Plan
        from runner.sweep.pool import Pool

        plan = Plan.of(root, settings, axes)
        table, signal_number = SweepTable(plan), 0
        checks = not slurm or plan.trials[0].request.config.slurm.check
        changed = {trial.directory for trial in plan.changed(run_options)} if checks else set()
        pending = [
            t
            for t in plan.trials
            if run_options.delete or t.directory in changed or t.needs_training(run_options.until)
        ]
        if not run_options.logging.quiet:
            note(f"Sweep {plan.name}: {len(pending)} to train, of {len(plan.trials)}.")
        if dry_run:
            table.jobs = slurm_queue.queued((trial.directory for trial in pending), required=False)
            table.add_dry_run_actions(pending, run_options.delete)
        elif slurm:
            from runner.sweep.slurm import submit

            queued = slurm_queue.queued(trial.directory for trial in pending)
            free = [t for t in pending if t.directory in queued or not lock.is_held(t.directory.path)]
            plan.add_to_sweep(plan.trials)
            table.jobs = submit([trial.request for trial in free], run_options, jobs)
        else:
            plan.add_to_sweep(plan.trials)
            pool = Pool(
                pending, slots.divide(max(min(jobs or 1, len(pending)), 1), torch.cuda.device_count()), run_options
            )
            with table.live(run_options.logging.quiet) as show:
                signal_number = pool.run(show)
            table.errors = pool.errors
            if not signal_number:
                catch_up_runs(trial.directory for trial in plan.trials if trial.directory.exists())
    table.print(as_json)
    if signal_number:
        sys.exit(128 + signal_number)
    if table.errors:
        raise RunFailedError(
            f"{len(table.errors)} of {len(plan.trials)} runs failed. The same command tries them again."
        )
