"""The runner's training equals what one would write by hand."""

import functools
import math
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checks import assert_identical, curve, load, record, traced, weights
from torch import nn
from torch.optim import lr_scheduler
from toys import points

import runner
from runner.config.layers import read_layers
from runner.engine.devices import Placement
from runner.engine.distributed.group import SINGLE_PROCESS
from runner.engine.loading.loader import MicroBatch
from runner.engine.optim.optimizers import TORCH_OPTIMIZERS
from runner.engine.resolve import resolve_config
from runner.engine.step import TrainStep
from runner.engine.timeline import Timeline


def test_weights_equal_a_hand_written_loop(project):
    settings = ["optim/name=sgd", "optim/momentum=0.9", "optim/weight_decay=0.01", "train/clip=0.3", "task/norm=true"]
    settings += ["schedule/name=cosine", "schedule/warmup=3 steps", "train/epochs=3", "loss/size=5", "loss/class=0.5"]
    first = resolve_config(read_layers(["config.ini"], settings)).build({}).state_dict()
    run = project.train(*settings, TOY_TRACE="trace")
    batches = traced("trace")
    batches[0] = batches[0][8:]  # a spare copy of the task saw the first batch too, to check the terms' names

    model = nn.ModuleDict(
        {"backbone": nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh()), "head": nn.Linear(16, 2)}
    )
    model.load_state_dict(first)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    rate = lr_scheduler.LambdaLR(
        optimizer, lambda s: (s + 1) / 3 if s < 3 else (1 + math.cos(math.pi * (s - 3) / 18)) / 2
    )
    x, y = points("train", 50)
    losses = []
    for indices in batches:
        logits = model["head"](model["backbone"](x[indices]))
        loss = 0.5 * F.cross_entropy(logits, y[indices]) + 5 * (logits.square().mean() * 0.01)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        rate.step()
        losses.append(loss.item())

    assert_identical(weights(run), model.state_dict())
    assert list(curve(run, "train/loss").values()) == losses
    terms = zip(curve(run, "train/class").values(), curve(run, "train/size").values(), strict=True)
    assert [0.5 * a + 5 * b for a, b in terms] == pytest.approx(losses)


def test_each_epoch_takes_every_sample_once_in_a_new_order(project):
    run = project.train("train/epochs=2", TOY_TRACE="trace")
    batches = traced("trace")
    assert run["step"] == 14
    assert [len(batch) for batch in batches] == [8, 8, 8, 8, 8, 8, 2] * 2
    epochs = [[index for batch in half for index in batch] for half in (batches[:7], batches[7:])]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(50))
    assert len({tuple(epochs[0]), tuple(epochs[1]), tuple(range(50))}) == 3
    assert project.train("train/epochs=2", "train/drop_last=true")["step"] == 12


def test_accumulation_equals_the_whole_batch(project):
    whole, micro_batches = project.train("data/noise=0.1"), project.train("data/noise=0.1", "train/accumulate=3")
    torch.testing.assert_close(weights(micro_batches), weights(whole))
    assert curve(micro_batches, "train/loss") == pytest.approx(curve(whole, "train/loss"), rel=1e-5)


@pytest.mark.slow
def test_settings_outside_the_id_never_change_the_weights(project):
    noisy = ["data/noise=0.3", "task/dropout=0.3", "task/norm=true"]
    plain = weights(project.train(*noisy))
    others = ["system/workers=2", "eval/every=1 step", "eval/first=true", "log/images=2 steps", "save/every=off"]
    assert_identical(weights(project.train(*noisy, *others, flags=["-d"])), plain)


@pytest.mark.slow
def test_workers_do_not_change_a_sum_over_a_large_tensor(project, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    toys = Path("toys.py")
    toys.write_text(
        toys.read_text().replace(
            "        if self.noise:", "        x = x + torch.randn(300_001).sum() / 500\n        if self.noise:"
        )
    )
    assert_identical(weights(project.train("system/workers=1")), weights(project.train(flags=["--root", "other"])))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(TORCH_OPTIMIZERS.keys() - {"sparseadam", "muon"}))
