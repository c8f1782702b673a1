"""A user's small task, with a convolution, BatchNorm and dropout: do an image's stripes run across or down?"""

import os

import torch
import torch.nn.functional as F
from torch import nn

import runner


class Stripes(runner.Task):
    """STRIPES_NAN=`step:rank` spoils that rank's loss at that step, without changing the run's id."""

    metric = "likelihood"
    channels_last = True

    def __init__(self, dropout: float = 0.2):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Dropout(dropout)
        )
        self.head = nn.Linear(16, 2)

    def dataset(self, split):
        count = 32 if split == "train" else 11
        generator = torch.Generator().manual_seed(count)
        labels, stripes = torch.arange(count) % 2, torch.tensor([1.0, -1.0]).repeat(2, 4, 2)
        images = torch.stack([stripes.mT if label else stripes for label in labels])
        return torch.utils.data.TensorDataset(images + torch.randn(images.shape, generator=generator), labels)

    def forward(self, batch):
        images, labels = batch
        if os.environ.get("STRIPES_NAN") == f"{self.progress.step}:{os.environ.get('RANK', 0)}":
            images = images * float("nan")
        logits = self.head(self.backbone(images))
        self.log("accuracy", (logits.argmax(1) == labels).float().mean())
        return {"class": F.cross_entropy(logits, labels)}

    def predict(self, batch):
        """The records hold tensors, which the runner has to bring to the CPU."""
        images, labels = batch
        chances = self.head(self.backbone(images)).float().softmax(1)
        return [{"chance": row[label]} for row, label in zip(chances, labels, strict=True)]

    def score(self, records):
        return {"likelihood": torch.stack([record["chance"] for record in records]).numpy().mean()}

    def embed(self, batch):
        return self.backbone(batch[0])
