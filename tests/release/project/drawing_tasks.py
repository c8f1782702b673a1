"""A user's tasks that append the indices and random numbers that they are given to `seen.jsonl`."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import runner


def draw():
    return {"python": random.random(), "numpy": np.random.rand(), "torch": torch.rand(()).item()}


def note(**what):
    with Path("seen.jsonl").open("a") as file:
        print(json.dumps(what), file=file)


class Order(runner.Task):
    def __init__(self, size: int):
        super().__init__()
        self.size = size
        self.weight = nn.Parameter(torch.ones(()))

    def dataset(self, split):
        return TensorDataset(torch.arange(self.size)) if split == "train" else None

    def forward(self, batch):
        note(step=self.progress.step, epoch=self.progress.epoch, indices=batch[0].tolist())
        return {"square": self.weight.square()}


class Always(Dataset):
    """Every sample draws from the global generators."""

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {"index": index, **draw()}


class Seldom(Always):
    """One sample draws, and another reads its seed without drawing."""

    def __getitem__(self, index):
        return {"index": index, **{1: draw, 3: lambda: {"seed": torch.initial_seed()}}.get(index, dict)()}


class Own(Always):
    """Every sample draws from generators that the data set holds, some of them in a list."""

    def __init__(self):
        self.numpy, self.python = np.random.default_rng(), random.Random()
        self.more = [np.random.RandomState(), torch.Generator()]

    def __getitem__(self, index):
        return {
            "index": index,
            "numpy": self.numpy.random(),
            "python": self.python.random(),
            "legacy": self.more[0].rand(),
            "torch": torch.rand((), generator=self.more[1]).item(),
        }


class Draws(runner.Task):
    metric = "count"

    def __init__(self, info, kind: str):
        super().__init__()
        self.kind, self.first = kind, {"describe": info, "constructor": draw()}
        self.weight = nn.Parameter(torch.ones(()))
        self.norm = nn.BatchNorm1d(1, affine=False)  # so that SWA runs `forward` to measure its statistics

    def load_pretrained(self):
        self.first["load_pretrained"] = draw()

    @classmethod
    def describe(cls):
        return draw()

    def dataset(self, split):
        self.first[f"dataset {split}"] = draw()
        return {"always": Always, "seldom": Seldom, "own": Own}[self.kind]()

    def collate(self, samples, step):
        return json.dumps({"samples": samples, "collate": draw()})

    def forward(self, batch):
        if self.training:
            note(step=self.progress.step, forward=draw(), **json.loads(batch))
        return {"square": self.weight.square()}

    def predict(self, batch):
        note(step=self.progress.step, predict=draw(), **json.loads(batch))
        return json.loads(batch)["samples"]

    def score(self, records):
        note(**self.first)
        return {"count": len(records)}
