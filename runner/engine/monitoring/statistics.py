"""Metrics besides losses and scores: the parameters and gradients, and the machine."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from runner.config.standard import LogSection
from runner.engine.devices import Placement
from runner.engine.drawings import Drawings
from runner.engine.patterns import matching
from runner.engine.timeline import Timeline, Trigger
from runner.store.metrics import MetricsLog

if TYPE_CHECKING:
    from PIL.Image import Image

MEGABYTE = 1e6
BINS = 50
PER_IMAGE = 12  # histograms
MOST_IMAGES = 4  # the norms of further parameters are still recorded


def watched_parameters(settings: LogSection, task: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters of `task` whose norms and histograms the `[log]` `settings` ask for."""
    parameters = dict(task.named_parameters())
    chosen = matching(settings.parameters or [""], parameters, "log/parameters") if settings.histogram_interval else ()
    return {name: parameter for name, parameter in parameters.items() if name in chosen}


class Statistics:
    """Records norms and histograms of parameters and gradients, and the load of rank 0's machine.

    Args:
        task: Whose parameters are watched.
        settings: The `[log]` section, with the intervals.
        timeline: The run's length.
        placement: Says whether there are GPUs to report on.
        save_images: Gets the step, its histograms, and whether to draw them in the background.
        metrics_log: Gets the numbers.
    """

    def __init__(
        self,
        task: nn.Module,
        settings: LogSection,
        timeline: Timeline,
        placement: Placement,
        save_images: Callable[[int, Drawings, bool], None],
        metrics_log: MetricsLog,
    ) -> None:
        self.save_images, self.metrics_log, self.gpus = save_images, metrics_log, len(placement.gpus())
        self._total_steps = timeline.total_steps
        self._parameters, histograms = watched_parameters(settings, task), settings.histogram_interval
        self._parameters_trigger = Trigger(histograms, timeline, at_the_end=bool(histograms))
        self._machine_trigger = Trigger(settings.system, timeline, at_the_end=bool(settings.system))
        psutil.cpu_percent()  # each later call gives the mean since the one before

    def after_step(self, step: int, seconds: float) -> None:
        """Record whatever is due after `step` steps in all, and `seconds` of this launch."""
        if self._machine_trigger.is_due(step, seconds):
            self.metrics_log.append(step, _machine(self.gpus))
        if self._parameters_trigger.is_due(step, seconds):
            gradients = {name: p.grad.to_dense() for name, p in self._parameters.items() if p.grad is not None}
            for kind, tensors in (("weights", self._parameters), ("gradients", gradients)):
                norms = {f"{kind}/{name}": tensor.detach().float().norm().item() for name, tensor in tensors.items()}
                self.metrics_log.append(step, norms)
                self.save_images(step, _histograms(kind, list(tensors.items())), step < self._total_steps)


def _machine(gpus: int) -> dict[str, float]:
    """The machine's load, under the names of MLflow's own system metrics, so that its tab for them shows these."""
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


def _histograms(kind: str, tensors: list[tuple[str, Tensor]]) -> Drawings:
    drawings = {}
    for number in range(min(math.ceil(len(tensors) / PER_IMAGE), MOST_IMAGES)):
        histograms = {}
        for name, tensor in tensors[number * PER_IMAGE : (number + 1) * PER_IMAGE]:
            values = tensor.detach().flatten().double().cpu().numpy()
            histograms[name] = np.histogram(values[np.isfinite(values)], BINS)
        drawings[f"histograms_{kind}" + (f"_{number + 1}" if number else "")] = functools.partial(_chart, histograms)
    return drawings


def _chart(histograms: dict[str, tuple[NDArray[Any], NDArray[Any]]]) -> "Image":
    from runner.charts import new_figure, render  # matplotlib is slow to import

    columns = min(len(histograms), 3)
    rows = math.ceil(len(histograms) / columns)
    figure = new_figure(3.6 * columns, 2.2 * rows)
    for place, (name, (counts, edges)) in enumerate(histograms.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.stairs(counts, edges, fill=True)
        axes.set_title(name[-45:], fontsize=9, parse_math=False)
        axes.tick_params(labelsize=8)
        axes.locator_params(nbins=4)
    return render(figure)
