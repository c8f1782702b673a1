"""What users stored with the release opens whole: runs, their index, a queued job and a copy of logging.yml."""

import dataclasses
import json
import pickle
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from released_project import RECORDED, breaks, command, project, recorded, report

import runner

RUNS = recorded("runs")["runs"]


@pytest.fixture(autouse=True)
def folder():
    with project(stored_runs=True) as made:
        yield made


def stored_weights(name, file):
    (path,) = (RECORDED / "root" / RUNS[name]["listed"]["id"]).glob(file)
    return torch.load(path, weights_only=True)["model"]


def as_if_never_moved(root):
    """The index notices copied files and reads them anew. Stamp its rows as the release did, so that they are used."""
    with closing(sqlite3.connect(root / "index.db")) as index, index:
        assert index.execute("SELECT version_num FROM alembic_version").fetchall() == [("0002",)]
        for path in root.glob("*/run.json"):
            file = path.stat()
            stamp = f"{file.st_ino}:{file.st_mtime_ns}:{file.st_size}:{path.parent.stat().st_mtime_ns}"
            changed = index.execute("UPDATE runs SET stamp = ? WHERE directory = ?", (stamp, path.parent.name))
            assert changed.rowcount == 1


@pytest.mark.parametrize("index", ["in place", "copied", "absent"])
def test_the_runs_are_listed_and_found(folder, index):
    if index == "in place":
        as_if_never_moved(folder / "runs")
    elif index == "absent":
        (folder / "runs/index.db").unlink()

    result = command("ls", "--json")
    assert result.stderr == ""  # an index that cannot be used is passed over with a warning
    newest_first = [RUNS[name]["listed"] for name in ("classifier", "detector", "regression")]
    assert breaks(newest_first, json.loads(result.stdout)) == []
    for flags, names in {
        "--status paused": ["detector", "regression"],
        "--tag kept": ["classifier"],
        "--tag kind=own": ["regression"],
        "--where train/steps>100": ["detector"],
        "--where accuracy>=0": ["classifier"],
    }.items():
        assert [run["name"] for run in report("ls", *flags.split())] == names
    best = command("best", "--path", "--task", "classify").stdout.strip()
    assert Path(best) == folder / "runs" / RUNS["classifier"]["listed"]["id"] / "best.pt"


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_shown_and_scores_as_it_did(name):
    assert breaks(RUNS[name]["listed"], report("show", name)) == []
    assert RUNS[name]["listed"]["id"] in command("show", name).stdout
    found, expected = report("eval", name), RUNS[name]["eval"]
    assert found["step"] == expected["step"]
    assert {key: found["metrics"][key] for key in expected["metrics"]} == pytest.approx(expected["metrics"], abs=2e-3)


@pytest.mark.parametrize("name", RUNS)
def test_best_weights_load_without_their_run(name):
    task = runner.load(Path("runs", RUNS[name]["listed"]["id"], "best.pt").rename("alone.pt"), trust=True)
    torch.testing.assert_close(task.state_dict(), stored_weights(name, "best.pt"), rtol=0, atol=0)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_finetuned_under_the_same_id(name):
    arguments = ["finetune", "-f", name, "-i", "head", "-c", "base.ini", "-m", "train/steps=1"]
    child = report(*arguments)
    assert (child["id"], child["status"]) == (RUNS[name]["finetune"], "finished")
    assert child["parent"] == RUNS[name]["listed"]["id"]
    first, source = next(iter(stored_weights(name, "best.pt").items()))
    torch.testing.assert_close(runner.load(child["id"]).state_dict()[first], source, rtol=0, atol=0.025)  # one step


@pytest.mark.parametrize("how", ["resume", "the same command"])
@pytest.mark.parametrize(("name", "rounding"), [("regression", 1e-4), ("detector", 0.02)])
def test_a_paused_run_ends_as_the_release_would_end_it(name, rounding, how):
    """`rounding` is a share of how far the weights move. The detector's pixels depend a little on the processor."""
    run = report("resume", name) if how == "resume" else report("train", "-c", f"{name}.ini")
    listed = RUNS[name]["listed"]
    assert (run["id"], run["status"], run["step"]) == (listed["id"], "finished", listed["total_steps"])
    assert len(report("show", name)["attempts"]) == 2  # it went on, and did not start over

    paused = stored_weights(name, f"checkpoints/step-{listed['step']:08d}.pt")
    state = torch.load(run["checkpoint"], weights_only=True)
    for part, released in torch.load(RECORDED / "ends" / f"{name}.pt", weights_only=True).items():
        assert list(state[part]) == list(released)
        for key, expected in released.items():
            error, moved = ((other - expected).double().norm() for other in (state[part][key], paused[key]))
            assert error <= rounding * moved + 1e-6, f"{part}: {key}"
    for metric, by_run in RUNS[name]["curves"].items():
        curve = report("plot", name, "--metric", metric)[metric][run["id"]]
        torch.testing.assert_close(curve, by_run[run["id"]], rtol=rounding, atol=1e-7)


def test_the_finished_run_is_left_as_it_is():
    run = report("train", "-c", "classifier.ini")
    assert breaks(RUNS["classifier"]["listed"], run) == []
    assert Path(run["best"]["path"]).read_bytes() == (RECORDED / "root" / run["id"] / "best.pt").read_bytes()


def test_a_queued_job_still_loads():
    pytest.importorskip("submitit")
    work = pickle.loads((RECORDED / "queued_job.pkl").read_bytes()).function
    assert callable(work)
    # Unpickling restores any attribute. Going by the declared fields shows one that was renamed or has no default.
    found = dataclasses.asdict(work)
    assert found["directory"]["path"].name == recorded("runs")["queued"]
    options = {"delete": False, "accept_changes": False, "profile": True, "logging": {"file": None, "quiet": True}}
    assert breaks({"options": options | {"until": {"amount": 2, "unit": "epoch"}}, "requeues": 5}, found) == []


def test_a_users_copy_of_the_logging_config_works():
    result = command("resume", "regression", "--logging", RECORDED / "logging.yml")
    assert RUNS["regression"]["listed"]["id"] in result.stderr
