"""Averages, ramps, groups, monitors, callbacks, lr-find and extract."""

import signal
from pathlib import Path

import killer
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import assert_identical, assert_same_run, calls, curve, load, only_run, traced, weights
from torch.optim import swa_utils
from toys import points

import runner
from runner.config.layers import read_layers
from runner.config.ramps import parse_weight
from runner.engine.distributed.group import synchronise_batchnorm
from runner.engine.loading.sampler import training_indices
from runner.engine.resolve import resolve_config
from runner.engine.timeline import Timeline

EACH_STEP = ["task/norm=true", "save/every=1 step", "save/keep=99", "eval/metric=hump"]
EVERYTHING = [
    *["data/noise=0.3", "task/dropout=0.2", "task/norm=true", "train/accumulate=2", "train/precision=bf16"],
    *["loss/size=0.1 -> 9 exponential", "optim/no_decay=true", "optim.body/name=sgd", "optim.body/momentum=0.9"],
    *["callbacks/tally=toys.py:Tally", "log/parameters=head.bias", "eval/metric=loss"],
]


def fresh(*settings):
    return resolve_config(read_layers(["config.ini"], settings)).build({})


def averaged_by_torch(run, steps, **options):
    task = fresh("task/norm=true")
    average = swa_utils.AveragedModel(task, **options)
    for step in steps:
        task.load_state_dict(load(Path(run["dir"], f"checkpoints/step-{step:08d}.pt"))["model"])
        average.update_parameters(task)
    return average.module


def without_counters(state):
    return {name: value for name, value in state.items() if value.is_floating_point()}


def test_ema_equals_torchs_and_is_what_is_scored_and_kept(project):
    run = project.train(*EACH_STEP, "train/ema=0.8")
    assert_identical(weights(run), weights(project.train(*EACH_STEP)))
    expected = averaged_by_torch(run, range(1, 9), multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8), use_buffers=True)
    torch.testing.assert_close(
        without_counters(load(run["best"]["path"])["model"]), without_counters(expected.state_dict())
    )
    for at, step in (("best", 8), ("last", 12)):
        assert project.json("eval", run["id"], "--at", at)["metrics"]["accuracy"] == curve(run, "val/accuracy")[step]


@pytest.mark.slow
@pytest.mark.parametrize("val", [21, 0])
def test_swa_equals_torchs_with_its_batchnorm_update(project, val):
    settings = [*EACH_STEP, "train/swa=4 steps", "train/swa_every=3 steps", f"data/val={val}"]
    run = project.train(*settings)
    assert_identical(weights(run), weights(project.train(*EACH_STEP, TOY_TRACE="trace", flags=["--root", "plain"])))
    expected, x = averaged_by_torch(run, [7, 10, 12]), points("train", 50)[0]
    first_epoch = [indices[:8] for indices in traced("trace")[:7]]
    swa_utils.update_bn([x[indices] for indices in first_epoch], expected.backbone)
    torch.testing.assert_close(runner.load(run["id"], at="last").state_dict(), expected.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ramp", "expected"),
    [
        ("0 -> 11", list(range(12))),
        ("2 from 1 epoch", [0] * 7 + [2] * 5),
        ("1->8 Exponential from 25% to 6 steps", [1, 1, 1, 1, 2, 4] + [8] * 6),
        ("4 -> 0 to 4 steps", [4, 3, 2, 1] + [0] * 8),
    ],
)
def test_ramps(project, ramp, expected):
    run = project.train(f"loss/size={ramp}")
    assert list(curve(run, "train/weight/size").values()) == pytest.approx(expected)
    loss, first, second = (np.array(list(curve(run, f"train/{name}").values())) for name in ("loss", "class", "size"))
    assert loss == pytest.approx(first + expected * second)
    assert parse_weight(run["config"]["loss"]["size"]) == parse_weight(ramp)


def test_groups_equal_hand_built_optimizers(project):
    settings = ["task/norm=true", "optim/weight_decay=0.3", "optim/no_decay=true", "schedule/name=linear"]
    settings += ["optim.body/lr=0.01", "optim.last/match=head.bias", "optim.last/name=sgd", "optim.last/momentum=0.5"]
    run = project.train(*settings, TOY_TRACE="trace")
    task, (x, y) = fresh(*settings), points("train", 50)
    linear, norm = task.backbone[:2]
    spared = {"params": [linear.bias, norm.weight, norm.bias], "weight_decay": 0, "lr": 0.01}
    groups = [{"params": [task.head.weight]}, {"params": [linear.weight], "lr": 0.01}, spared]
    optimizers = [torch.optim.AdamW(groups, 0.05, weight_decay=0.3), torch.optim.SGD([task.head.bias], 0.05, 0.5)]
    schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 12) for optimizer in optimizers]
    for indices in traced("trace"):
        task.zero_grad()
        logits = task.head(task.backbone(x[indices]))
        (F.cross_entropy(logits, y[indices]) + logits.square().mean() * 0.01).backward()
        for stepping in (*optimizers, *schedulers):
            stepping.step()
    assert_identical(weights(run), task.state_dict())
    assert (curve(run, "train/lr")[7], curve(run, "train/lr/body")[7]) == (0.025, 0.005)
    assert project.json("resume", run["id"])["id"] == run["id"]
    assert "in both" in project.refuses("train", "-m", "optim.body/lr=1", "optim.all/match=.*")
    assert "no weight to train" in project.refuses("train", "-m", "optim.body/lr=1", "train/freeze=backbone")
    assert "only one average" in project.refuses("train", "-m", "train/ema=0.9", "train/swa=50%")


