"""Install the project into new venvs outside the checkout, and use it there as a new user would.

There are three installs: a `wheel` built from the checkout, the `git` URL of its last commit, and the wheel with every
direct dependency at the `floors` that pyproject.toml declares. In each, `init --data`, `train`, `eval`, `predict`,
`review` and `ui` must work on DATA.

With the wheel and at the floors, a command that lacks its extra must exit with 2 and one line, and write nothing. The
install command in that line is then run, and the command must work. No job reaches a cluster: stand-ins take the place
of SLURM's programs.

Each install has a venv of its own, of about 6 GB.
"""

import argparse
import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
INSTALLS = "wheel", "git", "floors"
WAIT_SECONDS = 1800
FRAMES = 12

TINY = "-c tiny.ini -m data/size=64 train/steps=2 schedule/warmup=off tracking/mlflow=off"
ADAPT = "adapt frames --from first --teacher rows.txt -m adapt/class_name={name} adapt/max_updates=4"
NEEDS = {  # trackers may bring av, so `video` is installed before `track`
    "onnx": ["export first --format onnx"],
    "search": [f"sweep {TINY} --search optim/lr=log:1e-4:1e-2 optim/weight_decay=uniform:0:0.1 --trials 6"],
    "slurm": [f"train {TINY} --slurm", f"sweep {TINY} --grid train/seed=1,2 --slurm"],
    "video": [f"{ADAPT} --video clip.mp4", "predict first clip.mp4 -o clip"],
    "track": [
        "track --detections rows.txt",
        "score --results tracks.txt --truth rows.txt",
        f"{ADAPT} --tracks adapted.txt",
    ],
}
"""The commands that need each extra."""

SLURM = {"sbatch": "echo Submitted batch job $$", "srun": "", "squeue": "", "sacct": "", "scontrol": "", "scancel": ""}


def require(condition, message):
    """End the check with `message`, unless `condition` holds."""
    if not condition:
        sys.exit(f"FAILED: {message}")


def floors():
    """A line such as `torch==2.11` for each direct dependency, those of the users' extras included."""
    extras = (requirement for extra in NEEDS for requirement in PROJECT["optional-dependencies"][extra])
    return [requirement.replace(">=", "==", 1) for requirement in (*PROJECT["dependencies"], *extras)]


class User:
    """Someone with a `venv` that is not activated, who works in an empty `folder`. pip keeps to their `pins`."""

    def __init__(self, venv, folder, pins):
        self.python, self.program, self.folder = venv / "bin/python", venv / "bin/runner", folder
        (slurm := folder / "slurm").mkdir(parents=True)
        for name, line in SLURM.items():
            (slurm / name).write_text(f"#!/bin/sh\n{line}\n")
            (slurm / name).chmod(0o755)
        self.constraints = folder / "constraints.txt"
        self.constraints.write_text("\n".join(pins))
        ours = "PYTHON", "VIRTUAL_ENV", "RUNNER_", "MLFLOW_"
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        self.environment |= {"PATH": f"{slurm}:{os.environ['PATH']}", "RUNNER_CACHE": str(folder / "cache")}
        if not self.python.exists():
            self.run(sys.executable, "-m", "venv", venv)

    def run(self, *words, code=0):
        """Run a command, which must exit with `code` and print no traceback."""
        words = list(map(str, words))
        done = subprocess.run(
            words, cwd=self.folder, env=self.environment, capture_output=True, text=True, timeout=WAIT_SECONDS
        )
        output = f"{shlex.join(words)} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        with (self.folder / "transcript.txt").open("a") as transcript:
            print(output, file=transcript)
        require(done.returncode == code and "Traceback" not in done.stderr, output)
        return done

    def pip(self, *words):
        """Run the venv's pip, and return what it printed."""
        return self.run(self.python, "-m", "pip", *words).stdout

    def packages(self):
        """The version of each installed package."""
        return {package["name"]: package["version"] for package in json.loads(self.pip("list", "--format", "json"))}

    def runner(self, command, code=0):
        """Run `runner` with the words of `command`."""
        done = self.run(self.program, *shlex.split(command), code=code)
        print(f"  runner {command}" + (f"\n    {done.stderr.strip()}" if code else ""), flush=True)
        return done


def first_commands(user, data, minutes):
    """Go from `data` to a model, and use it. Returns the name of one of its classes."""
    user.runner(f"init --data {shlex.quote(str(data))} --minutes {minutes}")
    run = json.loads(user.runner("train -r first --json").stdout)
    require(run["status"] == "finished" and run["mlflow_run_id"], f"the run is not finished and in MLflow: {run}")
    scores = json.loads(user.runner("eval first --split val --json").stdout)["metrics"]
    require(abs(scores["map"] - run["best"]["value"]) < 1e-4, f"eval gives {scores}, and training gave {run['best']}")
    print(f"    {run['step']} steps, val map50 {scores['map50']:.3f}")
    user.runner("predict first frames")
    records = json.loads((user.folder / "predictions/predictions.json").read_text())
    copies = list(user.folder.glob("predictions/**/*.jpg"))
    require(
        len(records) == len(copies) == FRAMES, f"{len(records)} records and {len(copies)} copies of {FRAMES} images"
    )
    user.runner("review first")
    require("<html" in (user.folder / "review/index.html").read_text(), "review wrote no page")
    open_ui(user, run["mlflow_run_id"])
    return next(name.removeprefix("ap/") for name in scores if name.startswith("ap/"))


