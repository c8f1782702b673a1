"""What the runner costs, beside a bare loop and its peers. It needs the `bench` extra, and quiet cores.

Each comparison runs in a process of its own. Its contenders take turns, and their medians and ratios are printed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import RUNNER, interleaved, machine, peak_megabytes, report, run, seconds

HERE = Path(__file__).resolve().parent
MLP = [
    f"task/name={HERE}/mlp_task.py:Mlp",
    "optim/name=sgd",
    "optim/lr=0.01",
    "train/batch_size=32",
    "log/scalars=1 step",
]
OFF = "tracking/mlflow=off"
WARMING = 200  # steps


def new_root():
    return Path(tempfile.mkdtemp(dir="."), "runs")


def step(options):
    import mlp
    import peers
    import torch

    import runner

    def timed(train):
        def once():
            mlp.MOMENTS.clear()
            train()
            return (mlp.MOMENTS[-1] - mlp.MOMENTS[WARMING]) / (len(mlp.MOMENTS) - WARMING - 1)

        return once

    def parts():
        model = mlp.network()
        return model, mlp.loss_of, mlp.loader(), torch.optim.SGD(model.parameters(), mlp.RATE)

    def ours(epochs, *more):
        done = runner.train(modify=[*MLP, f"train/epochs={epochs}", *more], root=new_root(), quiet=True)
        catching_up.append(time.perf_counter() - mlp.MOMENTS[-1])
        assert (done.dir / "metrics.jsonl").read_text().count('"train/loss"') == done.step == len(mlp.MOMENTS)

    torch.set_num_threads(1)
    catching_up = []
    contenders = {
        "bare loop": lambda: mlp.bare(3),
        "that loop, seeding, checking and logging": lambda: mlp.dutiful(3),
        "runner, every step logged": lambda: ours(3, OFF),
        "runner, from a runner.deterministic data set": lambda: ours(3, OFF, "task/marked=true"),
        "runner, from a plain TensorDataset": lambda: ours(3, OFF, "task/tensors=true"),
        "Ignite's trainer, no logging": lambda: peers.ignite(*parts(), 3),
        "Ignite's Engine alone": lambda: peers.ignite_engine(*parts(), 3),
        "Lightning, no logging": lambda: peers.lightning(*parts(), 1500),
        "Lightning with MLflow": lambda: peers.lightning(*parts(), 400, "sqlite:///lightning.db"),
    }
    report(
        "Time a step",
        interleaved({name: timed(train) for name, train in contenders.items()}, 3 * options.rounds),
        "us",
        1e6,
    )
    catching_up.clear()
    contenders = {
        "bare loop": lambda: mlp.bare(12),
        "runner with the MLflow mirror running": lambda: ours(12),
        "the same, from a runner.deterministic data set": lambda: ours(12, "task/marked=true"),
        "the same, from a plain TensorDataset": lambda: ours(12, "task/tensors=true"),
        "Ignite's trainer, no logging": lambda: peers.ignite(*parts(), 12),
    }
    found = interleaved({name: timed(train) for name, train in contenders.items()}, 2 * options.rounds)
    report("Time a step, over 12,000 steps", found, "us", 1e6)
    print(f"  The mirror caught up {statistics.median(catching_up):.1f} s after the last step.")


def bccd(options):
    def images_a_second(way, *settings):
        command = sys.executable, HERE / "by_hand.py", way, options.bccd, options.epochs
        return lambda: float(run(*command, new_root(), *settings))

    contenders = {
        "by hand, with the runner's malloc setting": images_a_second("malloc"),
        "runner with MLflow, images and checkpoints": images_a_second("runner"),
        "without MLflow": images_a_second("runner", OFF),
        "without the images too": images_a_second("runner", OFF, "log/images=off"),
    }
    report(f"BCCD for {options.epochs} epochs, with evaluations", interleaved(contenders, options.rounds), "images/s")


def help_(options):
    contenders = {
        "import torch": lambda: seconds(sys.executable, "-c", "import torch"),
        "runner --help": lambda: seconds(*RUNNER, "--help"),
    }
    report("A whole command", interleaved(contenders, 3 * options.rounds), "s")


def to_first_step(*command):
    began = time.time()
    return float(run(*command, env=os.environ | {"STOP_AT_FIRST_STEP": "1"})) - began


def launch(options):
    used, seeds = new_root(), iter(range(1, 10**6))
    run(*RUNNER, "train", "-m", *MLP, "train/steps=1", "--root", used)
    contenders = {
        "bare script": lambda: to_first_step(sys.executable, HERE / "mlp.py"),
        "runner": lambda: to_first_step(*RUNNER, "train", "-m", *MLP, f"train/seed={next(seeds)}", "--root", used),
        "runner, the first run of a root": lambda: to_first_step(*RUNNER, "train", "-m", *MLP, "--root", new_root()),
    }
    report("From the command to the first step, with MLflow on", interleaved(contenders, 3 * options.rounds), "s")


def checkpoint(options):
    import mlp
    import torch
    from mlp_task import Mlp

    import runner

    every, saves, size = 500, 4, 10**9
    torch.set_num_threads(1)
    plain, first, pause, before, during = [], [], [], [], []
    state = Mlp(size).state_dict()
    for _ in range(options.rounds):
        for _ in range(saves):
            began = time.perf_counter()
            torch.save(state, "plain.pt")
            plain.append(time.perf_counter() - began)
            Path("plain.pt").unlink()
        mlp.MOMENTS.clear()
        large = [f"task/name={HERE}/mlp_task.py:Busy", f"task/ballast_bytes={size}", "task/work=800", "save/keep=1"]
        lengths = [f"save/every={every} steps", f"train/steps={every * (saves + 1)}"]
        runner.train(modify=[*MLP, OFF, *large, *lengths], root="large", delete=True, quiet=True)
        gaps = [later - earlier for earlier, later in zip(mlp.MOMENTS, mlp.MOMENTS[1:], strict=False)]
        for at in range(every - 1, every * saves, every):
            before.append(statistics.fmean(gaps[at - 100 : at]))
            during.append(statistics.fmean(gaps[at + 1 : at + 101]))
            (first if at < every else pause).append(gaps[at] - before[-1])
    found = {"torch.save": plain, "runner": pause, "runner, a launch's first checkpoint": first}
    report("Training stalled by a checkpoint of 1 GB", found, "s")
    report("A step", {"in the 100 before a checkpoint": before, "in the 100 after it": during}, "ms", 1e3)


def resume(options):
    """A run that paused at step 100 is rewritten as one at step 1,000,000, with a metrics log of that length."""
    import torch

    def paused_at(step):
        command = [*RUNNER, "train", "-m", *MLP, OFF, "train/steps=2000000", "--root", new_root()]
        done = json.loads(run(*command, "--until", "100 steps", "--json"))
        folder, state = Path(done["dir"]), torch.load(done["checkpoint"], weights_only=True)
        line = json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])
        with (folder / "metrics.jsonl").open("w") as file:
            file.writelines(json.dumps(line | {"step": number}) + "\n" for number in range(1, step + 1))
        Path(done["checkpoint"]).unlink()
        name, record = f"step-{step:08d}.pt", json.loads((folder / "run.json").read_text())
        torch.save(
            state | {"step": step, "journal": (folder / "metrics.jsonl").stat().st_size}, folder / "checkpoints" / name
        )
        (folder / "run.json").write_text(json.dumps(record | {"step": step, "checkpoint": name}))
        os.sync()
        to_first_step(*command)
        assert f"from step {step} of" in (folder / "train.log").read_text()
        return lambda: to_first_step(*command)

    contenders = {f"at step {step:,}": paused_at(step) for step in (100, 1_000_000)}
    report("From the command to a resumed run's first step", interleaved(contenders, 2 * options.rounds), "s")


def memory(options):
    runs = {
        "the MLP": (["-m", *MLP, "log/scalars=10 steps", "task/val=256"], 5000),
        "the quickstart detector": (
            ["-c", HERE.parent / "configs/quickstart.ini", "-m", "eval/every=20 steps", "log/images=20 steps"],
            40,
        ),
    }
    for title, (words, steps) in runs.items():
        found = {
            f"{n:,} steps": [peak_megabytes(*RUNNER, "train", *words, f"train/steps={n}", "--root", new_root())]
            for n in (steps, 10 * steps)
        }
        report(f"Peak memory of {title}, with evaluations, checkpoints and MLflow", found, "MB")


def script(name):
    return lambda options: subprocess.run([sys.executable, HERE / name], check=True)


COMPARISONS = {
    "step": step,
    "bccd": bccd,
    "help": help_,
    "launch": launch,
    "checkpoint": checkpoint,
    "resume": resume,
    "coco": script("coco_scores.py"),
    "images": script("images.py"),
    "memory": memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(COMPARISONS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="the quick comparisons take two or three times as many")
    parser.add_argument("--bccd", type=lambda text: Path(text).resolve(), default=HERE.parents[1] / "shared/data/bccd")
    parser.add_argument("--epochs", type=int, default=64, help="of BCCD")
    options = parser.parse_args()
    if unknown := set(options.names) - set(COMPARISONS):
        parser.error(f"there is no comparison {unknown.pop()}")
    if len(options.names) == 1:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            COMPARISONS[options.names[0]](options)
        return
    print(machine(), flush=True)
    flags = [f"--{name}={getattr(options, name)}" for name in ("rounds", "bccd", "epochs")]
    for name in options.names or COMPARISONS:
        subprocess.run([sys.executable, __file__, name, *flags], check=True)


if __name__ == "__main__":
    main()