@pytest.mark.slow
@pytest.mark.long
def test_a_loss_with_parameters_is_trained_alike_on_two_processes_with_one_exchange_a_step(project):
    source = Path("toys.py").read_text().replace("size * 0.01", "size * self.scale.exp() - self.scale")
    source = source.replace(
        "        self.data = data\n", "        self.data = data\n        self.scale = nn.Parameter(torch.zeros(()))\n"
    )
    counting = "\n\nclass Counting(Toy):\n    def forward(self, batch):\n"
    counting += "        ddp = nn.parallel.DistributedDataParallel._active_ddp_module\n"
    counting += "        self.log('exchanges', float(ddp is None or ddp.require_backward_grad_sync))\n"
    Path("toys.py").write_text(source + counting + "        return super().forward(batch)\n")
    settings = ["task/name=toys.py:Counting", "train/ema=0.5", "optim.body/lr=0.01", "train/steps=6"]
    one, two = project.train(*settings), project.train(*settings, "system/processes=2", "train/accumulate=4")
    assert weights(one)["scale"] > 0.1
    torch.testing.assert_close(load(two["checkpoint"])["averaged"], load(one["checkpoint"])["averaged"])
    assert set(curve(two, "train/exchanges").values()) == {1 / 4}


def test_synchronised_batchnorm_gets_as_many_micro_batches_on_every_rank(project):
    train = resolve_config(read_layers(["config.ini"], ["train/accumulate=2"])).config.train
    task = torch.nn.SyncBatchNorm.convert_sync_batchnorm(fresh("task/norm=true"))
    short = [next(training_indices(Timeline.of(train, 11), 1, task, rank, 2)).micro_batches for rank in (0, 1)]
    assert [[weight for _, weight in parts] for parts in short] == [[1 / 3, 1 / 3], [1 / 3, 0]]


def test_synchronising_batchnorm_keeps_what_a_layer_computes():
    from timm.layers import BatchNormAct2d

    class Doubling(torch.nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    net = torch.nn.Sequential(torch.nn.BatchNorm2d(2), torch.nn.Sequential(BatchNormAct2d(2)), Doubling(2)).eval()
    x = torch.randn(3, 2, 4, 4)
    before, names = net(x), list(net.state_dict())
    synchronise_batchnorm(net, None)
    assert [isinstance(layer, torch.nn.SyncBatchNorm) for layer in (net[0], net[1][0], net[2])] == [True, True, False]
    assert torch.equal(net(x), before)
    assert list(net.state_dict()) == names


@pytest.mark.slow
@pytest.mark.parametrize("average", ["train/ema=0.7", "train/swa=25%"])
@pytest.mark.long
def test_every_method_survives_a_kill(project, average):
    settings = [*EVERYTHING, average, "train/swa_every=2 steps", "save/every=3 steps"]
    unbroken = project.train(*settings, flags=["--root", "unbroken"])
    for _ in range(3):
        assert killer.run(project.path, ["train", "-m", *settings], kill_at_sync=19)[0] == -signal.SIGKILL
    assert only_run(project)["step"] >= 6
    run = project.train(*settings, "system/workers=1")
    assert_same_run(run, unbroken)
    assert_identical(load(run["checkpoint"])["averaged"], load(unbroken["checkpoint"])["averaged"])
    assert calls(run) == calls(unbroken)


@pytest.mark.slow
@pytest.mark.long
def test_every_method_resumes_on_two_processes(project):
    settings = [*EVERYTHING, "train/swa=25%", "train/swa_every=2 steps", "system/processes=2"]
    unbroken = project.train(*settings, flags=["--root", "unbroken"])
    assert "SIGKILL" in project("train", "-m", *settings, code=1, TOY_FAULT="predict:12:SIGKILL:1").stderr
    run = project.train(*settings)
    assert_same_run(run, unbroken)
    assert calls(run) == calls(unbroken)
