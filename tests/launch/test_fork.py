"""`runner fork`."""

import shlex
import shutil
from pathlib import Path

import pytest
from checks import assert_identical, curve, load, weights

LIVELY = ["task/norm=true", "task/dropout=0.2", "data/noise=0.1", "train/ema=0.9"]


def fork(project, parent, *modifications, flags=(), **options):
    return project.json("fork", parent["id"], *(["-m", *modifications] if modifications else []), *flags, **options)


@pytest.mark.slow
def test_a_longer_fork_is_the_run_that_was_that_long_from_the_start(project):
    parent = project.train(*LIVELY, "run/name=short", "run/experiment=e")
    child, whole = fork(project, parent, "train/steps=20"), project.train(*LIVELY, "train/steps=20")
    assert_identical(weights(child), weights(whole))
    assert_identical(load(child["checkpoint"])["averaged"], load(whole["checkpoint"])["averaged"])
    assert curve(child, "train/loss") == {s: loss for s, loss in curve(whole, "train/loss").items() if s > 12}
    assert (child["parent"], child["name"], child["config"]["run"]["experiment"]) == (parent["id"], None, "e")
    assert child["best"]["step"] > 12
    assert fork(project, parent, "train/steps=20")["updated"] == child["updated"]


def test_an_unchanged_fork_of_an_earlier_step_ends_like_its_parent(project):
    parent = project.train(*LIVELY, "schedule/name=cosine", "optim.body/lr=0.01")
    result = project("fork", parent["id"], "--at", 4)
    assert "jumps" not in result.stderr
    assert_identical(weights(fork(project, parent, flags=["--at", 4])), weights(parent))


@pytest.mark.slow
def test_the_new_settings_apply_to_the_old_state(project):
    parent = project.train()
    result = project("fork", parent["id"], "-m", "train/steps=13", "optim/lr=0.5", "optim/weight_decay=0.3")
    assert "jumps from 0.05 to 0.5" in result.stderr
    optimizer = load(project.json("ls")[0]["checkpoint"])["optimizer"]
    assert {key: optimizer["param_groups"][0][key] for key in ("lr", "weight_decay")} == {
        "lr": 0.5,
        "weight_decay": 0.3,
    }
    assert {int(state["step"]) for state in optimizer["state"].values()} == {13}


def test_state_follows_a_weight_into_another_group(project):
    parent = project.train("train/freeze=backbone.0.bias")
    child = fork(project, parent, "train/steps=13", "train/freeze=backbone.0.weight", "optim/no_decay=true")
    states = load(child["checkpoint"])["optimizer"]["state"].values()
    assert {tuple(s["exp_avg"].shape): int(s["step"]) for s in states} == {(2, 16): 13, (16,): 1, (2,): 13}


@pytest.mark.slow
@pytest.mark.parametrize("change", ["optim/name=sgd", "optim/amsgrad=true"])
def test_an_optimizer_without_the_parents_state_starts_afresh(project, change):
    assert "starts afresh" in project("fork", project.train()["id"], "-m", "train/steps=14", change).stderr


def test_the_position_is_kept_in_samples(project):
    parent = project.train(TOY_TRACE="parent")  # 12 steps of 8 from 50 samples: one epoch and 40 samples
    child = fork(project, parent, "train/batch_size=5", "train/epochs=2", TOY_TRACE="child")
    steps = [[int(word) for word in line.split()] for line in Path("child").read_text().splitlines()]
    before = [int(word) for line in Path("parent").read_text().splitlines()[7:] for word in line.split()[1:]]
    assert [step for step, *_ in steps] == [18, 19]
    assert sorted(before + [index for _, *indices in steps for index in indices]) == list(range(50))
    assert child["step"] == 20


def test_patience_counts_from_the_fork(project):
    parent = project.train("eval/metric=hump")
    child = fork(project, parent, "train/steps=40", "eval/patience=2")
    assert (child["best"]["step"], child["step"]) == (16, 24)