def test_torch_optimizers(project, name):
    losses = curve(project.train(f"optim/name={name}", "train/batch_size=50", "train/steps=4"), "train/loss")
    assert losses[4] < losses[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sparseadam", "muon", "torch.optim:RMSprop"])
def test_optimizers_with_needs_of_their_own(project, name):
    Path("table.py").write_text(
        "import runner, torch\n"
        "class Table(runner.Task):\n"
        "    def __init__(self, sparse: bool = False):\n"
        "        super().__init__(); self.rows = torch.nn.Embedding(8, 4, sparse=sparse)\n"
        "    def dataset(self, split): return range(8)\n"
        "    def forward(self, batch): return {'loss': self.rows(batch).square().mean()}\n"
    )
    run = project.train(
        "task/name=table.py:Table", f"optim/name={name}", f"task/sparse={name == 'sparseadam'}", "train/clip=1"
    )
    assert (run["best"]["metric"], run["best"]["mode"], run["best"]["step"]) == ("loss", "min", 12)
    assert run["best"]["value"] < curve(run, "train/loss")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        (["name=constant", "warmup=4 steps"], lambda o: lr_scheduler.LinearLR(o, 0.25, 1, 3)),
        (["name=cosine", "final=0.1"], lambda o: lr_scheduler.CosineAnnealingLR(o, 12, 0.005)),
        (["name=linear"], lambda o: lr_scheduler.LinearLR(o, 1, 0, 12)),
        (["name=step", "every=5 steps", "gamma=0.5"], lambda o: lr_scheduler.StepLR(o, 5, 0.5)),
        (["name=multistep", "milestones=3 steps, 1 epoch"], lambda o: lr_scheduler.MultiStepLR(o, [3, 7])),
        (["name=exponential", "every=1 step", "gamma=0.9"], lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
    ],
)
def test_schedules_equal_torchs(project, settings, reference):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=0.05)
    scheduler, expected = reference(optimizer), []
    for _ in range(12):
        expected.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    run = project.train(*(f"schedule/{setting}" for setting in settings))
    assert list(curve(run, "train/lr").values()) == pytest.approx(expected)


def test_intervals_in_steps_epochs_and_time(project):
    run = project.train(
        "eval/every=1 epoch", "log/scalars=5 steps", "save/every=3 steps", "save/keep=4", "log/images=8 steps"
    )
    assert list(curve(run, "val/accuracy")) == [7, 12]
    assert list(curve(run, "train/loss")) == [5, 10, 12]
    assert [load(path)["step"] for path in sorted(Path(run["dir"]).glob("checkpoints/*"))] == [6, 7, 9, 12]
    assert sorted(path.stem for path in Path(run["dir"]).glob("artifacts/images/weights/*")) == [
        "00000000",
        "00000008",
        "00000012",
    ]
    run = project.train(
        "eval/every=0.01 s", "log/scalars=1 h", "log/images=off", flags=["-d"], TOY_STEP_SECONDS="0.011"
    )
    assert list(curve(run, "val/accuracy")) == list(range(1, 13))
    assert list(curve(run, "train/loss")) == [12]
    assert not Path(run["dir"], "artifacts/images").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "step"), [("max", 8), ("min", 4)])
def test_best_is_replaced_only_by_a_better_score(project, mode, step):
    settings = ["eval/metric=hump", f"eval/mode={mode}", "save/keep=1"]
    then = weights(project.train(*settings, flags=["--until", f"{step} steps"]))
    run = project.train(*settings)
    best = load(run["best"]["path"])
    assert run["best"]["step"] == best["step"] == step  # with min, step 12 only ties
    assert_identical(best["model"], then)
    assert best["config"] == run["config"]
    assert "optimizer" not in best


def test_eval_limit_first_and_patience(project):
    run = project.train(
        "eval/metric=hump", "eval/every=2 steps", "eval/patience=2", "eval/limit=5", "eval/first=true", "train/steps=99"
    )
    assert (run["status"], run["step"], run["best"]["step"]) == ("finished", 12, 8)
    assert curve(run, "val/count") == dict.fromkeys(range(0, 13, 2), 5)


