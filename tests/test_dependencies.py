"""pyproject.toml declares what the source imports, and a missing extra is named before any work."""

import ast
import re
import shlex
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from runner.system import extras

CHECKOUT = Path(__file__).parents[1]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
FOR_DEVELOPERS = {"bench", "dev"}
EXTRAS = {name: needs for name, needs in PROJECT["optional-dependencies"].items() if name not in FOR_DEVELOPERS}
REQUIREMENTS = [*PROJECT["dependencies"], *(need for needs in EXTRAS.values() for need in needs)]


def name_of(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def imported_packages():
    for path in [*CHECKOUT.glob("runner/**/*.py"), *CHECKOUT.glob("migrations/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.slow
def test_every_imported_package_is_declared():
    declared, providers = set(map(name_of, REQUIREMENTS)), packages_distributions()
    foreign = set(imported_packages()) - sys.stdlib_module_names - {"runner"}
    undeclared = {package for package in foreign if declared.isdisjoint(map(name_of, providers.get(package, ())))}
    assert undeclared == {"albumentations"}  # imported only to run a user's pipeline, who thus has it


def test_every_requirement_has_a_floor():
    assert [requirement for requirement in REQUIREMENTS if ">=" not in requirement] == []


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_command_for_a_missing_extra_installs_its_packages_into_this_python(extra):
    message, _, command = str(extras.missing(extra, "This")).partition(" Install it: ")
    assert message == f"This needs the `{extra}` extra."
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", *map(name_of, EXTRAS[extra])]


@pytest.mark.parametrize(
    "command",
    [("track", "--detections", "det.txt", "frames"), ("adapt", "frames", "--from", "a", "--teacher", "det.txt")],
    ids=lambda command: command[0],
)
def test_a_video_that_could_not_be_written_is_refused_before_any_input_is_read(project, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "`video` extra" in project.refuses(*command, "--video", "out.mp4")
