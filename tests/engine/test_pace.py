"""What makes training cheap changes nothing: strides, writing in the background, and leaving seeding out."""

import itertools
import json
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import killer
import numpy as np
import pytest
import torch
from checks import assert_identical, assert_same_run, curve, load, weights
from torch.utils._python_dispatch import TorchDispatchMode

import runner
from runner.engine import seeding, strides
from runner.engine.checkpoint import checkpointer, writer
from runner.engine.devices import Placement
from runner.engine.loading.datasets import Split
from runner.engine.loading.loader import Fetcher
from runner.engine.loading.sampler import BatchIndices
from runner.launch import preflight
from runner.system import machine

LIVELY = [
    "task/norm=true",
    "task/dropout=0.2",
    "data/noise=0.1",
    "train/steps=30",
    "eval/every=13 steps",
    "train/clip=1",
]


@pytest.fixture
def as_on_a_gpu(project, monkeypatch):
    """Trains the careful way and in strides, both with a GPU's fused optimizers. Returns the runs and the strides."""
    monkeypatch.setattr(Placement, "runs_ahead", True)
    lengths, read = [], strides.read
    monkeypatch.setattr(strides, "read", lambda steps, group: lengths.append(len(steps)) or read(steps, group))

    def both(*modifications, **options):
        runs = []
        for most in (1, 10):
            monkeypatch.setattr(strides, "MOST_STEPS", most)
            monkeypatch.setattr(strides, "MOST_SECONDS", 1e6)
            project("train", "-m", *LIVELY, *modifications, "--root", most, **options)
            runs += project.json("ls", "--root", most)
        return *runs, lengths

    return both


@pytest.mark.parametrize(
    "settings",
    [
        ["train/ema=0.9", "schedule/name=cosine", "loss/size=0 -> 1"],
        ["optim/name=sgd", "optim/momentum=0.9", "optim.body/lr=0.01", "train/accumulate=3", "train/swa=50%"],
        ["callbacks/tally=toys.py:Tally", "log/histograms=17 steps"],
    ],
)
def test_strides_change_nothing(as_on_a_gpu, settings):
    careful, ahead, lengths = as_on_a_gpu(*settings)
    assert_same_run(ahead, careful)
    assert load(ahead["checkpoint"])["callbacks"] == load(careful["checkpoint"])["callbacks"]
    assert sum(lengths) >= 24


def test_an_optimizer_that_cannot_be_halted_takes_no_strides(as_on_a_gpu):
    assert as_on_a_gpu("optim/name=rmsprop")[2] == []


@pytest.mark.parametrize("fault", ["forward:5:nan", "forward:5:nangrad", "forward:5:infloss", "forward:5:raise"])
def test_a_step_that_fails_within_a_stride_leaves_the_same_dump(as_on_a_gpu, fault):
    careful, ahead, _ = as_on_a_gpu("train/ema=0.9", code=1, TOY_FAULT=fault)
    ours, expected = (load(Path(run["dir"], "dump.pt")) for run in (ahead, careful))
    assert_identical(ours["model"], expected["model"])
    assert_identical(
        ours["pieces"][0] | {"batch": ours["pieces"][0]["batch"][0]},
        expected["pieces"][0] | {"batch": expected["pieces"][0]["batch"][0]},
    )
    assert (ours["step"], ours["progress"], ours["error"]) == (5, expected["progress"], expected["error"])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_steps_that_are_skipped_within_strides_change_nothing(as_on_a_gpu, monkeypatch, precision):
    monkeypatch.setattr(preflight, "choose_placement", lambda *_: Placement("cpu", 1, 0, precision))
    careful, ahead, lengths = as_on_a_gpu(
        "train/nonfinite=skip", "train/ema=0.9", "loss/class=30", TOY_FAULT="forward:0,6,7,12,20:nan"
    )
    ours, expected = load(ahead["checkpoint"]), load(careful["checkpoint"])
    for part in ("model", "averaged"):
        assert_identical(ours[part], expected[part])
    assert_identical(ours["optimizer"]["state"], expected["optimizer"]["state"])
    assert [ours[key] for key in ("scaler", "skipped", "averaged_count")] == [
        expected[key] for key in ("scaler", "skipped", "averaged_count")
    ]
    assert (curve(ahead, "train/loss"), ours["skipped"][0]) == (curve(careful, "train/loss"), 5)
    assert max(lengths) == 10


def test_every_rank_holds_back_for_one_ranks_loss(project):
    settings = [*LIVELY, "system/processes=2", "train/nonfinite=skip"]
    careful, ahead = (
        project.train(*settings, flags=["--root", most], TOY_STRIDE=most, TOY_FAULT="forward:5:infloss:1")
        for most in ("1", "10")
    )
    assert_same_run(ahead, careful)
    assert curve(ahead, "train/skipped")[30] == 1


def test_a_step_within_a_stride_reads_nothing_from_the_device(as_on_a_gpu, monkeypatch):
    seen, step = [], strides.Strider._step

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            seen.append(operation.__name__.partition(".")[0])
            return operation(*arguments, **keywords or {})

    def watched(*arguments):
        with Watch():
            return step(*arguments)

    monkeypatch.setattr(strides.Strider, "_step", watched)
    as_on_a_gpu("train/ema=0.9")
    assert "_fused_adamw_" in seen
    assert not {"_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal"} & set(seen)


def test_a_run_moves_between_fused_and_plain_optimizers(project, monkeypatch):
    expected = project.train(flags=["--root", "plain"])
    for fused, until in ((False, 4), (True, 8), (False, 12)):
        monkeypatch.setattr(Placement, "runs_ahead", fused)
        run = project.train(flags=["--until", f"{until} steps"])
        assert bool(load(run["checkpoint"])["optimizer"]["param_groups"][0]["fused"]) == fused
    torch.testing.assert_close(weights(run), weights(expected))


