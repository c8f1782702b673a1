"""Harm runs at random moments, repeat their commands, and compare each end with that of an unbroken run.

A harm is a kill or a full disk. Some runs also copy to a tracking server that comes and goes. Commands are forked from
a process that has imported torch, so that a kill costs a second, and lands in the runner's own code.

The campaign notes each finished trial in its folder, and the same command goes on from there. Ctrl-C lets the
trials that have begun end first.
"""

import argparse
import functools
import json
import multiprocessing.connection
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1] / "tests"
sys.path[:0] = [str(TESTS / "support"), str(TESTS / "store")]
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_CONFIGURE_LOGGING": "false", "OMP_NUM_THREADS": "1"}
os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"

from checks import (  # noqa: E402
    assert_identical,
    assert_mirrored,
    assert_same_run,
    images_of,
    metrics_log,
    mlflow_client,
    weights,
)
from forked import commands  # noqa: E402

from runner.store.index import queries  # noqa: E402

COMMON = "train/batch_size=7 optim/lr=0.002 save/keep=2 save/every=4steps log/scalars=1step eval/every=10steps"
TOY = f"{COMMON} train/steps=120 log/images=40steps data/train=54 data/noise=0.3 task/name="
DETECTOR = "task/name=centernet data/root=../clip data/size=96x64 model/width=4 model/depth=1 model/neck_width=8"
DETECTOR += " model/max_detections=5 log/images=off"
TRAINING = {
    "background saves": f"{TOY}toys.py:Toy task/norm=true task/dropout=0.3 schedule/name=cosine",
    "two updates": f"{COMMON} train/steps=120 task/name=loops.py:Duel task/noise=0.3 task/every=2 train/ema=0.9",
    "a refiner": f"{COMMON} train/steps=120 task/name=loops.py:Refiner train/accumulate=2",
    "a mean teacher": f"{TOY}loops.py:Taught",
    "a stream that seeks": f"{TOY}loops.py:Streamed task/seeks=true task/endless=true",
    "a replayed stream": f"{TOY}loops.py:Streamed",
    "a curriculum": f"{TOY}loops.py:Curriculum",
    "balanced sampling": f"{TOY}loops.py:Skewed train/sampling=balanced",
    "several sets": f"{TOY}loops.py:Several",
    "a plateau": f"{TOY}toys.py:Toy schedule/name=plateau schedule/patience=1 train/swa=70%",
    "images drawn aside": f"{TOY}loops.py:Painted log/images=7steps",
    "cached features": f"{COMMON} {DETECTOR} train/steps=40 train/freeze=backbone augment/views=3"
    " system/feature_cache=features",
}
COMMANDS = {name: ["train", "-m", *settings.split()] for name, settings in TRAINING.items()}
ADAPT = "adapt --from ../student/runs/student ../clip --teacher ../clip/det/det.txt -m save/every=3steps"
COMMANDS["adapt"] = f"{ADAPT} adapt/min_stride=2 adapt/max_updates=2 adapt/memory=4".split()
SEARCH = "sweep --search optim/lr=log:1e-4:0.3 --trials 3 --halving -m"
COMMANDS["a search"] = f"{SEARCH} {TOY}toys.py:Toy".replace(" optim/lr=0.002", "").split()
MOST_HARMS, MOST_SLOW_HARMS = 20, 4  # in a trial
PATIENCE = 240  # seconds


@dataclass(frozen=True)
class Trial:
    """One run, from a new root to its end."""

    number: int
    name: str
    ranks: int
    tracking: str  # `off`, `local` or `server`
    spawns: bool  # whether the runner starts its ranks itself, where otherwise a launcher does

    @property
    def is_quick(self):
        """Whether its launches wait for no process that has to import torch or MLflow."""
        return self.tracking == "off" and not self.spawns and self.name != "a search"

    @classmethod
    def numbered(cls, number, rng, only):
        names = [name for name in COMMANDS if name != "a search"]  # its trials are not forked, so it comes seldom
        name = "a search" if number % 41 == 12 else names[number % len(names)]
        name = only[number % len(only)] if only else name
        ranks = 2 if name in TRAINING and rng.random() < 0.45 else 1
        tracking = {3: "local", 8: "server"}.get(number % 11, "off") if name != "a search" else "off"
        return cls(number, name, ranks, tracking, ranks == 2 and number % 13 == 0)