def open_ui(user, mlflow_run_id):
    """Start `runner ui`, fetch its page and a run, and stop it with Ctrl-C."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(
        [user.program, "ui", "--port", "0"], cwd=user.folder, env=user.environment, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = server.stdout.readline() if select.select([server.stdout], [], [], WAIT_SECONDS)[0] else ""
            require(address.startswith("http://127.0.0.1:"), f"ui printed {address!r} as its address")
            origin = address.partition("/#")[0]
            with direct.open(origin, timeout=60) as page:
                require(b"<title>MLflow</title>" in page.read(), "ui does not serve MLflow's page")
            with direct.open(f"{origin}/api/2.0/mlflow/runs/get?run_id={mlflow_run_id}", timeout=60) as answer:
                metrics = {metric["key"] for metric in json.load(answer)["run"]["data"]["metrics"]}
            require({"train/loss", "val/map"} <= metrics, f"ui shows only {metrics}")
            server.send_signal(signal.SIGINT)
            require(server.wait(60) in (0, 128 + signal.SIGINT), f"ui ended with {server.returncode} after Ctrl-C")
        finally:
            server.kill()
    print("  runner ui", flush=True)


def refused(user, extra, command):
    """Run a `command` that lacks its `extra`, and return the install command that it prints."""

    def written():
        return {*user.folder.iterdir(), *user.folder.glob("runs/*")}

    before = written()
    done = user.runner(command, code=2)
    lines = (done.stdout + done.stderr).splitlines()
    require(len(lines) == 1 and f"`{extra}` extra" in lines[0], f"that is not one line about the `{extra}` extra")
    require(written() == before, f"it wrote {written() - before}")
    return lines[0].partition("Install it: ")[2]


def extras(user, class_name):
    """See each command refused without its extra, install what it says, and see it work."""
    needs = {extra: [line.format(name=shlex.quote(class_name)) for line in lines] for extra, lines in NEEDS.items()}
    user.runner("init -o tiny.ini")
    for placeholder in "clip.mp4", "tracks.txt":  # until `adapt` and `track` can write them
        shutil.copy(user.folder / "rows.txt", user.folder / placeholder)
    remedies = {extra: {refused(user, extra, command) for command in commands} for extra, commands in needs.items()}
    require("`onnx` extra" in user.runner("export first").stderr, "export does not say why it wrote no graph")
    for extra, commands in needs.items():
        for remedy in remedies[extra]:
            print(f"  {remedy}", flush=True)
            user.run(*shlex.split(remedy), "--constraint", user.constraints)
        for command in commands:
            user.runner(command)
    user.runner("export first")
    found = json.loads(user.run(user.python, "export/predict.py", "frames").stdout)
    require(len(found) == FRAMES, f"the export's script gave {len(found)} records for {FRAMES} images")


def write_sequence(data, folder):
    """Make `frames` in `folder` from a photo of `data`, and `rows.txt` with one moving box."""
    (folder / "frames").mkdir()
    photo = min(data.rglob("*.jpg"))
    for frame in range(1, FRAMES + 1):
        shutil.copyfile(photo, folder / f"frames/{frame:06d}.jpg")
    rows = (f"{frame},1,{20 + frame},20,60,80,1,-1,-1,-1\n" for frame in range(1, FRAMES + 1))
    (folder / "rows.txt").write_text("".join(rows))


def check(install, data, minutes, scratch):
    """Make one of `INSTALLS` under `scratch`, and use it."""
    print(install, flush=True)
    shutil.rmtree(folder := scratch / install, ignore_errors=True)
    user = User(scratch / f"{install}-venv", folder, floors() if install == "floors" else [])
    if install == "git":
        source = f"git+{CHECKOUT.as_uri()}@{user.run('git', '-C', CHECKOUT, 'rev-parse', 'HEAD').stdout.strip()}"
    else:
        user.pip("wheel", "--no-deps", "--wheel-dir", "dist", CHECKOUT)
        source = next(folder.glob("dist/*.whl"))
    own = (requirement.partition(">=")[0] for extra in NEEDS for requirement in PROJECT["optional-dependencies"][extra])
    user.pip("uninstall", "--yes", "runner", *own)  # of an earlier check in this venv
    user.pip("install", "--no-compile", source, "--constraint", user.constraints)
    write_sequence(data, folder)
    class_name = first_commands(user, data, minutes)
    if install != "git":  # pip builds the same wheel from it
        extras(user, class_name)
    user.pip("check")
    versions = {name.lower().replace("_", "-"): version for name, version in user.packages().items()}
    names = (pin.partition("==")[0] for pin in floors())
    print("  passed with " + ", ".join(f"{name} {versions[name]}" for name in names if name in versions), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA", help="a small detection data set of JPEG photos")
    parser.add_argument("--only", nargs="+", choices=INSTALLS, default=INSTALLS, help="the installs to check")
    parser.add_argument("--minutes", default="0.2", help="the time that `init` plans to train for")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the venvs and transcripts here, and use them again"
    )
    arguments = parser.parse_args()
    if arguments.keep and arguments.keep.resolve().is_relative_to(CHECKOUT):
        parser.error("--keep must be outside the checkout")
    for install in arguments.only:
        with tempfile.TemporaryDirectory() as temporary:
            check(install, arguments.data.resolve(), arguments.minutes, (arguments.keep or Path(temporary)).resolve())
