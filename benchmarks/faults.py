"""Kill training at random moments, run the same command again, and compare the end with an unbroken run.

Each trial starts in a new root, with MLflow on, so kills also land in the creation of the index and the store.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1] / "tests/support"
sys.path.insert(0, str(TESTS))
os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
os.environ["TOY_BALLAST"] = "8000000"  # so that checkpoints are written in the background, as a real model's are
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_CONFIGURE_LOGGING": "false"}

from checks import assert_mirrored, assert_same_run, mlflow_client  # noqa: E402

SETTINGS = [
    *["task/name=toys.py:Toy", "task/width=4096", "task/norm=true", "task/dropout=0.3"],
    *["data/train=54", "data/val=200", "data/noise=0.3"],
    *["train/steps=150", "train/batch_size=7", "optim/lr=0.002", "schedule/name=cosine", "save/keep=2"],
]
INTERVALS = ["eval/every=6 steps", "save/every=4 steps", "log/scalars=1 step", "log/images=30 steps"]
MOST_KILLS_IN_A_TRIAL = 10


def start(folder, root, processes, workers):
    system = [f"system/processes={processes}", f"system/workers={workers}"]
    return subprocess.Popen(
        [sys.executable, "-m", "runner", "train", "--root", root, "--json", "-q", "-m", *SETTINGS, *INTERVALS, *system],
        cwd=folder,
        env=os.environ | {"TOY_STEP_SECONDS": "0.02"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def result(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return json.loads(output)


def journal_size(root):
    return sum(path.stat().st_size for path in root.glob("*/metrics.jsonl"))


def phase(root):
    """What the kill interrupted, as far as the files tell."""
    records = [json.loads(path.read_text()) for path in root.glob("*/run.json")]
    if list(root.glob("*/**/.*.pt.*.partial")):
        return "writing a checkpoint or best.pt"
    if records and records[0]["status"] == "finished":
        return "after the last step, while the copies caught up"
    if (root / "mlflow/.mlflow.db.partial").exists():
        return "while the MLflow store was created"
    return "training or evaluating" if journal_size(root) else "before the first step"


def kill_somewhere(process, root, rng):
    """Returns False if the run ended first. Most of a launch is imports, so most kills wait for the training."""
    before = journal_size(root)
    early = rng.random() < 0.15
    while not early and journal_size(root) == before and process.poll() is None and not phase(root).startswith("after"):
        time.sleep(0.01)
    time.sleep(rng.uniform(0, 6 if early else 2))
    if process.poll() is not None:
        return False
    family = psutil.Process(process.pid).children(recursive=True)
    rng.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)
    process.communicate()
    _, alive = psutil.wait_procs(family, timeout=1)
    survivors = [member for member in alive if member.is_running() and member.status() != psutil.STATUS_ZOMBIE]
    assert not psutil.wait_procs(survivors, timeout=10)[1], "a helper outlived the lock's holder"
    return process.returncode == -signal.SIGKILL


def campaign(folder, kills, rng):
    shutil.copy(TESTS / "toys.py", folder)
    unbroken = {count: result(start(folder, f"unbroken-{count}", count, 0)) for count in (1, 2)}
    phases, by_processes, trials = Counter(), Counter(), 0
    while phases.total() < kills:
        trials += 1
        processes, root = min((1, 2), key=by_processes.__getitem__), folder / f"trial-{trials}"
        for attempt in range(MOST_KILLS_IN_A_TRIAL + 1):
            process = start(folder, root, processes, workers=rng.choice([0, 1, 2]))
            if attempt == MOST_KILLS_IN_A_TRIAL or not kill_somewhere(process, root, rng):
                break
            phases[phase(root)] += 1
            by_processes[processes] += 1
        run = result(process)
        assert_same_run(run, unbroken[processes])
        assert_mirrored(run, mlflow_client(root))
        indexed = subprocess.check_output([sys.executable, "-m", "runner", "best", "--root", root, "--json"])
        assert json.loads(indexed) == [run]
        print(f"trial {trials}: {processes} process(es), {attempt} kills, nothing lost", flush=True)
    print(f"{phases.total()} kills in {trials} runs: {by_processes[1]} on one process, {by_processes[2]} on two")
    for name, count in phases.most_common():
        print(f"{count:5}  {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="runner-faults-"))
    print(f"Working in {scratch}, which stays if a check fails.", flush=True)
    campaign(scratch, arguments.kills, random.Random(arguments.seed))
    shutil.rmtree(scratch)
