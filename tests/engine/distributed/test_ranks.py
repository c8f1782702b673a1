"""Several processes train as one."""

import json
import socket
from pathlib import Path

import psutil
import pytest
import torch
from checks import assert_same_run, curve, record, traced, weights

pytestmark = pytest.mark.slow

# 7 does not divide by 2, an epoch's last batch has one sample, and so has the validation split.
UNEVEN = ["train/batch_size=7", "data/train=22", "data/val=1", "data/noise=0.2", "optim/name=sgd", "optim/momentum=0.9"]


def test_two_processes_equal_one_within_rounding(project):
    one = project.train(*UNEVEN, "train/accumulate=2", "train/clip=0.5", flags=["--root", "other"])
    two = project.train(*UNEVEN, "train/accumulate=2", "train/clip=0.5", "system/processes=2")
    assert record(two)["attempts"][0]["processes"] == 2
    torch.testing.assert_close(weights(two), weights(one))
    for metric in ("train/loss", "train/right", "train/grad_norm", "val/accuracy", "val/count"):
        assert curve(two, metric) == pytest.approx(curve(one, metric), rel=1e-5)
    assert "step 12/12" in Path(two["dir"], "train.log").read_text()


def test_a_run_resumes_on_another_number_of_processes_with_the_same_samples(project):
    one = project.train(flags=["--root", "other"], TOY_TRACE="one")
    project.train(flags=["--until", "3 steps"], TOY_TRACE="mixed")
    project.train("system/processes=3", flags=["--until", "6 steps"], TOY_TRACE="mixed")
    mixed = project.train(TOY_TRACE="mixed")
    assert [sorted(batch) for batch in traced("mixed")] == [sorted(batch) for batch in traced("one")]
    torch.testing.assert_close(weights(mixed), weights(one), rtol=1e-4, atol=1e-5)
    assert (curve(mixed, "val/count")[4], curve(mixed, "val/ordered")[4]) == (21, 1)


def test_a_rank_that_raises_is_the_error_shown(project):
    message = project("train", "-m", "system/processes=2", code=1, TOY_FAULT="forward:5:raise:1").stderr
    assert all(part in message for part in ("Rank 1 failed", "ZeroDivisionError: the toy broke", 'toys.py", line'))
    assert "Connection" not in message
    (run,) = project.json("ls")
    assert (run["status"], run["error"]) == ("failed", "ZeroDivisionError: the toy broke")


def test_a_rank_that_dies_stops_one_that_hangs(project):
    process = project.spawn_held("train", "-m", "system/processes=2", rank="0")
    hanging = psutil.Process(int(Path("flag").read_text()))
    (other,) = [child for child in psutil.Process(process.pid).children() if child != hanging]
    listeners = [
        c for p in (psutil.Process(process.pid), hanging, other) for c in p.net_connections() if c.status == "LISTEN"
    ]
    assert {connection.laddr.ip for connection in listeners} == {"127.0.0.1"}
    other.kill()
    _, message = process.communicate(timeout=25)  # torch's launcher would wait 30 s
    assert process.returncode == 1
    assert f"Rank 1 (pid {other.pid}) was killed by SIGKILL" in message


def test_two_nodes_under_torchrun(project):
    def on_two_nodes(*arguments, **environment):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = (
            f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank".split()
        )
        nodes = [
            project.spawn(*arguments, launcher=[*torchrun, str(n)], OMP_NUM_THREADS=1, **environment) for n in (0, 1)
        ]
        return [(*node.communicate(timeout=120), node.returncode) for node in nodes]

    settings = ["data/noise=0.3", "task/dropout=0.3", "task/norm=true"]
    failed = on_two_nodes("train", "-m", *settings, TOY_FAULT="forward:6:raise:1")
    assert all(code == 1 and "ZeroDivisionError: the toy broke" in errors for _, errors, code in failed)
    (first, errors, code), (second, _, other_code) = on_two_nodes("train", "-m", *settings, "--json")
    assert (code, other_code, second) == (0, 0, ""), errors
    assert "from step 4" in errors
    unbroken = project.train(*settings, "system/processes=2", flags=["--root", "other"], OMP_NUM_THREADS="1")
    assert_same_run(json.loads(first), unbroken)
