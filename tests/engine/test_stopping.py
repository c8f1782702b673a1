"""A signal pauses a run, a second one ends it, and no wait lasts for ever.

Most of these tests wait for seconds and compute little, so each runs its cases side by side.
"""

import json
import os
import shutil
import signal
import time
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1

import forked
import psutil
import pytest
from checks import assert_same_run, load, wait_until

pytestmark = pytest.mark.slow

NOISY = ["data/noise=0.3", "task/dropout=0.3", "task/norm=true", "schedule/name=cosine", "eval/metric=hump"]
TRAIN = ["train", "-m", *NOISY]

HANGING = '''
"""HANG=`place:how:rank` hangs in a step's forward, or in a sample of the train or val split."""
import ctypes, os, pathlib, time
from toys import Points, Toy

def hang(place):
    where, how, rank = os.environ.get("HANG", "::").split(":")
    if (where, rank) != (place, os.environ.get("RANK", "0")) or not os.path.exists("runs"):  # past the checks
        return
    pathlib.Path("hung").touch()
    if how in ("c", "gil"):  # like a stalled mount, a lock that is taken twice does not return for a signal
        library, lock = (ctypes.CDLL if how == "c" else ctypes.PyDLL)(None), ctypes.create_string_buffer(64)
        library.pthread_mutex_lock(lock), library.pthread_mutex_lock(lock)
    try:
        time.sleep(3600)
    except BaseException:
        if how != "swallow":
            raise

class Hanging(Toy):
    def dataset(self, split):
        return Samples(split, self.data.train if split == "train" else self.data.val, self.data.noise)

    def collate(self, samples, step):
        if step == 6:
            hang("collate")
        return super().collate(samples, step)

    def forward(self, batch):
        if self.progress.step == 5:
            hang("forward")
        return super().forward(batch)

class Samples(Points):
    def __getitem__(self, index):
        if index == 13 and len(self) == 21:
            hang("val")
        return super().__getitem__(index)
'''


@pytest.fixture
def start():
    with forked.commands() as start:
        yield start


@pytest.fixture(scope="module")
def unbroken(module_project):
    return module_project.train(*NOISY)


@pytest.fixture(scope="module")
def unbroken_on_two(module_project):
    with forked.commands() as start:
        ranks = start(module_project.path, *TRAIN, "--json", "--root", "two", ranks=2)
        assert [rank.wait() for rank in ranks] == [0, 0]
        return json.loads(ranks[0].stdout)


class Case:
    """A run of the hanging toy, in a folder of its own."""

    def __init__(self, project, start, hang, *settings, ranks=None):
        self.folder, self.start = project.path / f"case{len(list(project.path.glob('case*')))}", start
        self.folder.mkdir()
        for name in ("toys.py", "config.ini"):
            shutil.copy(name, self.folder)
        (self.folder / "hanging.py").write_text(HANGING)
        self.arguments = [*TRAIN, "task/name=hanging.py:Hanging", "log/images=off", *settings, "--json"]
        self.ranks = start(self.folder, *self.arguments, ranks=ranks, HANG=hang)

    def __repr__(self):
        return "\n".join([self.folder.name, *(rank.stderr for rank in self.ranks)])

    def send(self, number):
        self.ranks[0].wait_until((self.folder / "hung").exists)
        for rank in self.ranks:
            os.kill(rank.pid, number)

    def file(self, name):
        (path,) = self.folder.glob(f"runs/*/{name}")
        return path.read_text()

    def outcome(self):
        code, record = self.ranks[0].wait(), json.loads(self.file("run.json"))
        return code, record["status"], record["step"]

    def resumed(self):
        ranks = self.start(self.folder, *self.arguments, ranks=len(self.ranks) if len(self.ranks) > 1 else None)
        assert ranks[0].wait() == 0, ranks[0].stderr
        return json.loads(ranks[0].stdout)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def held(start, project, *arguments, at="forward:5:wait", **options):
    """The ranks of a command, once one waits at that point. It goes on at `project.release()`."""
    flag = project.path / "flag"
    ranks = start(project.path, *arguments, TOY_FAULT=at, TOY_FLAG=flag, **options)
    ranks[0].wait_until(flag.exists)
    return ranks


