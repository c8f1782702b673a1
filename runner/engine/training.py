"""One rank's training: what is set up around the loop."""

import logging
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

from runner import logs
from runner.engine.batches import training_orders
from runner.engine.display import Display
from runner.engine.group import Group
from runner.engine.job import Job, Materials
from runner.engine.loading import copied_ahead, loading
from runner.engine.loop import Loop
from runner.engine.recipe import configure
from runner.engine.signals import StopRequest
from runner.engine.tuning import freed_memory_kept, kernels


@dataclass(frozen=True)
class Training:
    """A job as the work of a rank that the runner started."""

    job: Job

    @property
    def logging(self) -> logs.Logging:
        return self.job.logging

    @property
    def reports(self) -> Path:
        return self.job.directory.path

    def perform(self, group: Group, stop: StopRequest) -> int:
        with logs.also_to(self.job.directory.log_file) if group.leads else nullcontext():
            return train_job(self.job, group, stop)


def train_job(job: Job, group: Group, stop: StopRequest, materials: Materials | None = None) -> int:
    """Train as one rank, and return the number of the signal that paused the run, or 0.

    Without `materials` from the checks before the launch, this process builds its own.
    """
    if materials is None:
        with logs.muted(logging.WARNING):  # the checks have reported the data's problems already
            materials = Materials.of(configure(job.settings), job.info)
        if job.checkpoint is None:
            materials.load_pretrained()
    config, placement, loop = materials.recipe.config, job.placement, Loop(job, materials, group, stop)
    orders = training_orders(loop.timeline, loop.step, group, materials.task)
    on_gpu = placement.kind == "cuda"
    with (
        closing(loop.recorder) if loop.recorder else nullcontext(),
        closing(loop.profile) if loop.profile else nullcontext(),
        freed_memory_kept(),
        kernels(config.system.deterministic),
        loading(loop.fetcher, orders, placement.workers, pin=on_gpu) as stream,
        Display(loop.timeline, loop.step, bar=group.leads and not job.logging.quiet) as display,
    ):
        return loop.run(copied_ahead(stream, loop.stepper.device) if on_gpu else stream, display)
