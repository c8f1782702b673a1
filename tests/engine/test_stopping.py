"""Signals pause a run, and leave no process behind."""

import json
import os
import signal

import psutil
import pytest
from checks import assert_same_run, load, wait_until

NOISY = ["data/noise=0.3", "task/dropout=0.3", "task/norm=true", "schedule/name=cosine", "eval/metric=hump"]
TRAIN = ["train", "-m", *NOISY]


@pytest.fixture(scope="module")
def unbroken(module_project):
    return module_project.train(*NOISY)


@pytest.fixture(scope="module")
def unbroken_on_two(module_project):
    return module_project.train(*NOISY, "system/processes=2", flags=["--root", "two"])


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_nothing_outlives_a_killed_launcher(project, unbroken_on_two):
    settings = ["system/processes=2", "system/workers=1"]
    process = project.spawn_held(*TRAIN, *settings, "tracking/mlflow=", at="predict:8", rank="1")
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 5  # the mirror, two ranks and their workers
    process.kill()
    wait_until(lambda: all(map(is_gone, family)), seconds=10)
    assert_same_run(project.train(*NOISY, *settings), unbroken_on_two)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.killpg), (signal.SIGUSR1, os.kill)]
)
def test_a_signal_finishes_the_step_and_pauses(project, unbroken, number, send):
    process = project.spawn_held(*TRAIN, "system/workers=2", "--json")
    send(process.pid, number)
    project.release()
    output, errors = process.communicate(timeout=60)
    run = json.loads(output)
    assert (process.returncode, run["status"], run["step"], load(run["checkpoint"])["step"]) == (
        128 + number,
        "paused",
        6,
        6,
    )
    assert "Traceback" not in errors
    assert_same_run(project.train(*NOISY), unbroken)


@pytest.mark.slow
def test_a_signal_to_every_process_of_a_job(project, unbroken_on_two):
    settings = ["system/processes=2", "system/workers=1"]
    process = project.spawn_held(*TRAIN, *settings, "--json", rank="1")
    for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        member.terminate()
    project.release()
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, json.loads(output)["status"], json.loads(output)["step"]) == (143, "paused", 6), errors
    assert_same_run(project.train(*NOISY, *settings), unbroken_on_two)


@pytest.mark.slow
@pytest.mark.parametrize("step", [8, 12])
def test_a_signal_cuts_an_evaluation_short_and_it_is_made_up(project, unbroken, step):
    run = project.train(*NOISY, code=138, TOY_FAULT=f"predict:{step}:SIGUSR1")
    assert (run["status"], run["step"], run["best"]["step"]) == ("paused", step, step - 4)
    assert_same_run(project.train(*NOISY), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_ctrl_c_stops_at_once(project, processes):
    process = project.spawn_held(*TRAIN, f"system/processes={processes}", rank="0")
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    next(line for line in process.stderr if "Ctrl-C again" in line)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(timeout=20) == 130  # though the step never ends
    assert all(map(is_gone, family))
    assert [(run["status"], run["step"]) for run in project.json("ls")] == [("paused", 4)]
