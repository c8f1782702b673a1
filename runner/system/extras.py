"""The extras of pyproject.toml that a feature needs, and what to tell a user who lacks one."""

import shlex
import sys

from runner.errors import InputError

PACKAGES = {
    "onnx": ("onnx", "onnxruntime"),
    "search": ("optuna", "scikit-learn"),
    "slurm": ("submitit",),
    "track": ("supervision", "trackers"),
    "video": ("av",),
}


def missing(extra: str, feature: str) -> InputError:
    """The error for a `feature` whose `extra` is not installed. It ends with the command that installs it.

    That names the packages, because `runner[extra]` on PyPI is another project. It names this Python, because the `pip`
    on the PATH may be another environment's.
    """
    command = shlex.join([sys.executable, "-m", "pip", "install", *PACKAGES[extra]])
    return InputError(f"{feature} needs the `{extra}` extra. Install it: {command}")
