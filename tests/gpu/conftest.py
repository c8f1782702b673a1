"""The fixture `gpus`, through which a test runs commands on pretended GPUs."""

import contextlib
import shutil

import pytest
from gpu_machine import HERE, Machine, Server


@pytest.fixture(scope="session")
def gpu_server():
    """The processes in which the commands run."""
    with contextlib.closing(Server()) as server:
        yield server


@pytest.fixture
def gpus(gpu_server, tmp_path):
    """`gpus(2)` is a machine with two pretended GPUs. It works in `tmp_path`, which holds a small user's project."""
    shutil.copytree(HERE / "project", tmp_path, dirs_exist_ok=True)
    return lambda count: Machine(gpu_server, tmp_path, count)
