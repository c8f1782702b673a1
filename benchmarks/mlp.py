"""The small model of the speed benchmarks, and the bare script that trains it. It does not import the runner."""

import json
import math
import os
import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, RATE = 32, 0.01
MOMENTS = []
"""When each step's forward pass began, which is the one clock that every contender is timed by."""


def network():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


class Samples(TensorDataset):
    """A class of its own, so that the runner loads it one sample at a time, as the DataLoader does."""


def samples(count=32_000):
    generator = torch.Generator().manual_seed(0)
    return Samples(torch.randn(count, 64, generator=generator), torch.randint(10, (count,), generator=generator))


def loader():
    return DataLoader(samples(), BATCH, shuffle=True)


def loss_of(model, batch):
    if "STOP_AT_FIRST_STEP" in os.environ:
        print(time.time(), file=open(1, "w", closefd=False), flush=True)  # noqa: SIM115
        os._exit(0)
    MOMENTS.append(time.perf_counter())
    return F.cross_entropy(model(batch[0]), batch[1])


def bare(epochs):
    model, losses, batches = network(), [], loader()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())


def dutiful(epochs):
    """The bare loop with the duties that the runner has in a step, written by hand.

    It seeds the three global generators, checks the loss and the gradient's norm, and writes a line of metrics.
    """
    model, batches = network(), loader()
    parameters, step = list(model.parameters()), 0
    optimizer = torch.optim.SGD(parameters, RATE)
    with open("dutiful.jsonl", "w", buffering=1) as log:  # noqa: PTH123
        for _ in range(epochs):
            began = time.perf_counter()
            for batch in batches:
                loaded, step = time.perf_counter(), step + 1
                random.seed(step)
                np.random.seed(step)
                torch.default_generator.manual_seed(step)
                optimizer.zero_grad()
                loss = loss_of(model, batch)
                loss.backward()
                norm = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(p.grad) for p in parameters]))
                metrics = {"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": RATE}
                assert math.isfinite(metrics["loss"] + metrics["grad_norm"])
                optimizer.step()
                now = time.perf_counter()
                metrics |= {"data": loaded - began, "compute": now - loaded, "speed": BATCH / (now - began)}
                log.write(json.dumps(metrics) + "\n")
                began = now


if __name__ == "__main__":
    bare(1)
