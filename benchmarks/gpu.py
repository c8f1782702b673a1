"""Check the GPU path on a GPU, and time ResNet-18 CenterNet at 512 px beside a hand-tuned loop and Lightning.

It needs the `dev` and `bench` extras, and neither MLflow nor a download. It exits 1 if a check fails. `--rehearse` runs
the script itself on the CPU, at toy sizes, and says nothing about a GPU.
"""

import argparse
import itertools
import os
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import by_hand
import peers
import torch
from timing import interleaved, machine, report, run

import runner
from runner.engine.devices import Placement, choose_placement
from runner.engine.step import TrainStep
from runner.engine.tensors import to_device
from runner.tasks.centernet.task import CenterNet

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT / "tests/support"))
import checks  # noqa: E402
import drawn_sets  # noqa: E402

QUICKSTART = CHECKOUT / "configs/quickstart.ini"
SHORT = ["train/steps=60", "schedule/warmup=10 steps", "eval/every=20 steps"]
TOY = ["task/name=toys.py:Toy", "task/norm=true", "train/steps=30", "eval/every=off", "train/batch_size=8"]
NCCL = """
import torch, torch.distributed as dist
dist.init_process_group("nccl", init_method="file://{}", rank=0, world_size=1)
value = torch.ones(1, device="cuda")
dist.all_reduce(value)
assert value.item() == 1
dist.destroy_process_group()
"""


def train(*modify, files=(), root=None, **options):
    settings = ["tracking/mlflow=off", "system/processes=1", "log/scalars=1 step", *modify]
    return runner.train(
        *files, modify=settings, root=root or tempfile.mkdtemp(dir="."), quiet=True, **options
    ).to_json()


def assert_learns(done):
    losses = list(checks.curve(done, "train/loss").values())
    assert done["status"] == "finished"
    assert sum(losses[-10:]) < sum(losses[:10]), "the loss did not fall"


def every_task_trains(options):
    """Each waits for the GPU once in a step, except torchvision's, whose own code waits more often."""
    discs, faces = drawn_sets.discs(Path("discs")), Path("faces")
    for split in ("train", "val"):
        drawn_sets.faces(faces, split)
    shapes, small = ["data/root=generated:shapes", "data/size=128"], [*drawn_sets.QUICK, "train/drop_last=true"]
    tasks = {
        "centernet": [*shapes, "train/ema=0.9"],
        "yolo2": [*shapes, "train/batch_size=4"],
        "torchvision": [*shapes, "model/name=retinanet", "model/backbone=small", "train/batch_size=4"],
        "classify": [f"data/root={discs}", *small],
        "siamese": [f"data/root={discs}", *small],
        "keypoints": [f"data/root={faces}", *small],
    }
    step = TrainStep.__call__

    def counting_waits(*arguments):
        if options.rehearse:
            return step(*arguments)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                return step(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
                waits.append(sum("synchronizing CUDA operation" in str(warning.message) for warning in caught))

    for name, settings in tasks.items():
        waits = []
        with patch.object(TrainStep, "__call__", counting_waits):
            done = train(f"task/name={name}", *settings, "train/steps=40", "eval/every=off", "eval/limit=8")
        assert_learns(done)
        most = max(waits[1:], default=0)  # the first step also creates the optimizer's state
        assert options.rehearse or name == "torchvision" or most == 1, f"{name} waits {most} times in a step"
        assert checks.load(done["checkpoint"])["optimizer"]["param_groups"][0]["fused"]
        print(f"  {name} trained in {checks.record(done)['precision']}")
    has_bf16 = not options.rehearse and torch.cuda.get_device_capability() >= (8, 0)
    assert checks.record(done)["precision"] == ("bf16" if has_bf16 else "fp32")


def convolutions_are_channels_last(options):
    layouts, forward = set(), CenterNet.forward

    def watched(task, batch):
        weights = [weight for weight in task.parameters() if weight.ndim == 4]
        layouts.add(all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights))
        assert batch["images"].dtype == torch.uint8
        return forward(task, batch)

    chosen = "system/channels_last=true" if options.rehearse else "train/precision=fp16"
    with patch.object(CenterNet, "forward", watched):
        assert_learns(train(*SHORT, chosen, files=[QUICKSTART]))
    assert layouts == {True}


def a_deterministic_resume_is_exact(options):
    settings = [*SHORT, "system/deterministic=true", "train/ema=0.9"]
    train(*settings, files=[QUICKSTART], root="resumed", until="27 steps")
    checks.assert_same_run(train(*settings, files=[QUICKSTART], root="resumed"), train(*settings, files=[QUICKSTART]))


