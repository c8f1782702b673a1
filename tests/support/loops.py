"""Small tasks that need more than one loss, one update and one shuffled data set. They build on toys.py."""

import copy
import functools
import itertools
import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info
from toys import Data, Points, Toy, fault

import runner


def trace(step, indices):
    if path := os.environ.get("TOY_TRACE"):
        with Path(path).open("a") as file:
            print(step, *indices.tolist(), file=file)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


class Duel(runner.Task):
    """A GAN. Its weights start alike anywhere, so that a loop in a test can follow it."""

    def __init__(self, every: int = 1, noise: float = 0.0):
        super().__init__()
        torch.manual_seed(0)
        self.maker, self.critic, self.every, self.noise = mlp(8, 8), mlp(8, 1), every, noise

    def dataset(self, split):
        return Points(split, 50 if split == "train" else 21, self.noise)

    def parameter_groups(self):
        return {"maker": self.maker.parameters(), "critic": self.critic.parameters()}

    def configure_updates(self):
        return [runner.Update("critic", ["critic"]), runner.Update("maker", ["maker"], every=self.every)]

    def forward(self, batch, update):
        x, _, index = batch
        action = fault(update, self.progress.step) if self.training else None
        fake = self.critic(self.maker(x.flip(1) + self.noise * torch.randn_like(x)))
        if update == "maker":
            return {"fooling": F.softplus(-fake).mean() * (float("nan") if action == "nan" else 1)}
        if self.training:
            trace(self.progress.step, index)
        return {"real": F.softplus(-self.critic(x)).mean(), "fake": F.softplus(fake).mean()}


class Refiner(Duel):
    """The second update goes on from the first one's guess, and both change the maker."""

    def configure_updates(self):
        return [runner.Update("first", ["maker"]), runner.Update("second")]

    def forward(self, batch, update):
        x, _, index = batch
        if update == "first":
            if self.training:
                trace(self.progress.step, index)
            guess = self.maker(x)
            self.guess = guess.detach()
            return {"error": F.mse_loss(guess, x)}
        return {"error": F.mse_loss(self.maker(self.guess) + self.critic(self.guess), x)}


class Taught(Toy):
    """It has a mean teacher, and a history that is no tensor. Both enter the loss."""

    def __init__(self, data: Data):
        super().__init__(data)
        self.teacher, self.history = copy.deepcopy(self.head).requires_grad_(False), {"steps": []}

    def forward(self, batch):
        features = self.backbone(batch[0])
        gap = F.mse_loss(self.head(features), self.teacher(features))
        return super().forward(batch) | {"gap": gap * len(self.history["steps"])}

    def configure_after_step(self):
        self.history["steps"].append(self.progress.step)
        self.teacher.weight.lerp_(self.head.weight, 0.25)

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


class Contrast(Toy):
    def forward(self, batch):
        first, second = (runner.all_gather(self.backbone(x)) for x in (batch[0], batch[0].roll(1, 1)))
        return {"contrast": F.cross_entropy(first @ second.T, torch.arange(len(first), device=first.device))}


class Flow(IterableDataset):
    """The toy's points. `share` has w if it divides them among workers and r among ranks, and then unevenly."""

    def __init__(self, points, share, endless):
        self.points, self.share, self.endless, self.position = points, share, endless, 0

    def __iter__(self):
        indices, worker = range(len(self.points)), get_worker_info()
        if "r" in self.share and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            indices = indices[9:] if os.environ["RANK"] == "0" else indices[:9]
        if "w" in self.share:
            indices = indices[worker.id :: worker.num_workers]
        for place in itertools.count(self.position) if self.endless else range(self.position, len(indices)):
            self.position = place + 1
            yield self.points[indices[place % len(indices)]]


class SeekingFlow(Flow):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Streamed(Toy):
    def __init__(self, data: Data, share: str = "", endless: bool = False, seeks: bool = False, norm: bool = False):
        super().__init__(data, norm=norm)
        self.options, self.flow = (share, endless), SeekingFlow if seeks else Flow

    def dataset(self, split):
        return self.flow(super().dataset(split), *self.options) if split == "train" else super().dataset(split)

    def sample_names(self, split):
        return None


class Curriculum(Toy):
    """Each epoch draws eight more samples than the last, with repeats."""

    def configure_sampler(self, size, epoch, generator):
        return torch.randint(10 + 10 * epoch, [12 + 8 * epoch], generator=generator) % size


class Skewed(Toy):
    """One sample in ten is of the rare class."""

    def configure_classes(self, dataset):
        return [["rare" if index % 10 == 0 else "common"] for index in range(len(dataset))]


class Several(Toy):
    def dataset(self, split):
        first = super().dataset(split)
        return {"near": first, "far": Points("test" if split == "val" else split, 30, self.data.noise)}

    def forward(self, batch):
        if not self.training:
            return super().forward(batch)
        self.log("far_samples", len(batch["far"][0]))
        return super().forward(batch["near"]) | {"far": self.backbone(batch["far"][0]).square().mean()}


class Halving:
    """A user's schedule."""

    def __init__(self, total_steps: int, times: int = 2):
        self.span = total_steps // times

    def factor(self, step):
        return 0.5 ** (step // self.span)


class Following:
    """A user's schedule that follows the scores."""

    scale = 1.0

    def factor(self, step):
        return self.scale

    def after_eval(self, scores):
        self.scale *= 0.5 if scores["hump"] < 0 else 1

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


def paint(shades):
    time.sleep(0.05)  # so that training gets ahead
    return Image.frombytes("L", (len(shades), 1), shades)


class Painted(Toy):
    """Its images are drawn beside the training."""

    @runner.draws_later
    def draw(self, batch):
        return {"weights": functools.partial(paint, self.head.weight.cpu().numpy().tobytes())}

    @runner.draws_later
    def draw_scores(self, records):
        return {"records": functools.partial(paint, repr(records).encode())}
