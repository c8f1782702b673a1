"""The same command again: resume, finished, locked, paused, deleted, changed."""

import json
import os
import shutil
import socket
import threading
from datetime import date
from pathlib import Path

import pytest
from checks import assert_same_run, record, snapshot

from runner.store import lock

NOISY = ["data/noise=0.3", "task/dropout=0.3", "task/norm=true", "schedule/name=cosine"]


def test_a_finished_run_is_left_as_it_is(project):
    run = project.train()
    assert {"lock", "config.yaml", "run.json", "metrics.jsonl", "train.log", "best.pt", "checkpoints", "artifacts"} <= {
        path.name for path in Path(run["dir"]).iterdir()
    }
    before = snapshot(project.root)
    again = project("train", "--json")
    assert "already finished" in again.stderr
    assert json.loads(again.stdout) == run
    assert project.json("resume", run["id"]) == run
    assert project.json("train", "-c", Path(run["dir"], "config.yaml")) == run
    assert snapshot(project.root) == before


@pytest.mark.slow
def test_pausing_and_resuming_equals_an_unbroken_run(project):
    unbroken = project.train(*NOISY, flags=["--root", "other"])
    run = project.train(*NOISY, flags=["--until", "3 steps", "-r", "mine"])
    assert (run["status"], run["step"], run["best"]) == ("paused", 3, None)
    assert project.train(*NOISY, flags=["--until", "2 steps"])["step"] == 3
    assert project.json("resume", "mine", "--until", "1 epoch", "-m", "system/workers=1")["step"] == 7
    assert project.json("resume", run["id"][:5], "--until", "0.05 s", TOY_STEP_SECONDS="0.06")["step"] in (7, 8)
    assert_same_run(project.train(*NOISY, TOY_TRACE="trace"), unbroken)
    assert min(int(line.split()[0]) for line in Path("trace").read_text().splitlines()) >= 7  # a seek, no replay


@pytest.mark.slow
def test_a_run_is_used_from_anywhere(project):
    run = project.train(flags=["--until", "4 steps"])
    Path("elsewhere").mkdir()
    project.path /= "elsewhere"
    assert project.json("resume", run["dir"])["status"] == "finished"
    assert project.json("eval", run["id"], RUNNER_ROOT=str(project.root))["metrics"]["count"] == 21
    assert project.json("finetune", "--root", project.root, "-m", "tracking/mlflow=off")["parent"] == run["id"]


def test_resume_refuses_to_become_another_run(project):
    run = project.train(flags=["--until", "4 steps"])
    assert "optim/lr 0.05 -> 0.1" in project.refuses("resume", run["id"], "-m", "optim/lr=0.1")
    Path("toys.py").write_text(Path("toys.py").read_text().replace("width: int = 16", "new: int = 1, width: int = 16"))
    assert "runner.added" in project.refuses("resume", run["id"])


@pytest.mark.slow
def test_a_second_launch_exits_75_and_names_the_holder(project):
    holder = project.spawn_held("train")
    for command in (["train"], ["train", "--delete"], ["resume", project.json("ls")[0]["id"]]):
        message = project(*command, code=75).stderr
        assert all(str(part) in message for part in (f"pid {holder.pid}", socket.gethostname(), date.today().year))
    assert project.json("ls")[0]["status"] == "running"
    assert "still training" in project.refuses("finetune", "--from", project.json("ls")[0]["id"])
    holder.kill()
    holder.wait()
    assert [run["status"] for run in project.json("ls", "--status", "crashed")] == ["crashed"]
    assert project.train()["status"] == "finished"


def test_looking_never_makes_a_launch_fail(tmp_path):
    done = threading.Event()

    def look():
        while not done.is_set():
            lock.is_held(tmp_path)

    looker = threading.Thread(target=look)
    looker.start()
    try:
        for _ in range(200):
            with lock.holding(tmp_path):
                assert lock.is_held(tmp_path)
    finally:
        done.set()
        looker.join()


def test_delete_starts_over_and_keeps_the_lock_file(project):
    run = project.train()
    inode, uuid = Path(run["dir"], "lock").stat().st_ino, record(run)["uuid"]
    with Path(run["dir"], "lock").open():
        again = project.train(flags=["-d", "--until", "2 steps"])
    assert (again["id"], again["step"], again["best"], record(again)["retired"]) == (run["id"], 2, None, [uuid])
    assert Path(run["dir"], "lock").stat().st_ino == inode
    assert [path.name for path in Path(run["dir"]).rglob("*.pt") if path.name != "info.pt"] == ["step-00000002.pt"]


