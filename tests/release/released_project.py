"""A temporary copy of the user's folder in `project/`, the command line as run there, and the recorded values."""

import json
import logging
import os
import shutil
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from click.testing import CliRunner

from runner.cli import main

HERE = Path(__file__).parent
PROJECT = HERE / "project"
RECORDED = HERE / "recorded"


@contextmanager
def project(stored_runs=False):
    """Work in a new copy of the project. With `stored_runs`, its root holds the runs that the release made."""
    with TemporaryDirectory(prefix="project-") as scratch:
        folder = Path(scratch).resolve()
        shutil.copytree(PROJECT, folder, dirs_exist_ok=True)
        if stored_runs:
            shutil.copytree(RECORDED / "root", folder / "runs")
        variables = {"RUNNER_CACHE": str(folder / "cache"), "MLFLOW_DISABLE_TELEMETRY": "true"}
        with chdir(folder), mock.patch.dict(os.environ, variables), mock.patch.object(sys, "path", sys.path[:]):
            for name in ("RUNNER_ROOT", "MLFLOW_TRACKING_URI", "SLURM_JOB_ID"):
                os.environ.pop(name, None)
            try:
                yield folder
            finally:
                for file in PROJECT.glob("*.py"):
                    sys.modules.pop(file.stem, None)


@contextmanager
def stand_in_slurm():
    """Put commands on the PATH that accept a job and never run it."""
    folder = Path("bin").resolve()
    folder.mkdir()
    for name, line in {"sbatch": "echo Submitted batch job 7", "srun": "", "squeue": ""}.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    with mock.patch.dict(os.environ, PATH=f"{folder}{os.pathsep}{os.environ['PATH']}"):
        yield


def command(*arguments, code=0):
    """Run a command in this process, and return click's result."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    try:
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
    assert result.exit_code == code, result.output
    return result


def report(*arguments):
    """What a command prints with `--json`."""
    return json.loads(command(*arguments, "--json").stdout)


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def breaks(released, found, path=""):
    """What `found` has lost or changed of `released`, in words. A dict may gain keys, but a list may not grow."""
    if isinstance(released, dict) and isinstance(found, dict):
        return [
            one
            for key, value in released.items()
            for one in (breaks(value, found[key], f"{path}/{key}") if key in found else [f"{path}/{key} is gone"])
        ]
    if isinstance(released, list) and isinstance(found, list) and len(released) == len(found):
        return [one for i, pair in enumerate(zip(released, found, strict=True)) for one in breaks(*pair, f"{path}/{i}")]
    return [] if released == found else [f"{path} was {released!r} and is {found!r}"]