class Campaign:
    def __init__(self, folder, seed, only, stack):
        self.folder, self.seed, self.stack, self.start = folder, seed, stack, stack.enter_context(commands())
        self.notes, self.lock = folder / "trials.jsonl", threading.RLock()
        self.done = list(map(json.loads, self.notes.read_text().splitlines())) if self.notes.exists() else []
        finished = {note["number"] for note in self.done}
        self.numbers = (number for number in range(10**9) if number not in finished)
        self.references, self.is_stopping, self.only = {}, False, only

    def prepare(self):
        from moving_squares import write_sequence

        shutil.rmtree(self.folder / "clip", ignore_errors=True)
        write_sequence(self.folder / "clip")
        arguments = "train", "--json", "-m", *DETECTOR.split(), "train/steps=10", "tracking/mlflow=off"
        student = Path(self.result(self.start(self.project("student"), *arguments))["dir"])
        student.rename(student.with_name("student"))

    @functools.cached_property
    def server(self):
        from mlflow_rig import Server

        (self.folder / "server").mkdir(exist_ok=True)
        server = Server(self.folder / "server")
        self.stack.callback(server.send, signal.SIGKILL)
        return server

    def project(self, name):
        shutil.rmtree(folder := self.folder / name, ignore_errors=True)
        folder.mkdir()
        for file in "toys.py", "loops.py":
            shutil.copy(TESTS / "support" / file, folder)
        return folder

    def launch(self, trial, folder, uri, workers=0):
        settings = [f"tracking/mlflow={uri}", *[f"system/workers={workers}"] * (trial.name in TRAINING)]
        settings += ["system/processes=2"] * trial.spawns
        ballast = {"TOY_BALLAST": 9_000_000} if trial.name == "background saves" else {}
        # Slow steps let the copy to MLflow, or a search's trial, be caught at work.
        pause = 0.08 if trial.tracking != "off" else 0.02 if trial.name == "a search" else 0
        ranks = trial.ranks if trial.ranks > 1 and not trial.spawns else None
        with self.lock:
            arguments = *COMMANDS[trial.name], *settings, "--json"
            return self.start(folder, *arguments, ranks=ranks, TOY_STEP_SECONDS=pause, **ballast)

    def result(self, ranks):
        assert [rank.wait(PATIENCE) for rank in ranks] == [0] * len(ranks), [rank.stderr for rank in ranks]
        return json.loads(ranks[0].stdout)

    def unbroken(self, trial):
        """The result of the command with no harm, and its seconds before and after the first logged step."""
        if (key := (trial.name, trial.ranks)) not in self.references:
            folder, began = self.project(f"unbroken-{trial.number}"), time.monotonic()
            ranks = self.launch(Trial(0, *key, "off", False), folder, "off")
            while not logged(folder) and ranks[0].process.is_alive():
                time.sleep(0.01)
            started = time.monotonic()
            self.references[key] = self.result(ranks), started - began, time.monotonic() - started
        return self.references[key]

    def work(self, kills):
        while True:
            with self.lock:
                if self.is_stopping or sum(note["harms"].get("kill", 0) for note in self.done) >= kills:
                    return
                number = next(self.numbers)
            trial = Trial.numbered(number, rng := random.Random(f"{self.seed} {number}"), self.only)
            try:
                note = self.attempt(trial, rng)
            except Exception as error:
                note = {"harms": {}, "phases": {}, "failure": f"{type(error).__name__}: {error}"[-3000:]}
            with self.lock, self.notes.open("a") as file:
                self.done.append(vars(trial) | note)
                print(json.dumps(self.done[-1]), file=file)
                print(trial, note.get("failure") or note["harms"], flush=True)

    def attempt(self, trial, rng):
        (expected, starting, training), folder = self.unbroken(trial), self.project(f"trial-{trial.number}")
        harms, phases, proxy = Counter(), Counter(), None
        if trial.tracking == "server":
            from mlflow_rig import Proxy

            with self.lock:
                proxy = Proxy(self.server)
        uri = proxy.uri if proxy else "off" if trial.tracking == "off" else ""
        longest = 7 if trial.tracking != "off" else training / 7
        for _ in range(MOST_HARMS if trial.is_quick else MOST_SLOW_HARMS):
            workers = 0 if "stream" in trial.name else rng.choice([0, 0, 1, 2])  # a stream's order depends on them
            before, ranks = logged(folder), self.launch(trial, folder, uri, workers)
            is_early, deadline = rng.random() < 0.2, time.monotonic() + PATIENCE
            while not is_early and logged(folder) == before and phase(folder) != "after the last step":
                assert time.monotonic() < deadline, "It hangs."
                if not ranks[0].process.is_alive():
                    break
                time.sleep(0.005)
            if proxy:
                proxy.rule = outage(rng)
            ranks[0].process.join(rng.uniform(0, starting if is_early else longest))
            if not (harm := do_harm(ranks, rng)):
                self.result(ranks)
                break
            harms[harm] += 1
            phases[phase(folder)] += harm == "kill"
        if proxy:
            proxy.rule = lambda request: None
        found = self.result(self.launch(trial, folder, uri))
        check(trial, found, expected, folder / "runs")
        if trial.tracking != "off" and trial.name in TRAINING:
            client = mlflow_client(self.server.uri if proxy else folder / "runs")
            assert_mirrored(found, client)
            client.delete_run(found["mlflow_run_id"])  # a later trial has the same id
        if proxy:
            proxy.stop()
        shutil.rmtree(folder)
        return {"harms": harms, "phases": phases}