@pytest.mark.long
def test_nothing_outlives_a_killed_launcher(project, start, unbroken_on_two):
    settings = ["system/processes=2", "system/workers=1", "tracking/mlflow="]
    (launcher,) = held(start, project, *TRAIN, *settings, at="predict:8:wait:1")
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert len(family) >= 8  # the mirror, two ranks, their workers and three sentinels
    os.kill(launcher.pid, SIGKILL)
    wait_until(lambda: all(map(is_gone, family)), seconds=10)
    first, _ = start(project.path, *TRAIN, "--json", ranks=2)
    assert first.wait() == 0
    assert_same_run(json.loads(first.stdout), unbroken_on_two)


@pytest.mark.parametrize(("number", "send"), [(SIGINT, os.killpg), (SIGTERM, os.killpg), (SIGUSR1, os.kill)])
def test_a_signal_finishes_the_step_and_pauses(project, start, unbroken, number, send):
    (command,) = held(start, project, *TRAIN, "system/workers=2", "--json")
    send(command.pid, number)
    project.release()
    assert command.wait() == 128 + number
    run = json.loads(command.stdout)
    assert (run["status"], run["step"], load(run["checkpoint"])["step"]) == ("paused", 6, 6)
    assert "Traceback" not in command.stderr
    assert ("Ctrl-C again" if number == SIGINT else f"because of {number.name}") in command.stderr
    assert_same_run(project.train(*NOISY), unbroken)


@pytest.mark.long
def test_a_scheduler_that_warns_and_then_signals_every_process_twice_gets_its_checkpoint(
    project, start, unbroken_on_two
):
    settings = ["system/processes=2", "system/workers=1"]
    (launcher,) = held(start, project, *TRAIN, *settings, "--json", at="forward:5:wait:1")
    family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
    for number, seconds in [(SIGUSR1, 1), (SIGTERM, 0.02), (SIGTERM, 3)]:  # longer than a deliberate repeat is given
        for member in family:
            member.send_signal(number)
        time.sleep(seconds)
    project.release()
    assert launcher.wait() == 128 + SIGUSR1, launcher.stderr
    assert [json.loads(launcher.stdout)[key] for key in ("status", "step")] == ["paused", 6]
    first, _ = start(project.path, *TRAIN, "--json", ranks=2)
    assert first.wait() == 0
    assert_same_run(json.loads(first.stdout), unbroken_on_two)


@pytest.mark.parametrize("step", [8, 12])
def test_a_signal_cuts_an_evaluation_short_and_it_is_made_up(project, unbroken, step):
    run = project.train(*NOISY, code=138, TOY_FAULT=f"predict:{step}:SIGUSR1")
    assert (run["status"], run["step"], run["best"]["step"]) == ("paused", step, step - 4)
    assert_same_run(project.train(*NOISY), unbroken)


def test_a_second_ctrl_c_stops_the_ranks_at_once(project, start):
    (launcher,) = held(start, project, *TRAIN, "system/processes=2", at="forward:5:wait:0")
    family = psutil.Process(launcher.pid).children(recursive=True)
    os.killpg(launcher.pid, SIGINT)
    launcher.wait_until(lambda: "Ctrl-C again" in launcher.stderr)
    os.killpg(launcher.pid, SIGINT)
    assert launcher.wait() == 130  # though the step never ends
    wait_until(lambda: all(map(is_gone, family)), seconds=10)
    assert [(run["status"], run["step"]) for run in project.json("ls")] == [("paused", 4)]


