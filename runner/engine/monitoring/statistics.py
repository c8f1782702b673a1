"""What the journal records besides losses and scores: the weights and gradients, and the machine."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from runner.config.merged import Config
from runner.engine.checkpoint.checkpointer import Checkpointer
from runner.engine.patterns import matching
from runner.engine.timeline import Timeline, Trigger
from runner.store.directory import save_images

if TYPE_CHECKING:
    from PIL.Image import Image

MEGABYTE = 1e6
BINS = 50
ON_A_SHEET = 12
MOST_SHEETS = 4  # the norms of further weights are still recorded


def watched_parameters(config: Config, task: nn.Module) -> dict[str, nn.Parameter]:
    weights = dict(task.named_parameters())
    chosen = matching(config.log.parameters or [""], weights, "log/parameters") if config.log.histogram_interval else ()
    return {name: weight for name, weight in weights.items() if name in chosen}


class Statistics:
    """Only rank 0 has them, so the figures are those of its machine."""

    def __init__(self, checkpointer: Checkpointer, timeline: Timeline, gpus: int) -> None:
        self.checkpointer, self.gpus, settings = checkpointer, gpus, checkpointer.config.log
        self._weights = watched_parameters(checkpointer.config, checkpointer.task)
        self._weights_alarm = Trigger(
            settings.histogram_interval, timeline, at_the_end=bool(settings.histogram_interval)
        )
        self._machine_alarm = Trigger(settings.system, timeline, at_the_end=bool(settings.system))
        psutil.cpu_percent()  # each later call gives the mean since the one before

    def next_due(self, step: int) -> float:
        return min(self._weights_alarm.next_due(step), self._machine_alarm.next_due(step))

    def after_step(self, step: int, seconds: float) -> None:
        if self._machine_alarm.is_due(step, seconds):
            self.checkpointer.journal.append(step, _machine(self.gpus))
        if self._weights_alarm.is_due(step, seconds):
            gradients = {name: w.grad.to_dense() for name, w in self._weights.items() if w.grad is not None}
            for kind, tensors in (("weights", self._weights), ("gradients", gradients)):
                norms = {f"{kind}/{name}": tensor.detach().float().norm().item() for name, tensor in tensors.items()}
                self.checkpointer.journal.append(step, norms)
                save_images(self.checkpointer.directory, step, _histograms(kind, list(tensors.items())))


def _machine(gpus: int) -> dict[str, float]:
    """Under the names that MLflow's own system metrics have, so that its tab for them shows these."""
    memory = psutil.virtual_memory()
    metrics = {
        "cpu_utilization_percentage": psutil.cpu_percent(),
        "system_memory_usage_megabytes": (memory.total - memory.available) / MEGABYTE,
        "system_memory_usage_percentage": memory.percent,
        "process_memory_megabytes": psutil.Process().memory_info().rss / MEGABYTE,
    }
    if gpus:
        metrics["gpu_0_peak_allocated_megabytes"] = torch.cuda.max_memory_allocated() / MEGABYTE
    for index in range(gpus):
        with suppress(Exception):  # NVIDIA's management library may be absent, or may not support the card
            metrics[f"gpu_{index}_memory_usage_megabytes"] = torch.cuda.device_memory_used(index) / MEGABYTE
            metrics[f"gpu_{index}_utilization_percentage"] = torch.cuda.utilization(index)
    return {f"system/{name}": value for name, value in metrics.items()}


def _histograms(kind: str, tensors: list[tuple[str, Tensor]]) -> "dict[str, Image]":
    from runner.charts import new_figure, render  # matplotlib is slow to import

    sheets = {}
    for number in range(min(math.ceil(len(tensors) / ON_A_SHEET), MOST_SHEETS)):
        some = tensors[number * ON_A_SHEET : (number + 1) * ON_A_SHEET]
        columns = min(len(some), 3)
        rows = math.ceil(len(some) / columns)
        figure = new_figure(3.6 * columns, 2.2 * rows)
        for place, (name, tensor) in enumerate(some, 1):
            values = tensor.detach().flatten().double().cpu().numpy()
            axes = figure.add_subplot(rows, columns, place)
            axes.stairs(*np.histogram(values[np.isfinite(values)], BINS), fill=True)
            axes.set_title(name[-45:], fontsize=9, parse_math=False)
            axes.tick_params(labelsize=8)
            axes.locator_params(nbins=4)
        sheets[f"histograms_{kind}" + (f"_{number + 1}" if number else "")] = render(figure)
    return sheets
