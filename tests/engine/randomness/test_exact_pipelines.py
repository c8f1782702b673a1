"""Whole runs on real augmentation libraries, and on a task's own generators, are exact."""

import pytest
import torch
from checks import assert_identical, assert_same_run, weights

pytestmark = pytest.mark.slow

TASKS = """
import os
import random

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, StackDataset, random_split

import runner


def albumentations():
    import albumentations as A

    colour = A.OneOf([A.RandomBrightnessContrast(p=1), A.GaussNoise(p=1), A.Compose([A.RandomGamma(p=1)])], p=0.9)
    shape = A.SomeOf([A.HorizontalFlip(), A.Rotate(p=1), A.OneOf([A.CoarseDropout(p=1), A.Blur(3, p=1)], p=1)], 2)
    pipeline = A.Compose([A.RandomCrop(8, 8), A.Compose([colour, A.Sequential([shape], p=1)])])
    return lambda pixels: torch.from_numpy(pipeline(image=pixels)["image"].copy()) / 255


def torchvision(T):
    choice = T.RandomChoice([T.ColorJitter(0.5), T.RandomOrder([T.RandomRotation(20), T.RandomHorizontalFlip()])])
    pipeline = T.Compose([T.RandomResizedCrop(8), T.RandomApply([choice], 0.9), T.PILToTensor()])
    return lambda pixels: pipeline(Image.fromarray(pixels)) / 255


def pipeline(name):
    if name == "albumentations":
        return albumentations()
    if name == "unseeded":
        return lambda pixels: torch.from_numpy(pixels[:8, :8] * np.random.default_rng().random()).float() / 255
    from torchvision import transforms
    from torchvision.transforms import v2

    return torchvision(v2 if name == "v2" else transforms)


class Photos(Dataset):
    def __init__(self, transform):
        self.pixels, self.transform = np.random.randint(256, size=(6, 12, 12, 3), dtype=np.uint8), transform

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.transform(self.pixels[index]).flatten()


class Augmented(runner.Task):
    def __init__(self, library: str = "albumentations"):
        super().__init__()
        self.library, self.head = library, nn.Linear(192, 1)

    def dataset(self, split):
        both = ConcatDataset([Photos(pipeline(self.library)) for _ in range(2)])
        return random_split(StackDataset(both, range(12)), [8, 4])[split != "train"]

    def forward(self, batch):
        return {"error": (self.head(batch[0])[:, 0] - batch[1]).square().mean()}


SHARED = random.Random()


class Drawing(runner.Task):
    metric = "noise"

    def __init__(self):
        super().__init__()
        self.head, self.norm = nn.Linear(2, 1), nn.BatchNorm1d(2)
        self.rng, self.fixed, self.table, self.lazy = np.random.default_rng(), np.random.default_rng(0), None, None

    def dataset(self, split):
        return torch.utils.data.TensorDataset(torch.randn(8, 2))

    def collate(self, samples, step):
        return super().collate(samples, step)[0] + SHARED.random() + self.rng.random()

    def forward(self, batch):
        if self.table is None:
            self.table, self.lazy = self.fixed.random(), np.random.default_rng()
        assert self.table == np.random.default_rng(0).random()
        batch *= self.rng.random() + self.lazy.random() + SHARED.random()
        return {"size": self.head(self.norm(batch)).square().mean()}

    def predict(self, batch):
        return [{"noise": self.rng.random()} for _ in batch]

    def score(self, records):
        return {"noise": sum(record["noise"] for record in records) + self.rng.random()}


class Counting(Augmented):
    def __init__(self):
        super().__init__()
        self.calls, self.unused = 0, random.Random() if "UNUSED" in os.environ else None

    def dataset(self, split):
        return torch.utils.data.TensorDataset(torch.randn(8, 192), torch.ones(8))

    def forward(self, batch):
        self.calls += 1
        return super().forward([batch[0] * self.calls * random.random(), batch[1]])
"""
SHORT = "train/steps=4", "train/batch_size=4", "optim/lr=0.001"


@pytest.fixture(autouse=True)
def tasks(project, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    (project.path / "drawing.py").write_text(TASKS)


def assert_exact(project, *settings):
    """Without workers and unbroken, and with two across a pause."""
    expected = project.train(*SHORT, *settings, flags=["--root", "unbroken"])
    project.train(*SHORT, *settings, flags=["--until", "1 step"])
    run = project.train(*SHORT, *settings, "system/workers=2")
    assert_same_run(run, expected)
    assert not any(
        "exact" in log.read_text() for log in project.path.glob("*/*/train.log") if "WARN" in log.read_text()
    )
    return run


@pytest.mark.parametrize("library", ["albumentations", "v1", "v2"])
def test_a_real_pipeline_behind_torchs_wrappers_is_exact(project, library):
    assert_exact(project, "task/name=drawing.py:Augmented", f"task/library={library}")


def test_a_tasks_own_generators_are_exact_in_collate_forward_predict_and_score(project):
    run = assert_exact(project, "task/name=drawing.py:Drawing")
    assert weights(run)["norm.num_batches_tracked"] == torch.tensor(4)


def test_a_generator_that_the_task_never_uses_changes_nothing(project):
    plain = project.train(*SHORT, "task/name=drawing.py:Counting", flags=["--root", "plain"])
    assert_identical(weights(project.train(*SHORT, "task/name=drawing.py:Counting", UNUSED="1")), weights(plain))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_inexact_run_says_so_even_when_quiet(project, workers):
    settings = "task/name=drawing.py:Augmented", "task/library=unseeded", f"system/workers={workers}"
    printed = project("train", "-q", "-m", *SHORT, *settings).stderr
    (log,) = project.root.glob("*/train.log")
    assert "This run is not exact" in log.read_text()
    assert workers or "This run is not exact" in printed  # a worker's stderr is not this process's
