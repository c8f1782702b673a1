"""Write docs/reference.md from the declarations of the commands and the config keys: `make docs`."""

from pathlib import Path

import click

from runner.cli import main
from runner.config import signatures, standard
from runner.config.keys import outside_the_id
from runner.config.merged import plain
from runner.config.values import as_text
from runner.engine.code.importer import import_class
from runner.engine.resolve import BUILT_IN

PAGE = Path(__file__).with_name("reference.md")


def cell(text):
    return " ".join(str(text).split()).replace("|", "\\|")


def commands():
    yield "## Commands\n"
    yield "Every command takes `--root DIR`. `RUN` is an id, a unique start of one, a name or a directory.\n"
    for name, command in main.commands.items():
        context = click.Context(command, info_name=f"runner {name}")
        usage = " ".join(command.collect_usage_pieces(context)[1:])
        yield f"### `runner {f'{name} {usage}'.strip()}`\n\n{cell(command.help)}\n"
        rows = [p.get_help_record(context) for p in command.params if isinstance(p, click.Option) and p.name != "root"]
        if rows:
            yield "| option | |\n|---|---|"
            yield from (f"| `{cell(option)}` | {cell(text)} |" for option, text in rows)
            yield ""


def keys(title, section, without=()):
    yield f"### {title}\n"
    if section.__doc__:
        yield f"{cell(section.__doc__)}\n"
    yield "| key | default | |\n|---|---|---|"
    for key, field in section.model_fields.items():
        if key not in without:
            default = (
                "required" if field.is_required() else as_text(plain(field.get_default(call_default_factory=True)))
            )
            yield f"| `{key}` | {cell(default)} | {cell(field.description or '')} |"
    yield ""


def sections():
    yield "## Sections of every run\n"
    for name, section in standard.STANDARD.items():
        outside = " (outside the id)" if outside_the_id(f"{name}/") else ""
        yield from keys(f"`[{name}]`{outside}", section)
        if name == "optim":
            yield from keys("`[optim.GROUP]`", standard.GroupSection)
        if name == "schedule":
            for schedule in list(dict.fromkeys(standard.SCHEDULES.values()))[1:]:
                names = " or ".join(f"`{label}`" for label, found in standard.SCHEDULES.items() if found is schedule)
                yield from keys(f"`[schedule]` with {names}", schedule, without=section.model_fields)
    yield "### `[loss]`\n\nA weight or a [ramp](methods.md#loss-weights) for each of the task's loss terms.\n"
    yield "### `[callbacks]` (outside the id)\n\nUnder a label of your choice, each callback's `file.py:Class`.\n"
    yield from keys("`[callbacks.LABEL]` (outside the id)", standard.CallbackSection)
    yield "## Sections of the built-in tasks\n"
    users = {}
    for task, reference in BUILT_IN.items():
        for name, section in signatures.task_sections(import_class(reference, Path(), task))[1].items():
            users.setdefault((name, section), []).append(f"`{task}`")
    for (name, section), tasks in users.items():
        yield from keys(f"`[{name}]` of {', '.join(tasks)}", section)


def page():
    head = "# Reference\n\nGenerated from the code by `make docs`.\n"
    return "\n".join([head, *commands(), *sections()])


if __name__ == "__main__":
    PAGE.write_text(page())