def test_a_refused_delete_deletes_nothing(project):
    run = project.train()
    before = snapshot(run["dir"])
    project.refuses("train", "-d", "-m", "system/device=cuda")
    assert snapshot(run["dir"]) == before


def test_a_new_run_names_its_nearest_neighbour(project):
    project.train("train/seed=5", "task/width=4")
    near = project.train()
    assert f"nearest is {near['id']}, with optim/lr 0.05 -> 0.01" in project("train", "-lr", 0.01).stderr


@pytest.mark.parametrize("until", ["4 steps", "off"])
def test_changed_data_is_refused(project, until):
    run = project.train(flags=["--until", until])
    message = project.refuses("train", TOY_MORE_train="3")
    assert all(
        part in message for part in ("train data changed from 50 to 53", "--accept-changes", "task/version", "--delete")
    )
    assert project.train(flags=["--accept-changes"], TOY_MORE_train="3")["status"] == "finished"
    assert "50 to 53" in project("show", run["id"]).stdout
    project.train(TOY_MORE_train="3")


def test_a_change_before_the_first_checkpoint_never_mixes_two_runs(project):
    project("train", code=1, TOY_FAULT="forward:0:raise")
    project("train", code=1, TOY_FAULT="forward:2:raise", TOY_MORE_train="1")  # nothing was recorded, so it starts over
    assert "from 51 to 50" in project.refuses("train")


@pytest.mark.slow
def test_accepted_validation_data_rescores_the_best_weights(project):
    project.train("eval/metric=hump", flags=["--until", "8 steps"])
    run = project.train("eval/metric=hump", flags=["--accept-changes"], TOY_MORE_val="4")
    assert (run["best"]["step"], run["best"]["scores"]["count"]) == (8, 25)
    assert run["best"]["scores"] == project.json("eval", run["id"], TOY_MORE_val="4")["metrics"]


@pytest.mark.slow
def test_changed_code_is_refused_but_comments_and_layout_are_not(project):
    Path("parts").mkdir()
    files = {
        "parts/__init__.py": "",
        "parts/late.py": "from . import deep",
        "parts/deep.py": "X = 1",
        "unused.py": "X = 1",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    toys = Path("toys.py")
    toys.write_text(toys.read_text() + "\ndef later():\n    from parts import late\n")
    project.train(flags=["--until", "4 steps"])
    toys.write_text('"""Other words."""\n# a comment\n\n' + toys.read_text().replace("size * 0.01", "(size   *  1e-2)"))
    Path("unused.py").write_text("X = 2")
    project.train(flags=["--until", "8 steps"])
    Path("parts/deep.py").write_text("X = 2")
    assert "parts/deep.py changed" in project.refuses("train")
    toys.write_text(toys.read_text().replace("1e-2", "2e-2"))
    assert "toys.py changed" in project.refuses("train")
    assert project.train("task/version=2")["step"] == 12
    assert project.train(flags=["--delete"])["step"] == 12


def test_provenance(project):
    git = "git -c user.name=test -c user.email=test@localhost"
    assert os.system(f"{git} init -q . && {git} add toys.py config.ini && {git} commit -qm first") == 0
    with Path("config.ini").open("a") as file:
        file.write("# http://me:hunter2@host\n")
    run = project.train()
    (attempt,) = project.json("show", run["id"])["attempts"]
    assert (attempt["git"]["commit"], attempt["git"]["dirty"]) == (os.popen("git rev-parse HEAD").read().strip(), True)
    assert "+# http://me:***@host" in Path(run["dir"], "artifacts/git.diff").read_text()
    assert f"torch=={attempt['packages']['torch']}" in Path(run["dir"], "artifacts/packages.txt").read_text()


def test_a_root_that_is_a_file(project):
    assert "--root" in project.refuses("train", "--root", "config.ini")


def test_a_lost_record_is_rebuilt_from_the_checkpoints(project):
    run = project.train(*NOISY)
    shutil.copytree(project.root, "other")
    Path("other", run["id"], "run.json").write_text("{")
    assert "run.json is damaged" in project("train", "-m", *NOISY, "--root", "other", code=2).stderr
    Path("other", run["id"], "run.json").unlink()
    assert_same_run(project.train(*NOISY, flags=["--root", "other"]), run)
