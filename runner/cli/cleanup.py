"""The commands `tag`, `rm` and `gc`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runner.cli import options
from runner.cli.options import Function, filters
from runner.cli.output import note, print_json, print_table
from runner.errors import InputError

if TYPE_CHECKING:
    from runner.store.cleanup import Removal
    from runner.store.index.filters import Filter

MakePlan = Callable[[], "list[Removal]"]
MAX_CHARACTERS = {"name": 250, "note": 5000, "tag": 250}  # what MLflow keeps


@options.command()
@options.run_argument
@click.argument("tags", metavar="[TAG]...", nargs=-1)
@click.option("-a", "--add", multiple=True, metavar="TAG", help="Add a tag: a word or key=value. Repeatable.")
@click.option("--remove", multiple=True, metavar="TAG", help="Remove a tag. A key also removes key=value. Repeatable.")
@click.option("-r", "--name", metavar="NAME", help="Rename the run. '' removes its name.")
@click.option("--note", "text", metavar="TEXT", help="Replace the run's note. '' removes it.")
@options.as_json
def tag(
    root: Path,
    reference: str,
    tags: tuple[str, ...],
    add: tuple[str, ...],
    remove: tuple[str, ...],
    name: str | None,
    text: str | None,
    as_json: bool,
) -> None:
    """Add tags to a run, or edit its name and note.

    The run's copy in MLflow is updated too. This also works while the run is training.
    """
    from runner.config.secrets import redact
    from runner.store.index import queries
    from runner.store.mlflow.sync import catch_up_runs
    from runner.store.run import Run
    from runner.store.tags import save_edit

    directory, added = queries.find(root, reference), [redact(new.strip()) for new in (*tags, *add)]
    texts = {key: redact(value.strip()) or None for key, value in (("name", name), ("note", text)) if value is not None}
    for kind, value in [*texts.items(), *(("tag", new) for new in added)]:
        if len(value or "") > MAX_CHARACTERS[kind]:
            raise InputError(f"A {kind} has at most {MAX_CHARACTERS[kind]:,} characters. Shorten this one.")
    if not all(new.partition("=")[0] for new in added):
        raise InputError("A tag is a word or key=value, and one of these is empty or starts with =.")
    if texts or added or remove:
        save_edit(directory.tags_file, directory.read().config["run"], texts, added, remove)
        catch_up_runs([directory])
    run = Run.read(directory)
    if texts.get("name") and len(queries.named(directory.root, str(run.name))) > 1:
        note(f"Another run has that name too, so commands will need this one's id, {run.id}.")
    if as_json:
        print_json(run.to_json())
        return
    found = run.config["run"]
    print_table(
        None,
        [("id", run.id), ("name", run.name), ("tags", ", ".join(found["tags"]) or None), ("note", found.get("note"))],
    )


def removal_command(function: Function) -> Function:
    """Turn `function` into a command that frees space, with `--yes`, `--dry-run` and `--json`.

    `function` returns a callable that plans the removals. The plan is shown, confirmed and then applied.
    """

    @click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
    @click.option("-n", "--dry-run", is_flag=True, help="Only say what would be freed.")
    @options.as_json
    @functools.wraps(function)
    def wrapper(root: Path, yes: bool, dry_run: bool, as_json: bool, **rest: Any) -> None:
        from runner.store.cleanup import apply_removals

        plan: MakePlan = function(root=root, **rest)
        removals = plan()
        _describe(removals, to_stderr=as_json)
        if removals and not (dry_run or yes):
            _confirm(_size(removals))
            removals = [found for found in plan() if found in removals]  # the question may have stood for hours
        if not dry_run:
            removals = apply_removals(root, removals)
        if as_json:
            rows: list[dict[str, Any]] = [
                {"id": r.record.id, "whole": r.files is None, "files": r.files or [], "bytes": r.size} for r in removals
            ]
            print_json({"removed": not dry_run, "bytes": sum(r.size for r in removals), "runs": rows})
        else:
            click.echo(f"{'Would free' if dry_run else 'Freed'} {_size(removals)}." if removals else "Nothing to free.")

    return wrapper


@options.command()
@options.run_arguments(required=True)
@removal_command
def rm(root: Path, references: tuple[str, ...]) -> MakePlan:
    """Remove runs, and their copies in MLflow.

    It lists what would be removed, and asks first.
    """
    from runner.store.cleanup import plan_removal
    from runner.store.index import queries

    return functools.partial(plan_removal, root, [queries.find(root, reference) for reference in references])


@options.command()
@click.option(
    "--keep",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Keep each run's N newest checkpoints.  [default: 1]",
)
@click.option("--keep-failed", is_flag=True, help="Keep failed runs, and remove only their old checkpoints.")
@filters
@removal_command
def gc(root: Path, keep: int, keep_failed: bool, where: "Filter") -> MakePlan:
    """Remove failed runs, and the old checkpoints of the others.

    It lists what would be removed, and asks first. Runs that are training are left alone, and a failed run
    whose error says to resume it is kept.
    """
    from runner.store.cleanup import plan_gc

    return functools.partial(plan_gc, root, where, keep, failed=not keep_failed)


def _describe(removals: "list[Removal]", to_stderr: bool) -> None:
    from runner.store.run import Run

    rows = []
    for removal in removals:
        run, count = Run.read(removal.directory), len(removal.files or ())
        what = f"{count} old checkpoint{'s' * (count > 1)}" if count else "the whole run"
        best = run.best and f"{run.best['metric']} {run.best['value']:.4g}"
        rows.append([run.id, run.name, run.status, f"{run.step}/{run.total_steps}", best, what, _size([removal])])
    if rows:
        print_table(["id", "name", "status", "step", "best", "to remove", "frees"], rows, to_stderr)


def _confirm(size: str) -> None:
    try:
        agreed = click.confirm(f"Remove this for good, to free {size}?", err=True)
    except click.Abort:
        raise InputError("There was no answer, so nothing was removed. --yes goes ahead without asking.") from None
    if not agreed:
        note("Nothing was removed.")
        raise click.exceptions.Exit(1)


def _size(removals: "list[Removal]") -> str:
    import humanize

    return humanize.naturalsize(sum(removal.size for removal in removals))
