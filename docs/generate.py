"""Write docs/reference.md and docs/api.md from the declarations in the code: `make docs`."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import click

import runner
from runner.cli import main
from runner.config import signatures, standard
from runner.config.adapt import AdaptSection
from runner.config.keys import outside_the_id
from runner.config.merged import plain
from runner.config.schedules import SCHEDULES
from runner.config.values import as_text
from runner.engine.code.importer import import_class
from runner.engine.resolve import BUILT_IN
from runner.engine.task import Progress
from runner.promises.report import Finding, Report

DOCS = Path(__file__).parent
GENERATED = "Generated from the code by `make docs`.\n"
API = {
    "Training": [runner.train, runner.resume, runner.finetune, runner.fork],
    "Finding runs": [runner.runs, runner.best, runner.Run],
    "Using a trained model": [runner.predict, runner.evaluate, runner.export, runner.load],
    "Writing a task": [
        runner.Task,
        Progress,
        runner.Section,
        runner.added,
        runner.deterministic,
        runner.draws_later,
        runner.Graph,
    ],
    "Other training loops": [runner.Update, runner.all_gather],
    "Checking a task": [runner.check, Report, Finding],
    "Writing a detector": [runner.Detector, runner.Instances, runner.Field],
    "Writing a head": [runner.Head, runner.Peaks],
    "Callbacks": [runner.Callback, runner.Event],
    "Errors": [
        runner.RunnerError,
        runner.InputError,
        runner.LockedError,
        runner.RunFailedError,
        runner.CheckFailedError,
    ],
}
INTERNAL = {"Run.of", "Run.read", "Section.model_config"}


def cell(text):
    return " ".join(str(text).split()).replace("|", "\\|")


def commands():
    yield "## Commands\n"
    yield "Every command takes `--root DIR`. `RUN` is an id, a unique start of one, a name or a directory.\n"
    for name, command in main.commands.items():
        context = click.Context(command, click.Context(main, **main.context_settings), f"runner {name}")
        usage = " ".join(command.collect_usage_pieces(context)[1:])
        yield f"### `runner {f'{name} {usage}'.strip()}`\n\n{cell(command.help)}\n"
        rows = [p.get_help_record(context) for p in command.params if isinstance(p, click.Option) and p.name != "root"]
        if rows:
            yield "| option | meaning |\n|---|---|"
            yield from (f"| `{cell(option)}` | {cell(text)} |" for option, text in rows)
            yield ""


def keys(title, section, without=()):
    yield f"### {title}\n"
    if section.__doc__:
        yield f"{cell(section.__doc__)}\n"
    yield "| key | default | meaning |\n|---|---|---|"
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
            for schedule in list(dict.fromkeys(SCHEDULES.values()))[1:]:
                names = " or ".join(f"`{label}`" for label, found in SCHEDULES.items() if found is schedule)
                yield from keys(f"`[schedule]` with {names}", schedule, without=section.model_fields)
    yield "### `[loss]`\n\nA weight or a [ramp](methods.md#loss-weights) for each of the task's loss terms.\n"
    yield "### `[callbacks]` (outside the id)\n\nUnder a label of your choice, each callback's `file.py:Class`.\n"
    yield from keys("`[callbacks.LABEL]` (outside the id)", standard.CallbackSection)
    yield from keys("`[adapt]`, of `runner adapt` alone", AdaptSection)
    yield "## Sections of the built-in tasks\n"
    users = {}
    for task, reference in BUILT_IN.items():
        for name, section in signatures.task_sections(import_class(reference, Path(), task))[1].items():
            users.setdefault((name, section), []).append(f"`{task}`")
    for (name, section), tasks in users.items():
        yield from keys(f"`[{name}]` of {', '.join(tasks)}", section)


def markdown(docstring):
    """An `Args:` block becomes a table, and another indented block Python code."""
    prose, _, arguments = docstring.partition("\n\nArgs:\n")
    code = re.compile(r"^ {4}.*(?:\n+ {4}.*)*", re.MULTILINE)
    yield code.sub(lambda block: f"```python\n{textwrap.dedent(block[0])}\n```", prose) + "\n"
    if arguments:
        yield "| argument | meaning |\n|---|---|"
        for name, text in re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE):
            yield f"| `{name}` | {cell(text)} |"
        yield ""


def function(node, title):
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    signature = f"{node.name}({ast.unparse(node.args).replace('=', ' = ')}) -> {ast.unparse(node.returns)}"
    yield f"{title}\n\n```python\n{signature}\n```\n"
    yield from markdown(ast.get_docstring(node))


def attributes(node):
    """The table of a class's public attributes, each with the docstring below it."""
    rows = []
    for statement, following in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(statement, ast.AnnAssign | ast.Assign):
            name = ast.unparse(statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0])
            is_literal = isinstance(statement.value, ast.Constant | ast.Tuple | ast.Dict)
            default = f"`{ast.unparse(statement.value)}`" if is_literal else ""
            text = following.value.value if isinstance(following, ast.Expr) else ""
            if not name.startswith("_") and f"{node.name}.{name}" not in INTERNAL:
                rows.append(f"| `{name}` | {default} | {cell(text)} |")
    return ["| attribute | default | meaning |\n|---|---|---|", *rows, ""] if rows else []


def definition(public):
    (node,) = ast.parse(inspect.getsource(public)).body
    title = f"### `{'runner.' if node.name in runner.__all__ else ''}{node.name}`"
    if isinstance(node, ast.FunctionDef):
        yield from function(node, title)
        return
    yield f"{title}\n"
    yield from markdown(ast.get_docstring(node))
    yield from attributes(node)
    for method in node.body:
        if isinstance(method, ast.FunctionDef) and not method.name.startswith("_"):
            name = f"{node.name}.{method.name}"
            yield from () if name in INTERNAL else function(method, f"#### `{name}`")


def api():
    for heading, definitions in API.items():
        yield f"## {heading}\n"
        for public in definitions:
            yield from definition(public)


def pages():
    """The text of each generated page, by its path."""
    return {
        DOCS / "reference.md": "\n".join(["# Commands and config keys\n", GENERATED, *commands(), *sections()]),
        DOCS / "api.md": "\n".join(["# Python API\n", GENERATED, *api()]),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