@pytest.mark.long
def test_a_second_signal_ends_a_run_whatever_it_is_stuck_in(project, start):
    cases = {
        Case(project, start, "forward:sleep:0"): (SIGINT, (130, "paused", 4)),
        Case(project, start, "forward:sleep:0", "system/workers=1"): (SIGHUP, (129, "paused", 4)),
        Case(project, start, "forward:c:0"): (SIGUSR1, (138, "paused", 4)),
        Case(project, start, "forward:gil:0"): (SIGINT, (-SIGKILL, "running", 4)),
        Case(project, start, "forward:c:1", ranks=2): (SIGINT, (130, "paused", 4)),  # rank 0 is in a collective
    }
    for case in cases:
        case.send(SIGTERM)
    time.sleep(1)
    for case, (number, _) in cases.items():
        case.send(number)
    for case, (_, expected) in cases.items():
        assert case.outcome() == expected, case
        assert all(rank.wait() for rank in case.ranks)


@pytest.mark.long
def test_a_first_signal_gives_up_on_a_hung_batch_and_saves(project, start, unbroken, unbroken_on_two):
    cases = {
        Case(project, start, "collate:sleep:0"): 6,
        Case(project, start, "collate:swallow:0"): 6,
        Case(project, start, "collate:c:0"): 6,
        Case(project, start, "val:gil:0", "eval/batch_size=21", "system/workers=2"): 4,
        Case(project, start, "collate:sleep:1", ranks=2): 6,
        Case(project, start, "val:sleep:1", "eval/batch_size=12", "system/workers=1", ranks=2): 4,
    }
    for case in cases:
        case.send(SIGTERM)
    for case, step in cases.items():
        assert case.outcome() == (143, "paused", step), case
        subject = "the batch with the samples" if step == 6 else "sample 13 of the val split"
        assert f"Stopped waiting for {subject}" in case.ranks[-1].stderr
    for case in cases:
        assert_same_run(case.resumed(), unbroken if len(case.ranks) == 1 else unbroken_on_two)


@pytest.mark.long
def test_a_wait_has_a_limit_and_ends_with_its_cause(project, start):
    load_limit, sample = "system/load_timeout=2s", "2 s (system/load_timeout) for sample 13 of the val split"
    collective_limit, others = "system/collective_timeout=5s", "waited 5 s (system/collective_timeout) for the other"
    cases = {
        Case(project, start, "val:sleep:0", load_limit): (4, sample),
        Case(project, start, "val:c:0", load_limit): (4, sample),
        Case(project, start, "val:c:0", load_limit, "train/ema=0.9"): (0, sample),  # the task holds the average
        Case(project, start, "val:gil:0", load_limit, "system/workers=1"): (4, sample),
        Case(project, start, "collate:c:1", load_limit, ranks=2): (6, "(system/load_timeout) for the batch with the"),
        Case(project, start, "forward:sleep:1", collective_limit, ranks=2): (4, f"Rank 0 {others}"),
        Case(project, start, "forward:sleep:0", collective_limit, ranks=2): (4, f"Rank 1 {others}"),
    }
    for case, (step, cause) in cases.items():
        assert case.outcome() == (1, "failed", step), case
        assert all(cause in text for text in (case.ranks[0].stderr, case.file("train.log"), case.file("run.json"))), (
            case
        )
        assert "Traceback" not in case.ranks[0].stderr


def test_eval_and_extract_do_not_hang_on_a_sample(project, start):
    Path("hanging.py").write_text(HANGING)
    run = project.train("task/name=hanging.py:Hanging")["id"]
    extract = ["extract", run, "--split", "val", "--output", "rows.npy"]
    (stopped,) = start(project.path, *extract, HANG="val:sleep:0")
    stopped.wait_until(Path("hung").exists)
    os.kill(stopped.pid, signal.SIGTERM)
    for command in (["eval", run, "--split", "val"], extract):
        failed = project(*command, "-m", "system/load_timeout=1s", code=1, HANG="val:sleep:0")
        assert "(system/load_timeout) for sample 13 of the val split" in failed.stderr
    assert stopped.wait() == 1 and "The extraction was stopped" in stopped.stderr
    assert not list(project.path.glob("*rows*"))


def test_the_time_outs_are_times_and_outside_the_id(project):
    assert project("id", "-m", "system/load_timeout=1h", "system/collective_timeout=3h").stdout == project("id").stdout
    assert "should be a time" in project.refuses("id", "-m", "system/collective_timeout=5 steps")