def the_dump_is_of_the_first_bad_step(options):
    settings = [*TOY, "system/deterministic=true"]
    with patch.dict(os.environ, TOY_FAULT="forward:15:nan"), suppress(runner.RunFailedError):
        train(*settings, root="diverged")
    dump = checks.load(next(Path("diverged").glob("*/dump.pt")))
    assert dump["step"] == 15
    checks.assert_identical(dump["model"], checks.weights(train(*settings, until="15 steps")))


def ranks_train_together(options):
    if options.rehearse or torch.cuda.device_count() > 1:
        assert_learns(train(*SHORT, "system/processes=2", files=[QUICKSTART]))
    else:
        run(sys.executable, "-c", NCCL.format(Path("meeting").resolve()), env=os.environ | {"NCCL_SOCKET_IFNAME": "lo"})
        print("  With one GPU, this shows only that NCCL starts and reduces.")


def it_compiles(options):
    assert_learns(train(*SHORT, "eval/every=off", "log/images=off", "system/compile=true", files=[QUICKSTART]))


def it_keeps_up_with_a_hand_tuned_loop(options):
    size, batch, warm, steps = (64, 4, 3, 12) if options.rehearse else (512, 32, 40, 240)
    modify = [
        "task/name=centernet",
        "data/root=generated:shapes",
        f"data/size={size}",
        "model/backbone=resnet18.a1_in1k",
    ]
    modify += [
        f"train/batch_size={batch}",
        f"train/steps={steps}",
        "train/drop_last=true",
        "eval/every=off",
        "log/scalars=10 steps",
    ]
    config, _ = by_hand.build((), modify)
    placement = choose_placement(config.system, "auto", processes=1)
    device, half, forward = placement.device(0), placement.precision == "bf16", CenterNet.forward

    def timed(contender):
        def once():
            calls, moments = itertools.count(1), []

            def clocked(task, batch):
                if next(calls) in (warm, steps):
                    torch.get_device_module(device).synchronize()
                    moments.append(time.perf_counter())
                return forward(task, batch)

            with patch.object(CenterNet, "forward", clocked):
                contender()
            return batch * (steps - warm) / (moments[1] - moments[0])

        return once

    def parts():
        torch.backends.cudnn.benchmark = True
        task = by_hand.build((), modify)[1].to(device, memory_format=torch.channels_last)
        samples = task.dataset("train")
        endless = torch.utils.data.RandomSampler(samples, num_samples=batch * steps)  # no pause between epochs
        loader = torch.utils.data.DataLoader(
            samples,
            batch,
            sampler=endless,
            collate_fn=lambda some: task.collate(some, 0),
            num_workers=placement.workers,
            pin_memory=not options.rehearse,
        )
        return task, by_hand.loss_of, loader, torch.optim.AdamW(task.parameters(), fused=True)

    def hand_tuned():
        task, loss_of, loader, optimizer = parts()
        for found in loader:
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=half):
                loss = loss_of(task, to_device(found | {"originals": None}, device))
            loss.backward()
            optimizer.step()

    precision = "bf16-mixed" if half else "32-true"
    contenders = {
        "hand-tuned": hand_tuned,
        "runner": lambda: train(*modify, "eval/limit=8"),
        "Lightning": lambda: peers.lightning(*parts(), steps, accelerator=device.type, precision=precision),
    }
    found = interleaved({name: timed(contender) for name, contender in contenders.items()}, options.rounds)
    speeds = report(f"ResNet-18 CenterNet at {size} px, batch {batch}, {placement.workers} workers", found, "images/s")
    assert options.rehearse or speeds["runner"] >= 0.97 * speeds["hand-tuned"], "below 0.97 of the hand-tuned loop"
    assert options.rehearse or speeds["runner"] > speeds["Lightning"], "behind Lightning"


CHECKS = [
    every_task_trains,
    convolutions_are_channels_last,
    a_deterministic_resume_is_exact,
    the_dump_is_of_the_first_bad_step,
    ranks_train_together,
    it_compiles,
    it_keeps_up_with_a_hand_tuned_loop,
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the checks whose names hold one of these")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # it is read once, before the first check's first step
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"], Placement.fuses_optimizers = "", True
    elif not torch.cuda.is_available():
        sys.exit("torch sees no GPU. --rehearse tries the script on the CPU.")
    print(
        f"{'A rehearsal' if options.rehearse else torch.cuda.get_device_name()}; torch {torch.__version__}; {machine()}"
    )
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        shutil.copy(CHECKOUT / "tests/support/toys.py", ".")
        for check in (check for check in CHECKS if any(word in check.__name__ for word in options.words or [""])):
            try:
                check(options)
                print(f"ok      {check.__name__}", flush=True)
            except Exception:
                failed += 1
                print(f"{traceback.format_exc()}FAILED  {check.__name__}", flush=True)
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
