"""Steps that fail: the dump, replay and skipping."""

from pathlib import Path

import pytest
import torch
from checks import assert_identical, assert_same_run, curve, load, only_run, weights
from toys import points

from runner.engine.nonfinite import BufferBackup

NORM = ["task/norm=true", "task/dropout=0.2", "save/every=1 step"]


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


@pytest.mark.slow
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


def test_buffers_of_every_kind_are_put_back():
    module = torch.nn.BatchNorm1d(3)
    kinds = {"turned": torch.rand(2, 3).T, "constant": torch.ones(1).expand(2, 2), "graph": torch.eye(3).to_sparse()}
    for name, buffer in (kinds | {"replaced": torch.arange(3), "empty": torch.zeros(0, 2), "absent": None}).items():
        module.register_buffer(name, buffer)
    backup = BufferBackup(module)
    for restores in False, True:  # the first step is a good one
        before = {name: buffer.clone() for name, buffer in module.named_buffers()}
        backup.save()
        module(torch.rand(4, 3))
        module.turned.add_(1)
        module.graph.mul_(2)
        module.replaced, module.absent = module.replaced + 1, torch.ones(1) if restores else None
    backup.restore()
    assert_identical(dict(module.named_buffers()), before)
