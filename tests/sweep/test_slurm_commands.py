"""`--slurm` against stand-ins for SLURM's commands, which can fail on demand as a real controller cannot."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import submitit

from runner.store import slurm_queue
from runner.sweep import slurm
from runner.sweep.slurm_job import SECRETS
from runner.system import signals

TIMED_OUT = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"
QUEUE = 'sed -n "s/^#SBATCH --job-name=/7 PENDING /p" "$1" >>queue'
SBATCH = 'env -0 >environment; cp "$1" script'


@pytest.fixture
def command(project, monkeypatch):
    """A function that defines one of SLURM's commands by its shell lines. By default they all succeed."""

    def define(name, *lines):
        (path := project.path / "bin" / name).write_text("\n".join(["#!/bin/sh", f"echo {name} $1 >>calls", *lines]))
        path.chmod(0o755)

    Path("bin").mkdir()
    Path("queue").touch()
    monkeypatch.setenv("PATH", f"{project.path}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(slurm_queue, "PAUSES", (0, 0))
    define("sbatch", SBATCH, QUEUE, "echo Submitted batch job 7")
    define("squeue", "cat queue")
    define("srun", 'echo "$RUNNER_SUBMISSION $LINK"')
    return define


def submitted_environment():
    return dict(entry.split("=", 1) for entry in Path("environment").read_text().split("\0") if entry)


def run_script(**environment):
    """What the job's script hands to srun, as the stand-in prints it."""
    environment |= {"SLURM_JOB_ID": "7", "PATH": os.environ["PATH"]}
    return subprocess.run(["bash", "script"], env=environment, check=True, capture_output=True, text=True).stdout


def test_variables_give_defaults_and_never_overrule(project, command):
    names = "GPUS_PER_NODE MEM_PER_NODE MEM_PER_CPU NO_REQUEUE EXPORT WAIT ARRAY_INX OUTPUT PARTITION RESERVATION NEW"
    dropped = [f"SBATCH_{name}" for name in names.split()] + ["SLURM_NTASKS", "SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"]
    kept = ["SBATCH_ACCOUNT", "SBATCH_QOS", "SLURM_CONF", "SLURM_SCRATCH"]
    settings = ["slurm/memory=1G", "slurm/partition=main", "slurm/options=reservation=ours"]
    result = project("train", "--slurm", "-m", *settings, **dict.fromkeys(dropped + kept, "1"))
    assert submitted_environment().keys() & {*dropped, *kept} == set(kept)
    assert all(name in result.stderr for name in dropped)
    assert Path(run_script().strip()).name == "submission.json"  # even if nothing is exported


@pytest.mark.slow
@pytest.mark.parametrize("failure", [TIMED_OUT, "exec sleep 60", "echo"])
def test_a_job_that_was_queued_without_an_answer_is_found_and_can_start(project, command, monkeypatch, failure):
    monkeypatch.setattr(slurm, "SBATCH_SECONDS", 1 if "sleep" in failure else 60)
    command("sbatch", SBATCH, QUEUE, failure)
    run = project.train(flags=["--slurm"])
    assert run["job"]["id"] == "7" and Path("calls").read_text().count("sbatch") == 1
    run_script()
    assert Path(run["dir"], "slurm/7_submitted.pkl").is_file()


@pytest.mark.parametrize(
    "flags", [("--grid", "train/seed=1,2"), ("--search", "optim/lr=log:1e-4:1", "--trials", "2")], ids=lambda f: f[0]
)
def test_a_sweep_that_lacks_the_extra_says_only_that(project, command, monkeypatch, flags):
    monkeypatch.setitem(sys.modules, "submitit", None)
    [line] = project("sweep", *flags, "--slurm", code=2).stderr.splitlines()
    assert "`slurm` extra" in line and not project.root.exists()


def test_only_a_refusal_is_blamed_on_the_config(project, command):
    command("sbatch", TIMED_OUT)
    message = project("train", "--slurm", code=1).stderr
    assert "Repeat the command" in message and "[slurm]" not in message
    assert Path("calls").read_text().count("sbatch") == 1
    command("sbatch", "echo 'sbatch: error: Socket count per node can not be satisfied' >&2; exit 1")
    assert "[slurm]" in project("train", "--slurm", code=2).stderr


@pytest.fixture
def run_job(monkeypatch):
    """A function that does a submitted run's work in this process, as its job would."""
    handlers = {number: signal.getsignal(number) for number in (*signals.STOPPING, signal.SIGCONT)}

    def run_job(run, **environment):
        environment |= {SECRETS: submitted_environment()[SECRETS], "SLURM_JOB_ID": "7", "SUBMITIT_EXECUTOR": "slurm"}
        with monkeypatch.context() as patch:
            patch.setattr("runner.logs.Logging.apply", lambda self: None)
            for name, value in environment.items():
                patch.setenv(name, value)
            submitit.helpers.DelayedSubmission.load(Path(run["dir"], "slurm/work.pkl")).result()

    yield run_job
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.slow
def test_secrets_reach_the_job_and_none_of_its_files(project, command, run_job):
    with Path("toys.py").open("a") as file:
        file.write("class Linked(Toy):\n    def __init__(self, data: Data, url: str):\n")
        file.write("        super().__init__(data)\n        assert url.endswith('123')\n")
    secret = f"{os.getpid()}x123"  # not a literal, since the snapshot of the code may include this file
    link = f"https://host/a?key={secret}"
    run = project.train(
        "task/name=toys.py:Linked", f"task/url={link}", f"slurm/setup=export LINK={link}", flags=["--slurm"]
    )
    assert run_script(**submitted_environment()).split()[1] == link
    run_job(run)
    assert json.loads(Path(run["dir"], "run.json").read_text())["status"] == "finished"
    assert not [path for path in project.root.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("fails", ['[ $(grep -c "scontrol $1" calls) = 1 ]', "[ $1 = show ]"])
def test_a_failed_scontrol_does_not_lose_the_requeue(project, command, run_job, fails):
    command("scontrol", f"{fails} && exit 1", "echo JobState=RUNNING PreemptTime=None; echo $1 >>done")
    run_job(project.train(flags=["--slurm"]), TOY_FAULT="forward:2:SIGUSR1")
    assert Path("done").read_text().count("requeue") == 1