@pytest.mark.slow
def test_the_same_command_resumes_the_fork_whatever_became_of_the_parent(project):
    parent = project.train(*LIVELY, "train/steps=40", flags=["--until", "8 steps"])
    latest = fork(project, parent, "optim/lr=0.01", flags=["--until", "10 steps"])
    early = fork(project, parent, "optim/lr=0.01", flags=["--at", 4, "--until", "10 steps"])
    expected = fork(project, {"id": parent["dir"]}, "optim/lr=0.01", flags=["--root", "elsewhere"])
    project("resume", parent["id"])  # which prunes both checkpoints
    resumed = fork(project, parent, "optim/lr=0.01")
    assert (resumed["id"], resumed["status"]) == (latest["id"], "finished")
    assert_identical(weights(resumed), weights(expected))
    assert fork(project, parent, "optim/lr=0.01", flags=["--at", 4])["id"] == early["id"]


@pytest.mark.slow
def test_what_cannot_be_forked(project):
    parent = project.train()["id"]
    assert "train/steps=24" in project.refuses("fork", parent)
    assert "4, 8, 12" in project.refuses("fork", parent, "--at", 5)
    assert "--at" in project.refuses("fork", parent, "--at", "soon")
    assert "finetune" in project.refuses("fork", parent, "-m", "train/steps=20", "task/width=3")
    assert "runner fork" in project.refuses("train", "-m", "fork/step=3")
    child = project.json("fork", parent, "--at", 8)
    assert "runner fork" in project.refuses("train", "-c", f"{child['dir']}/config.yaml", "--root", "elsewhere")


@pytest.mark.slow
def test_a_fork_is_a_source_for_finetune_unless_it_is_a_finetunes(project):
    parent = project.train("eval/metric=hump", "train/steps=3")
    longer = fork(project, parent, "train/steps=7")
    tuned = project.json("finetune", "-m", "tracking/mlflow=off", "train/steps=2")
    fork(project, tuned, "train/steps=8")
    assert (
        tuned["parent"]
        == project.json("finetune", "-m", "tracking/mlflow=off", "train/steps=1")["parent"]
        == longer["id"]
    )


@pytest.mark.slow
def test_show_gives_the_lineage_and_a_command_that_reproduces_each_run(project):
    first = project.train("optim/weight_decay=0.2", "run/name=first")
    second = project.json(
        "finetune", "--ignore", "head.*", "-m", "optim/weight_decay=", "tracking/mlflow=off", "eval/every=4 steps"
    )
    third = fork(project, second, "train/batch_size=4", "train/steps=20", flags=["--at", 8])
    assert [(a["id"], a["name"], a["how"]) for a in project.json("show", third["id"])["ancestors"]] == [
        (second["id"], None, "forked at step 8"),
        (first["id"], "first", "finetuned"),
    ]
    assert project.json("show", first["id"])["children"] == [second["id"]]
    shutil.move(project.root, "moved")
    Path("toys.py").write_text(Path("toys.py").read_text().replace("nn.Tanh()", "nn.ReLU()"))
    for run in (first, second, third):
        words = shlex.split(project.json("show", run["id"], "--root", "moved")["reproduce"])
        assert words[:4] == ["cd", str(project.path), "&&", "runner"]
        again = project.json(*words[4:], "--root", "anew")
        assert again["id"] == run["id"]
        assert_identical(weights(again), load(run["checkpoint"].replace("/runs/", "/moved/"))["model"])
    assert "toys.py is not the parent's" in project("fork", "first", "--at", 8, "--root", "moved").stderr
    shutil.copy("toys.py", "other.py")
    assert "recorded code" in project.refuses(
        "train", "-m", "task/name=other.py:Toy", "--code-of", f"moved/{first['id']}"
    )
    project("rm", second["id"], "--yes", "--root", "moved")
    assert "are gone" in project("show", third["id"], "--root", "moved").stdout
