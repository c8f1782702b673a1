"""Read what a run stored. This happens in pytest's process, where a file that holds a GPU tensor does not open."""

import json
from pathlib import Path

import torch


def last_checkpoint(run):
    """The newest checkpoint of a run, given as its JSON."""
    return load(run["checkpoint"])


def load(path):
    """Open a checkpoint, and assert that every tensor in it was saved from the CPU."""

    def from_the_cpu(storage, location):
        assert location == "cpu", f"{path} holds a tensor on {location}"
        return storage

    return torch.load(path, map_location=from_the_cpu, weights_only=True)


def logged(run, metric):
    """A metric's values, by step."""
    lines = map(json.loads, Path(run["dir"], "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[metric] for line in lines if metric in line}


def assert_identical(first, second):
    """Two runs ended with the same weights, averages and optimizer state, bit for bit, and with the same scores."""
    assert first["dir"] != second["dir"]
    one, other = last_checkpoint(first), last_checkpoint(second)
    for part in ("model", "averaged", "scaler"):
        torch.testing.assert_close(one.get(part), other.get(part), rtol=0, atol=0)
    torch.testing.assert_close(one["optimizer"]["state"], other["optimizer"]["state"], rtol=0, atol=0)
    assert logged(first, "train/loss") == logged(second, "train/loss")
    assert first["best"] | {"path": None} == second["best"] | {"path": None}
