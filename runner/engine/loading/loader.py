"""Load micro-batches: seed each sample, collate, use workers if there are any, and copy to the GPU ahead of time."""

import functools
import itertools
import logging
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader, Dataset, TensorDataset

from runner.engine import seeding
from runner.engine.devices import Placement, to_device
from runner.engine.loading.datasets import Split
from runner.engine.loading.sampler import BatchIndices, training_indices
from runner.engine.task import Task
from runner.engine.timeline import Timeline
from runner.errors import RunFailedError, RunnerError
from runner.system import signals
from runner.system.processes import die_with

log = logging.getLogger(__name__)


class MicroBatch(NamedTuple):
    """What one call of `forward` or `predict` gets."""

    batch: Any
    """What `collate` returned, on the host."""
    indices: list[int]
    weight: float
    """Its samples' share of the global batch."""
    prefetched: Any = None
    """The batch on the GPU, if it was copied ahead."""

    def on(self, device: torch.device) -> Any:
        """The batch, with its tensors on `device`."""
        if self.prefetched is not None:
            return self.prefetched
        return self.batch if device.type == "cpu" else to_device(self.batch, device)


@dataclass(frozen=True)
class TrainLoader:
    """Gives one rank its micro-batches of each training step."""

    task: Task
    split: Split
    timeline: Timeline
    placement: Placement
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @contextmanager
    def batches(self, first_step: int, count: int | None = None) -> Iterator[Iterator[list[MicroBatch]]]:
        """Load the steps from `first_step` on: `count` of them, or all that are left. Workers end with the block."""
        fetcher = Fetcher(self.split, self.task.collate, self.timeline.train.seed)
        indices = training_indices(self.timeline, first_step, self.task, self.rank, self.world_size)
        workers = self.placement.workers if count is None else min(self.placement.workers, count)
        on_gpu = self.placement.kind == "cuda"
        with load_batches(fetcher, itertools.islice(indices, count), workers, pin=on_gpu) as batches:
            yield _prefetch_to_gpu(batches, self.device) if on_gpu else batches


class Fetcher(Dataset[Any]):
    """Loads samples of `split` and batches them with `collate`.

    The random generators are seeded for each sample from the run's `seed`, the epoch and the sample's index. So a
    sample is the same whichever process loads it, and whatever was loaded before.
    """

    def __init__(self, split: Split, collate: Callable[[list[Any], int | None], Any], seed: int) -> None:
        self.split, self.collate, self.seed = split, collate, seed
        self._default_collate = getattr(collate, "__func__", None) is Task.collate
        self._seeds_samples = not split.is_deterministic

    def fetch(self, indices: BatchIndices) -> list[MicroBatch]:
        """Load the micro-batches that `indices` lists."""
        return [
            MicroBatch(self._batch(some, indices.step, indices.epoch), some, weight)
            for some, weight in indices.micro_batches
        ]

    def __getitem__(self, indices: BatchIndices) -> list[MicroBatch] | RunnerError:
        try:
            return self.fetch(indices)
        except RunnerError as error:
            return error  # raised in a worker, its message would be buried in a traceback

    def _batch(self, indices: list[int], step: int | None, epoch: int) -> Any:
        if type(self.split.dataset) is TensorDataset and self._default_collate:  # no need to take it apart first
            return [tensor[torch.tensor(indices)] for tensor in self.split.dataset.tensors]
        if self._default_collate:
            return self.collate(self._samples(indices, epoch), step)
        labels = self.seed, "collate", -1 if step is None else step
        return self.split.seeder.batch(labels, lambda: self._samples(indices, epoch), self.collate, step)

    def _samples(self, indices: list[int], epoch: int) -> list[Any]:
        if not self._seeds_samples:
            seeding.reset_host()
            samples = [self._sample(index) for index in indices]
            if not seeding.was_drawn_from():
                return samples
            log.warning(
                "The %s split is marked runner.deterministic, but draws random numbers. Remove the mark.",
                self.split.name,
            )
            self._seeds_samples = True
        labels = self.seed, self.split.name, epoch
        return [self.split.seeder.sample((*labels, index), index, self._sample) for index in indices]

    def _sample(self, index: int) -> Any:
        try:
            return self.split.dataset[index]
        except RunnerError as error:
            raise RunFailedError(f"Sample {index} of the {self.split.name} split failed to load: {error}") from None
        except Exception as error:
            error.add_note(f"Sample {index} of the {self.split.name} split failed to load.")
            raise


@contextmanager
def load_batches(
    fetcher: Fetcher, indices: Iterable[BatchIndices], workers: int, pin: bool
) -> Iterator[Iterator[list[MicroBatch]]]:
    """Iterate over what `fetcher` loads for each of `indices`, in order.

    With no `workers` it loads in this process. One set of workers serves all epochs, and ends with the block. With
    `pin`, their batches arrive in pinned memory, from which a GPU copies without waiting.
    """
    if not workers:
        yield (_fetch_on_one_thread(fetcher, some) for some in indices)
        return
    others = set(multiprocessing.active_children())
    with signals.blocked(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            fetcher,
            batch_size=None,
            sampler=indices,
            collate_fn=lambda micro_batches: micro_batches,
            num_workers=workers,
            pin_memory=pin,
            worker_init_fn=functools.partial(_start_worker, os.getpid()),
            multiprocessing_context="fork",
            generator=torch.Generator(),
        )
        stream: Any = iter(loader)
    started = set(multiprocessing.active_children()) - others
    try:
        yield map(_unwrap, stream)
    finally:
        stream._shutdown_workers()
        for worker in started:  # torch ends one that hangs with a SIGTERM, which these workers do not see
            worker.kill()


def _prefetch_to_gpu(batches: Iterator[list[MicroBatch]], device: torch.device) -> Iterator[list[MicroBatch]]:
    """Copy each batch on a CUDA stream of its own, while the GPU works on the step before."""
    copy_stream, compute_stream = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    ready: list[MicroBatch] | None = None
    for micro_batches in batches:
        compute_stream.wait_stream(copy_stream)  # for `ready`, and not for the copy that begins now
        with torch.cuda.stream(copy_stream):
            following = [one._replace(prefetched=to_device(one.batch, device, compute_stream)) for one in micro_batches]
        if ready is not None:
            yield ready
        ready = following
    if ready is not None:
        compute_stream.wait_stream(copy_stream)
        yield ready


def _start_worker(parent: int, number: int) -> None:
    die_with(parent)


def _unwrap(loaded: list[MicroBatch] | RunnerError) -> list[MicroBatch]:
    if isinstance(loaded, RunnerError):
        raise loaded
    return loaded


def _fetch_on_one_thread(fetcher: Fetcher, indices: BatchIndices) -> list[MicroBatch]:
    """Load on one thread, like a worker. A large sum rounds differently on two, and would change the weights."""
    threads = torch.get_num_threads()
    if threads == 1:
        return fetcher.fetch(indices)
    for pool in _thread_pools():
        pool.set_num_threads(1)
    try:
        return fetcher.fetch(indices)
    finally:
        for pool in _thread_pools():
            pool.set_num_threads(threads)


@functools.cache
def _thread_pools() -> Sequence[Any]:
    """OpenMP is told directly, because torch.set_num_threads also throws away the compiled CPU kernels."""
    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)
