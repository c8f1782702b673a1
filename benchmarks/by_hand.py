"""A built-in task with the runner taken away: what one would write around it by hand."""

import functools
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import runner
from runner.config.layers import read_layers
from runner.engine.devices import cache_bytes
from runner.engine.resolve import resolve_config
from runner.system.memory import freed_memory_kept


def build(files, modify):
    """The config, and the task with the same cache of images as in a run."""
    recipe = resolve_config(read_layers(files, modify))
    task = recipe.build(recipe.describe())
    task.cache_bytes = cache_bytes(recipe.config.system)
    return recipe.config, task


def batches(task, split, size, **options):
    collate = functools.partial(task.collate, step=0 if split == "train" else None)
    return DataLoader(task.dataset(split), size, shuffle=split == "train", collate_fn=collate, **options)


def loss_of(task, batch):
    return sum(task.loss_weights.get(name, 1) * term for name, term in task(batch).items())


def train_on_the_cpu(config, task):
    """It evaluates as often as the run does, and records, draws and saves nothing. Returns the seconds it took."""
    train, val = (batches(task, split, config.train.batch_size) for split in ("train", "val"))
    optimizer = torch.optim.AdamW(task.parameters(), **config.optimizer_arguments("optim"))
    steps, warmup = config.train.epochs * len(train), config.schedule.warmup.in_steps(len(train))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, config.optim.lr, steps, pct_start=min(warmup / steps, 0.5), cycle_momentum=False
    )
    began = time.perf_counter()
    for epoch in range(1, config.train.epochs + 1):
        task.train()
        for batch in train:
            optimizer.zero_grad()
            loss_of(task, batch).backward()
            torch.nn.utils.clip_grad_norm_(task.parameters(), config.train.clip)
            optimizer.step()
            schedule.step()
        if epoch % config.eval.every.amount == 0 or epoch == config.train.epochs:
            task.eval()
            with torch.no_grad():
                task.score([record for batch in val for record in task.predict(batch)])
    return time.perf_counter() - began


def main(way, data, epochs, root, *settings):
    """Print the images a second of one training on BCCD, from the first batch to the last evaluation or write."""
    files, modify = [Path(__file__).parents[1] / "configs/bccd.ini"], [f"data/root={data}", f"train/epochs={epochs}"]
    config, task = build(files, modify)
    if way == "runner":
        moments, collate = [], type(task).collate
        type(task).collate = lambda self, samples, step: moments.append(time.time()) or collate(self, samples, step)
        done = runner.train(*files, modify=[*modify, *settings], root=root, quiet=True)
        assert bool(done.mlflow_run_id) != ("tracking/mlflow=off" in settings)
        assert any(done.dir.glob("artifacts/images/*/*.png")) != ("log/images=off" in settings)
        seconds = done.updated - moments[0]
    else:
        with freed_memory_kept() if way == "malloc" else nullcontext():
            seconds = train_on_the_cpu(config, task)
    print(int(epochs) * len(task.dataset("train")) / seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
