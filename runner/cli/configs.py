"""The commands `id`, `config` and `init`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from runner.cli import options
from runner.cli.options import Layers
from runner.cli.output import note, print_json
from runner.errors import InputError, suggest
from runner.resources import SHIPPED

if TYPE_CHECKING:
    from runner.config.merged import Config


@options.command("id")
@options.layered_config
@options.as_json
def id_(root: Path, layers: Layers, as_json: bool) -> None:
    """Print the run id that a config hashes to."""
    merged = _merge(root, layers)
    if as_json:
        print_json({"id": merged.id, "dir": root / merged.id})
    else:
        click.echo(merged.id)


@options.command()
@options.layered_config
@options.as_json
def config(root: Path, layers: Layers, as_json: bool) -> None:
    """Print the merged config, and where each value came from."""
    from runner.config.settings import flatten
    from runner.config.values import as_text

    merged = _merge(root, layers)
    if as_json:
        origins = {key: merged.origin(key) for key in flatten(merged.values)}
        print_json({"id": merged.id, "config": merged.values, "origins": origins})
        return
    click.echo(f"# run {merged.id}")
    for section, values in merged.values.items():
        click.secho(f"\n[{section}]", bold=True)
        for key, value in values.items():
            line = f"{key} = {as_text(value, quoted=True)}"
            click.echo(f"{line:<40}" + click.style(f"  # {merged.origin(f'{section}/{key}')}", dim=True))


@options.command()
@click.argument("recipe", default="quickstart")
@click.option(
    "-o", "--output", type=Path, default="config.ini", show_default=True, metavar="FILE", help="The file to write."
)
def init(root: Path, recipe: str, output: Path) -> None:
    """Write a starter config.

    RECIPE is `quickstart` by default, or another shipped config such as `bccd`.
    """
    recipes = {path.stem: path for path in (SHIPPED / "configs").glob("*.ini")}
    if recipe not in recipes:
        raise InputError(f"There is no recipe {recipe!r}. {suggest(recipe, recipes)}")
    text = recipes[recipe].read_bytes()
    try:
        if not output.exists():
            output.write_bytes(text)
        elif output.read_bytes() != text:
            raise InputError(f"{output} exists already, and is left as it is. Name another file with --output.")
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Name another file with --output.") from None
    click.echo(output)
    note(f"Train it with: runner train{'' if output == Path('config.ini') else f' -c {output}'}")


def _merge(root: Path, layers: Layers) -> "Config":
    settings = layers.read()  # a file that cannot be read is reported without waiting for torch
    from runner.launch.request import training

    with redirect_stdout(sys.stderr):
        return training(root, settings).config