def test_validation_loss_is_the_mean_over_the_split(project):
    run = project.train("eval/metric=loss")
    task = runner.load(run["id"])
    expected = sum(task((*points("val", 21), torch.arange(21))).values()).item()
    assert run["best"]["value"] == pytest.approx(expected)
    assert run["best"]["value"] == min(curve(run, "val/loss").values())


def test_a_task_without_validation_data_keeps_its_last_weights(project):
    run = project.train("data/val=0")
    assert (run["status"], run["best"]) == ("finished", None)
    assert_identical(runner.load(run["id"]).state_dict(), weights(run))


def test_frozen_layers_keep_weights_and_statistics(project):
    settings = ["task/norm=true", r"train/freeze=backbone\.1 head.bias"]
    first = resolve_config(read_layers(["config.ini"], settings)).build({}).state_dict()
    same = {name for name, value in weights(project.train(*settings)).items() if torch.equal(value, first[name])}
    assert same == {name for name in first if name.startswith("backbone.1")} | {"head.bias"}


def test_precision_is_chosen_once(project):
    run = project.train(flags=["--until", "4 steps"])
    assert (run["config"]["train"]["precision"], record(run)["precision"]) == ("auto", "fp32")
    file = Path(run["dir"], "run.json")
    file.write_text(file.read_text().replace('"precision": "fp32"', '"precision": "bf16"'))  # as if begun on a GPU
    resumed = project("train")
    assert "in bf16" in resumed.stderr
    assert curve(run, "train/loss")[12] != curve(project.train(flags=["--root", "other"]), "train/loss")[12]


def test_an_overflow_in_fp16_is_skipped_and_is_no_failure(project):
    resolved = resolve_config(read_layers(["config.ini"]))
    task = resolved.build({})
    train_step = TrainStep(
        task, resolved, Timeline.of(resolved.config.train, 50), Placement("cpu", 1, 0, "fp16"), SINGLE_PROCESS
    )
    train_step.load_state_dict(
        {**train_step.state_dict(), "scaler": train_step.scaler.state_dict() | {"scale": 2.0**24}}
    )
    before = task.head.weight.clone()
    micro_batches = [MicroBatch((*points("train", 8), torch.arange(8)), list(range(8)), 1.0)]
    assert not math.isfinite(train_step(micro_batches, 0)["grad_norm"])
    assert torch.equal(task.head.weight, before)
    assert train_step.state_dict()["scaler"]["scale"] == 2.0**23
    assert math.isfinite([train_step(micro_batches, step) for step in range(1, 12)][-1]["grad_norm"])
    assert not torch.equal(task.head.weight, before)


def test_plain_lines_without_a_terminal(project):
    result = project("train")
    line = next(line for line in result.stderr.splitlines() if line.startswith("step 12/12"))
    assert all(word in line for word in ("loss", "class", "size", "lr 0.05", "samples/s", "data", "compute", "ETA"))
    assert "178 parameters (712 Bytes)" in result.stderr
    assert "\x1b" not in result.output
    assert line in next(project.root.glob("*/train.log")).read_text()


@pytest.mark.slow
def test_a_bar_on_a_terminal(project):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "runner", "train"]
    with subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert all(word in shown.decode() for word in ("━", "100%", "samples/s", "ETA"))


def test_quiet_and_custom_logging_still_write_train_log(project):
    assert project("train", "-q").stderr == ""
    Path("mine.yml").write_text(
        "version: 1\nhandlers: {h: {class: logging.FileHandler, filename: mine.log}}\n"
        "root: {level: WARNING, handlers: [h]}"
    )
    project("train", "-d", "--logging", "mine.yml", "-m", "train/nonfinite=skip", TOY_FAULT="forward:3:nan")
    assert [line.split(",")[0] for line in Path("mine.log").read_text().splitlines()] == ["Skipped step 4"]
    assert ["finished at step 12" in log.read_text() for log in project.root.glob("*/train.log")] == [True, True]
    Path("mine.yml").write_text("handlers: 3")
    assert "mine.yml" in project.refuses("train", "--logging", "mine.yml")
