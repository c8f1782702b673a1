"""What a run reports is what its weights give, and no other weights are ever passed off as the ones asked for."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from checks import assert_identical, assert_same_run, curve, load, snapshot, weights

import runner

HUMP = "eval/metric=hump"  # best at step 8 of 12


def test_a_finished_run_is_scored_again_on_accepted_validation_data(project):
    before = project.train(HUMP)
    run = project.train(HUMP, flags=["--accept-changes"], TOY_MORE_val="4")
    assert (run["status"], run["best"]["step"], run["best"]["scores"]["count"]) == ("finished", 8, 25)
    assert run["best"]["scores"] == load(run["best"]["path"])["scores"]
    assert run["best"]["data"] != before["best"]["data"]
    files = snapshot(run["dir"])
    assert project.train(HUMP, TOY_MORE_val="4") == run
    assert snapshot(run["dir"]) == files


@pytest.mark.slow
@pytest.mark.parametrize("until", ["10 steps", "off"])
def test_the_best_is_scored_again_by_accepted_code(project, until):
    project.train(HUMP, flags=["--until", until])
    Path("toys.py").write_text(Path("toys.py").read_text().replace("step - 8),", "step - 8) - 100,"))
    project.train(HUMP, flags=["--accept-changes", "--until", "11 steps"])
    best = project.train(HUMP)["best"]
    assert (best["step"], best["value"]) == (8, -100)


def test_a_run_that_is_past_its_end_on_less_data_is_still_scored(project):
    settings = ["train/epochs=2", "eval/every=off"]
    project.train(*settings, flags=["--until", "11 steps"])
    result = project("train", "-m", *settings, "--accept-changes", "--json", TOY_MORE_train="-26")
    run = json.loads(result.stdout)
    assert (run["status"], run["step"], run["total_steps"], run["best"]["step"]) == ("finished", 11, 11, 11)
    assert "only 6 steps" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"cut short"), Path.unlink], ids=["damaged", "gone"])
def test_a_finished_run_makes_its_last_checkpoint_again(project, harm):
    expected, run = project.train(HUMP, flags=["--root", "whole"]), project.train(HUMP)
    harm(Path(run["checkpoint"]))
    assert "runner resume" in project.refuses("eval", run["id"], "--at", "last")
    assert_same_run(project.json("resume", run["id"]), expected)


@pytest.mark.slow
def test_a_finished_run_whose_checkpoints_were_cleared_away_is_left_alone(project):
    run = project.train()
    shutil.rmtree(Path(run["dir"], "checkpoints"))
    assert "already finished" in project("train").stderr
    assert project.json("eval", run["id"])["step"] == run["best"]["step"]


@pytest.mark.slow
def test_a_missing_best_is_read_from_its_checkpoint_or_refused(project):
    run = project.train(HUMP)
    best = load(run["best"]["path"])["model"]
    Path(run["best"]["path"]).unlink()
    assert "is gone" in project.refuses("best", "--path")
    assert project.json("eval", run["id"])["step"] == 8
    assert_identical(runner.load(run["dir"]).state_dict(), best)
    Path(run["dir"], "checkpoints/step-00000008.pt").unlink()
    for _ in range(2):  # also once a launch has found them lost
        for command in (
            ["eval", run["id"]],
            ["export", run["id"], "-o", "a.safetensors"],
            ["finetune", "-f", run["id"]],
        ):
            assert "--at last" in project.refuses(*command)
        project.train(HUMP)
    assert project.json("eval", run["id"], "--at", "last")["step"] == 12


@pytest.mark.slow
@pytest.mark.parametrize("until", ["10 steps", "off"])
def test_no_other_file_is_taken_for_the_best(project, until):
    earlier = Path(project.train(HUMP, flags=["--until", "4 steps"])["best"]["path"]).read_bytes()
    foreign = Path(project.train(HUMP, "train/seed=1")["best"]["path"]).read_bytes()
    run = project.train(HUMP, flags=["--until", until])
    file = Path(run["best"]["path"])
    best = load(file)["model"]
    for other in (earlier, foreign, Path(run["checkpoint"]).read_bytes()):
        file.write_bytes(other)
        assert_identical(runner.load(run["dir"]).state_dict(), best)
        project.train(HUMP, flags=["--until", until])
        assert_identical(load(file)["model"], best)


def test_a_run_that_is_not_scored_yet_has_no_best(project):
    run = project.train(flags=["--until", "2 steps"])
    assert "not been scored yet" in project("eval", run["id"]).stderr
    assert "no scored weights" in project.refuses("eval", run["id"], "--at", "best")


@pytest.mark.slow
@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_eval_notices_changed_data_and_records_nothing(project, split):
    run = project.train("log/images=off")
    assert "changed" not in project("eval", run["id"], "--split", split).stderr
    files = snapshot(run["dir"])
    result = project("eval", run["id"], "--split", split, "--json", **{f"TOY_MORE_{split}": "3"})
    assert f"the {split} data changed" in result.stderr
    assert json.loads(result.stdout)["metrics"]["count"] == (53 if split == "train" else 24)
    assert snapshot(run["dir"]) == files


def test_eval_by_changed_code_is_not_recorded(project):
    run = project.train()
    Path("toys.py").write_text(Path("toys.py").read_text().replace('"count": len(records)', '"count": -1'))
    assert "not recorded" in project("eval", run["id"], "--split", "test").stderr
    assert not curve(run, "test/count")


def test_runs_are_ranked_together_only_under_the_same_scoring(project):
    method = "    def configure_scoring(self):\n        return {} if self.head.in_features < 9 else {'a': 1}\n\n"
    Path("toys.py").write_text(Path("toys.py").read_text().replace("    def embed(", method + "    def embed("))
    keys = [project.train(f"task/width={width}")["best"]["data"] for width in (4, 8, 16)]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.slow
def test_a_finetune_starts_from_the_average_of_a_run_that_was_never_scored(project):
    parent = project.train("data/val=0", "train/ema=0.9")
    child = project.json("finetune", "-f", parent["id"], "-m", "tracking/mlflow=off", "--until", "1 step")
    first = load(Path(child["dir"], "checkpoints/step-00000000.pt"))["model"]
    assert_identical(first, runner.load(parent["dir"]).state_dict())
    assert not torch.equal(first["head.weight"], weights(parent)["head.weight"])


MOVER = """
import os, shutil, runner

class Mover(runner.Callback):
    every = "6 steps"

    def after_step(self, event):
        if "MOVE" in os.environ:
            os.rename("runs", "moved")
            if os.environ["MOVE"] == "and replace":
                shutil.copytree("moved", "runs")
"""


@pytest.mark.slow
@pytest.mark.parametrize("move", ["away", "and replace"])
def test_a_run_that_is_moved_while_it_trains_stops_and_resumes_there(project, move):
    Path("mover.py").write_text(MOVER)
    expected = project.train(flags=["--root", "unbroken"])
    result = project("train", "-m", "callbacks/mover=mover.py:Mover", code=1, MOVE=move)
    assert "moved or removed" in result.stderr
    if move == "away":
        assert not os.path.lexists("runs")
    else:  # what is there now is not this launch's to write to
        assert [(run["status"], run["step"]) for run in project.json("ls")] == [("crashed", 4)]
    assert_same_run(project.train(flags=["--root", "moved"]), expected)