def test_training_goes_on_while_a_checkpoint_is_written(project, monkeypatch):
    expected = project.train(*LIVELY, "save/every=5 steps", "save/keep=9", flags=["--root", "at once"])
    monkeypatch.setattr("runner.engine.checkpoint.writer.LEAST_BYTES", 0)
    save, further, take = checkpointer.save_checkpoint, threading.Event(), strides.Strider.take

    def slow(path, state):
        assert path.name != "step-00000005.pt" or further.wait(60), "training waited for the write"
        save(path, state)

    monkeypatch.setattr(checkpointer, "save_checkpoint", slow)
    monkeypatch.setattr(strides.Strider, "take", lambda *given: (given[2] == 9 and further.set()) or take(*given))
    run = project.train(*LIVELY, "save/every=5 steps", "save/keep=9")
    assert_same_run(run, expected)
    ours, theirs = (load(Path(found["dir"], "checkpoints/step-00000005.pt")) for found in (run, expected))
    assert_identical(ours["model"], theirs["model"])
    assert_identical(ours["optimizer"]["state"], theirs["optimizer"]["state"])


def test_kills_and_a_full_disk_lose_nothing_of_a_large_checkpoint(project):
    settings, large = (
        ["task/norm=true", "data/noise=0.1", "save/keep=1", "eval/metric=hump"],
        {"TOY_BALLAST": str(writer.LEAST_BYTES)},
    )
    expected = project.train(*settings, flags=["--root", "unbroken"], **large)
    code, errors = killer.run(project.path, ["train", "-m", *settings], environment=large, max_file_bytes=1_000_000)
    assert (code, "Cannot write" in errors, project.json("ls")[0]["status"]) == (1, True, "failed")
    for number in itertools.count(12, 2):
        shutil.rmtree(project.root)
        code, errors = killer.run(project.path, ["train", "-m", *settings], environment=large, kill_at_sync=number)
        if code == 0:
            break
        assert code == -signal.SIGKILL, errors
        assert_same_run(project.train(*settings, **large), expected)
    assert number > 25


DRAWS = {
    "never": lambda index: index,
    "python, late": lambda index: random.random() if index == 9 else 0,
    "numpy, late": lambda index: np.random.randn() if index == 9 else 0,
    "torch, late": lambda index: torch.rand(()).item() if index == 9 else 0,
    "from the seed": lambda index: np.random.default_rng(torch.initial_seed()).random(),
    "and puts back": lambda index: forked(),
    "torch puts back, late": lambda index: forked() if index == 9 else 0,
    "numpy puts back, late": lambda index: restored(np.random, "get_state", "set_state") if index == 9 else 0,
    "python puts back, late": lambda index: restored(random, "getstate", "setstate") if index == 9 else 0,
    "from the seed, late": lambda index: seed_now() if index == 9 else 0,
}


def seed_now():
    return torch.initial_seed()


def restored(library, get, put):
    state, value = getattr(library, get)(), library.random()
    getattr(library, put)(state)
    return value


def forked():
    with torch.random.fork_rng([]):
        return torch.rand(()).item()


@pytest.mark.parametrize("draw", DRAWS)
def test_a_sample_is_the_same_whether_or_not_seeding_was_left_out_before(draw):
    loads = []
    samples = type("Samples", (), {"__getitem__": lambda self, index: loads.append(index) or DRAWS[draw](index)})()
    fetcher = Fetcher(Split("train", samples, 16, []), lambda found, step: found, 7)
    batches = [
        fetcher.fetch(BatchIndices(step, 0, [(list(range(4 * step, 4 * step + 4)), 1)]))[0].batch for step in range(4)
    ]
    expected = [seeding.seed_host(7, "train", 0, index) or DRAWS[draw](index) for index in range(16)]
    assert [value for batch in batches for value in batch] == expected
    assert len(loads) == (20 if "late" in draw else 16)


@pytest.mark.parametrize(("slow", "limit"), [("TOY_SAMPLE_SECONDS", "Data"), ("TOY_STEP_SECONDS", "Compute")])
def test_profile_names_the_limit_and_changes_nothing(project, slow, limit):
    result = project("train", "--profile", "--json", **{slow: "0.05" if limit == "Compute" else "0.01"})
    run = json.loads(result.stdout)
    assert f"{limit} is the limit" in result.stderr
    events = json.loads(Path(run["dir"], "artifacts/profile/trace.json").read_text())["traceEvents"]
    assert any(event.get("name") == "aten::addmm" for event in events)
    assert_same_run(run, project.train(flags=["--root", "plain"]))


def test_compile_keeps_the_names_and_is_not_repeated_at_each_step(project):
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph):
        run = project.train("system/compile=true", "train/steps=30")
    assert 1 <= len(graphs) <= 10
    assert_identical(weights(run), weights(project.train("train/steps=30", flags=["--root", "plain"])))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": "1000"}),
        (
            "3:cpu,cpuacct:/job\n2:memory:/job",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "1000",
            },
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    assert (machine.usable_cores(), machine.usable_memory()) == (3, 1000)


def test_a_tensor_dataset_is_batched_at_once_like_any_other():
    samples = torch.utils.data.TensorDataset(torch.randn(9, 3), torch.arange(9))
    (piece,) = Fetcher(Split("train", samples, 9, []), runner.Task().collate, 0).fetch(
        BatchIndices(0, 0, [([7, 2, 4], 1)])
    )
    torch.testing.assert_close(
        piece.batch, torch.utils.data.default_collate([samples[i] for i in (7, 2, 4)]), rtol=0, atol=0
    )
