"""A user's task. The stored runs hold a digest of this code, so only its comments and layout may change."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import runner


class Points(runner.Section):
    count: int = 22
    noise: float = 0.1


class NoisyPoints(torch.utils.data.Dataset):
    def __init__(self, count, noise, seed):
        self.x = torch.rand(count, 4, generator=torch.Generator().manual_seed(seed))
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        return x + self.noise * (torch.rand(4) + random.random() - np.random.rand()), x.sum().sin()


class Regression(runner.Task):
    metric = "error"
    mode = "min"

    def __init__(self, data: Points, width: int = 8, gain: float = runner.added(1.0)):
        super().__init__()
        self.data, self.gain = data, gain
        self.backbone = nn.Sequential(nn.Linear(4, width, bias=False), nn.BatchNorm1d(width), nn.Tanh())
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, 1))

    def dataset(self, split):
        return NoisyPoints(self.data.count, self.data.noise if split == "train" else 0, len(split))

    def guess(self, x):
        return self.gain * self.head(self.backbone(x))[:, 0]

    def forward(self, batch):
        return {"squares": F.mse_loss(self.guess(batch[0]), batch[1])}

    def predict(self, batch):
        return [{"error": error} for error in (self.guess(batch[0]) - batch[1]).abs().tolist()]

    def score(self, records):
        return {"error": sum(record["error"] for record in records) / len(records)}


class Counter(runner.Callback):
    every = "2 steps"

    def __init__(self):
        self.calls = 0

    def after_step(self, event):
        self.calls += 1

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
