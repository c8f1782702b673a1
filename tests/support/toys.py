"""Small tasks for the tests and the fault campaign.

TOY_FAULT=`place:step:action[:rank]` makes something go wrong.
Faults come through the environment because they must not change the run's id or its code.
"""

import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import runner


def fault(place, step):
    """Returns the action if it is one that the caller carries out."""
    spec = os.environ.get("TOY_FAULT", "").split(":")
    if spec[0] != place or str(step) not in spec[1].split(",") or spec[3:] not in ([], [os.environ.get("RANK", "0")]):
        return None
    action = spec[2]
    if action == "raise":
        raise ZeroDivisionError("the toy broke")
    if action == "wait":  # until the test has done something, and removes the file
        flag = Path(os.environ["TOY_FLAG"])
        flag.write_text(str(os.getpid()))
        while flag.exists():
            time.sleep(0.01)
    elif action.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[action])
    return action


def points(split, count):
    generator = torch.Generator().manual_seed({"train": 1, "val": 2, "test": 3}[split])
    x = torch.randn(count, 8, generator=generator)
    return x, (x[:, 0] + x[:, 1] * x[:, 2] > 0).long()


class Points(torch.utils.data.Dataset):
    def __init__(self, split, count, noise):
        self.x, self.y = points(split, count)
        self.noise = noise if split == "train" else 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        fault("sample", index)
        if loads := os.environ.get("TOY_LOADS"):
            with Path(loads).open("a") as file:
                print(index, file=file)
        if seconds := os.environ.get("TOY_SAMPLE_SECONDS"):
            time.sleep(float(seconds))
        x = self.x[index]
        if self.noise:
            x = x + self.noise * (torch.randn(8) + random.random() - np.random.rand())
        return x, self.y[index], index


class Data(runner.Section):
    train: int = 50
    val: int = 21
    noise: float = 0.0


class Toy(runner.Task):
    metric = "accuracy"

    def __init__(self, data: Data, width: int = 16, classes: int = 2, norm: bool = False, dropout: float = 0.0):
        super().__init__()
        self.data = data
        self.backbone = nn.Sequential(
            nn.Linear(8, width), nn.BatchNorm1d(width) if norm else nn.Identity(), nn.Tanh(), nn.Dropout(dropout)
        )
        self.head = nn.Linear(width, classes)
        if size := os.environ.get("TOY_BALLAST"):  # bytes, for a checkpoint that is written in the background
            self.ballast = nn.Parameter(torch.zeros(int(size) // 4), requires_grad=False)

    def dataset(self, split):
        count = (self.data.train if split == "train" else self.data.val) + int(os.environ.get(f"TOY_MORE_{split}", 0))
        mark = runner.deterministic if "TOY_MARKED" in os.environ else lambda dataset: dataset
        return mark(Points(split, count, self.data.noise)) if count else None

    def forward(self, batch):
        x, y, index = batch
        action = fault("forward", self.progress.step) if self.training else None
        if trace := os.environ.get("TOY_TRACE"):
            with Path(trace).open("a") as file:
                print(self.progress.step, *index.tolist(), file=file)
        time.sleep(float(os.environ.get("TOY_STEP_SECONDS", 0)))
        logits = self.head(self.backbone(x * float("nan") if action == "nan" else x))
        self.log("right", (logits.argmax(1) == y).float().mean())
        size = logits.square().mean()
        if action == "nangrad":
            size = size + (logits * 0).sqrt().sum()
        if action == "infloss":  # with a gradient that is finite
            size = size + float("inf")
        return {"class": F.cross_entropy(logits, y), "size": size * 0.01}

    def predict(self, batch):
        x, y, index = batch
        fault("predict", self.progress.step)
        right = self.head(self.backbone(x)).argmax(1) == y
        return [{"right": r, "index": i} for r, i in zip(right.tolist(), index.tolist(), strict=True)]

    def score(self, records):
        indices = [record["index"] for record in records]
        return {
            "accuracy": sum(record["right"] for record in records) / len(records),
            "count": len(records),
            "ordered": indices == sorted(set(indices)),
            "hump": -abs(self.progress.step - 8),  # best at step 8, whatever the weights
            "odd/a+b (c)": 1.0,
        }

    def embed(self, batch):
        return self.backbone(batch[0])

    def sample_names(self, split):
        return [f"{split} {index}" for index in range(len(self.dataset(split)))]

    def parameter_groups(self):
        return {"body": self.backbone.parameters()}

    def draw(self, batch):
        return {"weights": Image.fromarray((self.head.weight.sigmoid() * 255).byte().cpu().numpy()).resize((900, 1))}


class Tally(runner.Callback):
    """Notes each call in its state, and leaves the whole of it in a file."""

    every = "5 steps"

    def __init__(self, file: str = "tally"):
        self.file, self.calls = file, []

    def note(self, kind, event, metric):
        self.calls.append([kind, event.progress.step, event.metrics[metric]])
        event.task.eval()
        random.random()
        (event.run.dir / self.file).write_text(json.dumps(self.calls))

    def after_step(self, event):
        self.note("step", event, "train/loss")

    def after_epoch(self, event):
        self.note("epoch", event, "train/loss")

    def after_eval(self, event):
        self.note("eval", event, "val/accuracy")

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
