"""The command `completion`."""

from pathlib import Path

import click

from runner.cli import options


@options.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(root: Path, shell: str) -> None:
    """Print a script for tab completion in your shell.

    It completes commands, options and runs. To use it in bash, run: eval "$(runner completion bash)"
    """
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script
    click.echo(script(click.get_current_context().find_root().command, {}, "runner", "_RUNNER_COMPLETE").source())
