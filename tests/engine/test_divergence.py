"""Steps that fail: the dump, replay and skipping."""

from pathlib import Path

import pytest
import torch
from checks import assert_identical, assert_same_run, curve, load, weights
from toys import points

NORM = ["task/norm=true", "task/dropout=0.2", "save/every=1 step"]


def only_run(project):
    (run,) = project.json("ls")
    return run


def assert_all_finite(run):
    for path in [*Path(run["dir"]).glob("checkpoints/*"), run["best"]["path"]]:
        assert all(value.isfinite().all() for value in load(path)["model"].values())


@pytest.mark.parametrize(("fault", "says"), [("nan", "the loss is nan"), ("nangrad", "gradient's norm is nan")])
def test_a_non_finite_step_fails_the_run_and_is_dumped(project, fault, says):
    message = project("train", "-m", *NORM, code=1, TOY_FAULT=f"forward:5:{fault}").stderr
    run = only_run(project)
    assert all(part in message for part in (says, "step 6", f"runner replay {run['id']}"))
    assert "Traceback" not in message
    assert (run["status"], run["step"]) == ("failed", 5)
    assert_all_finite(run)
    dump = load(Path(run["dir"], "dump.pt"))
    assert_identical(dump["model"], weights(run))  # BatchNorm's statistics too
    (piece,) = dump["pieces"]
    assert torch.equal(piece["batch"][0], points("train", 50)[0][piece["indices"]])
    assert dump["lr"] == 0.05
    assert {"class", "size", "loss"} <= dump["terms"].keys()


def test_replay_names_the_first_module(project):
    project("train", code=1, TOY_FAULT="forward:5:nan")
    run = only_run(project)
    found = project.json("replay", run["id"], TOY_FAULT="forward:5:nan")
    assert (found["step"], found["kind"], found["module"]) == (6, "output", "backbone.0")
    found = project.json("replay", run["id"], TOY_FAULT="forward:5:nangrad")
    assert (found["kind"], found["module"], found["operation"]) == (
        "gradient",
        "(the task's own forward)",
        "SqrtBackward0",
    )
    assert "finite this time" in project("replay", run["id"]).stdout
    assert "no dump" in project.refuses("replay", project.train("train/seed=1")["id"])


def test_replay_repeats_the_steps_randomness_with_a_batch_of_any_class(project):
    Path("roots.py").write_text(
        "import types, torch, runner\nfrom torch import nn\n"
        "class Root(torch.nn.Module):\n"
        "    def forward(self, x): return x.abs().sqrt()\n"
        "class Roots(runner.Task):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.net = nn.Sequential(nn.Linear(1, 1), nn.Dropout(0.01), Root(), nn.Tanh())\n"
        "    def dataset(self, split): return range(16)\n"
        "    def collate(self, samples, step): return types.SimpleNamespace(x=torch.rand(len(samples), 1))\n"
        "    def forward(self, batch): return {'size': self.net(batch.x).mean()}\n"
    )
    project("train", "-m", "task/name=roots.py:Roots", "train/steps=500", code=1)
    run = only_run(project)
    found = project.json("replay", run["id"])
    assert (found["kind"], found["module"]) == ("gradient", "net.2")
    assert found["terms"]["size"] == load(Path(run["dir"], "dump.pt"))["terms"]["size"]


def test_one_ranks_nan_fails_them_all_and_is_replayed(project):
    message = project("train", "-m", "system/processes=2", code=1, TOY_FAULT="forward:5:nan:1").stderr
    assert message.count("diverged in step 6") == 1
    run = only_run(project)
    assert [piece["rank"] for piece in load(Path(run["dir"], "dump.pt"))["pieces"]] == [0, 1]
    assert project.json("replay", run["id"], TOY_FAULT="forward:5:nan")["module"] == "backbone.0"


def test_weights_that_overflow_are_never_saved(project):
    Path("reckless.py").write_text(
        "import torch\n"
        "class Reckless(torch.optim.SGD):\n"
        "    def step(self):\n"
        "        self.param_groups[0]['params'][0].data.fill_(float('inf'))\n"
    )
    message = project("train", "-m", "optim/name=reckless.py:Reckless", "save/every=1 step", code=1).stderr
    assert "backbone.0.weight" in message
    assert not list(project.root.glob("*/checkpoints/*"))


def test_an_exception_keeps_its_traceback_and_dumps_the_batch(project):
    message = project("train", code=1, TOY_FAULT="forward:5:raise").stderr
    run = only_run(project)
    assert all(part in message for part in ("Traceback", 'toys.py", line', "the toy broke", "runner replay"))
    assert message.count("Traceback") == 1
    assert "the toy broke" in Path(run["dir"], "train.log").read_text()
    assert len(load(Path(run["dir"], "dump.pt"))["pieces"][0]["indices"]) == 8
    assert "the toy broke" in project("replay", run["id"], code=1, TOY_FAULT="forward:5:raise").stderr
    assert (project.train()["status"], only_run(project)["error"]) == ("finished", None)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_fails_to_load_is_named(project, workers):
    message = project("train", "-m", f"system/workers={workers}", code=1, TOY_FAULT="sample:33:raise").stderr
    assert "Sample 33 of the train split" in message
    assert "the toy broke" in message


def test_skipped_steps_change_nothing_and_are_counted(project):
    settings, fault = [*NORM, "train/nonfinite=skip", "save/keep=20"], {"TOY_FAULT": "forward:2,3,9:nan"}
    run = project.train(*settings, **fault)
    saved = {step: load(Path(run["dir"], f"checkpoints/step-{step:08d}.pt")) for step in (2, 4)}
    assert_identical(saved[4]["model"], saved[2]["model"])
    torch.testing.assert_close(saved[4]["optimizer"]["state"], saved[2]["optimizer"]["state"], rtol=0, atol=0)
    assert (curve(run, "train/skipped")[12], set(range(1, 13)) - set(curve(run, "train/loss"))) == (3, {3, 4, 10})
    assert_all_finite(run)
    project.train(*settings, flags=["--root", "other", "--until", "3 steps"], **fault)
    assert_same_run(project.train(*settings, flags=["--root", "other"], **fault), run)


def test_skipping_gives_up(project):
    settings = ["train/nonfinite=skip", "train/nonfinite_limit=3"]
    assert "3 steps in a row" in project("train", "-m", *settings, code=1, TOY_FAULT="forward:1,2,4,5,6:nan").stderr
    assert load(Path(only_run(project)["dir"], "dump.pt"))["step"] == 6