def outage(rng):
    """A rule for the proxy: from a moment on, the server is gone for a while."""
    begins = time.monotonic() + rng.uniform(0, 6)
    ends, status = begins + rng.uniform(0.5, 4), rng.choice([502, 503, None])

    def rule(request):
        if not begins < time.monotonic() < ends:
            return None
        if status is None:
            raise ConnectionResetError
        return (status,)

    return rule


def do_harm(ranks, rng):
    """Kill one process of the command or all, or let their files grow no further. Returns which, if it was in time."""
    family = []
    for rank in ranks:
        with suppress(psutil.Error):
            family += [process := psutil.Process(rank.pid), *process.children(recursive=True)]
    if not all(rank.process.is_alive() for rank in ranks):
        return None
    is_full, limit, whole = rng.random() < 0.12, rng.choice([0, 500, 5000]), rng.random() < 0.5
    for process in family if is_full or whole else [rng.choice(ranks)]:
        with suppress(ProcessLookupError):
            if is_full:
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
            else:
                os.kill(process.pid, signal.SIGKILL)
    multiprocessing.connection.wait([rank.process.sentinel for rank in ranks], PATIENCE)
    if not all(rank.process.is_alive() for rank in ranks):  # a launcher then gives the others a moment, and ends them
        for rank in ranks:
            rank.process.join(3)
            rank.process.kill()
    codes = [rank.wait(5) for rank in ranks]
    deadline = time.monotonic() + 15
    while any(map(is_alive, family)):
        assert time.monotonic() < deadline, "A helper has outlived the lock's holder."
        time.sleep(0.01)
    return "full disk" if is_full else "kill" if -signal.SIGKILL in codes else None


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def logged(folder):
    return sum(path.stat().st_size for path in folder.glob("runs/*/metrics.jsonl"))


def phase(folder):
    """What a kill has interrupted, as far as the files tell."""
    statuses = [json.loads(path.read_text())["status"] for path in folder.glob("runs/*/run.json")]
    if statuses == ["finished"]:
        return "after the last step"
    if any(folder.glob("runs/*/**/.*.pt.*.partial")):
        return "writing a checkpoint or best.pt"
    return "starting again, training or evaluating" if logged(folder) else "before the first step"


def check(trial, found, expected, root):
    if trial.name in TRAINING:
        assert_same_run(found, expected)
        assert images_of(found) == images_of(expected)
        assert [run.to_json()["best"] for ranking in queries.rank(root) for run in ranking.runs] == [found["best"]]
        return
    for ours, theirs in zip(*((runs if isinstance(runs, list) else [runs]) for runs in (found, expected)), strict=True):
        assert [ours[key] for key in ("id", "status", "step")] == [theirs[key] for key in ("id", "status", "step")]
        assert_identical(weights(ours), weights(theirs))
        logs = (
            sorted(p for p in metrics_log(run) if not p[0].startswith(("time/", "system/"))) for run in (ours, theirs)
        )
        assert next(logs) == next(logs)
        if trial.name == "adapt":
            assert Path(ours["detections"]).read_text() == Path(theirs["detections"]).read_text()


def summarise(notes):
    harms = sum((Counter(note["harms"]) for note in notes), Counter())
    failures = [note for note in notes if "failure" in note]
    print(f"{harms['kill']} kills and {harms['full disk']} full disks in {len(notes)} trials; {len(failures)} failed")
    for key in "name", "ranks", "tracking":
        kills = Counter()
        for note in notes:
            kills[note[key]] += note["harms"].get("kill", 0)
        print(f"kills by {key}: {dict(kills)}")
    print(f"kills by phase: {dict(sum((Counter(note['phases']) for note in notes), Counter()))}")
    return bool(failures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where it works. A failed trial's folder stays there")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, metavar="NAME", help="these kinds of trial, in turn")
    parser.add_argument("--jobs", type=int, default=2, help="trials at a time")
    options = parser.parse_args()
    if options.folder.exists() and any(options.folder.iterdir()) and not (options.folder / "trials.jsonl").exists():
        sys.exit(f"{options.folder} holds other things. Name a new folder.")
    options.folder.mkdir(exist_ok=True)
    (options.folder / "trials.jsonl").touch()
    with ExitStack() as stack, ThreadPoolExecutor(options.jobs) as pool:
        campaign = Campaign(options.folder.absolute(), options.seed, options.only, stack)
        campaign.prepare()
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda *_: setattr(campaign, "is_stopping", True))
        list(pool.map(campaign.work, [options.kills] * options.jobs))
    sys.exit(summarise(campaign.done))
