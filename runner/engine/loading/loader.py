"""Load one batch, with every sample's randomness fixed by the seed."""

import functools
import itertools
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader, Dataset, TensorDataset

from runner.engine import seeding
from runner.engine.devices import to_device
from runner.engine.loading import drawing
from runner.engine.loading.datasets import Split
from runner.engine.loading.sampler import BatchIndices
from runner.engine.task import Task
from runner.errors import RunFailedError, RunnerError
from runner.system import signals
from runner.system.processes import die_with

_CPU = torch.device("cpu")


class MicroBatch(NamedTuple):
    """What one call of `forward` or `predict` gets."""

    batch: Any
    indices: list[int]
    weight: float
    """Its samples' share of the global batch."""
    moved: Any = None
    """The batch on the device, if it was copied ahead."""

    def on(self, device: torch.device) -> Any:
        if self.moved is not None:
            return self.moved
        return self.batch if device == _CPU else to_device(self.batch, device)


class Fetcher(Dataset[Any]):
    """Seeding three generators takes longer than a sample in memory does, so it is left out while nothing draws."""

    def __init__(self, split: Split, collate: Callable[[list[Any], int | None], Any], seed: int) -> None:
        self.split, self.collate, self.seed = split, collate, seed
        self._collate_may_draw = getattr(collate, "__func__", None) is not Task.collate
        self._draws: bool | None = True if split.generators else None  # None until a batch has been watched
        self._untouched: object = None
        self._watch = drawing.StateWatch()
        self._tensors = split.dataset.tensors if type(split.dataset) is TensorDataset else ()

    def fetch(self, order: BatchIndices) -> list[MicroBatch]:
        if self._tensors and not self._collate_may_draw:  # the same batch, without taking it apart first
            return [
                MicroBatch([t[torch.tensor(some)] for t in self._tensors], some, weight) for some, weight in order.parts
            ]
        micro_batches = []
        for indices, weight in order.parts:
            samples = self._samples(indices, order.epoch)
            if self._collate_may_draw:
                seeding.seed_host(self.seed, "collate", -1 if order.step is None else order.step)
            micro_batches.append(MicroBatch(self.collate(samples, order.step), indices, weight))
        return micro_batches

    def __getitem__(self, order: BatchIndices) -> list[MicroBatch] | RunnerError:
        try:
            return self.fetch(order)
        except RunnerError as error:
            return error  # raised in a worker, its message would be buried in a traceback

    def _samples(self, indices: list[int], epoch: int) -> list[Any]:
        if self._draws is False:
            seeding.seed_host()
            with self._watch:
                samples = self._load(indices)
            if drawing.next_draws() == self._untouched and not self._watch.was_read:
                return samples
            self._draws = True  # only some samples do, so this batch is loaded again
        samples = [self._seeded(index, epoch) for index in indices]
        if self._draws is None:
            seeding.seed_host()
            self._draws, self._untouched = False, drawing.next_draws()
        return samples

    def _seeded(self, index: int, epoch: int) -> Any:
        parts = self.seed, self.split.name, epoch, index
        seeding.seed_host(*parts)
        seeding.seed_generators(self.split.generators, *parts)
        if self._draws:
            return self._load([index])[0]
        with drawing.state_readers() as readers:
            (sample,) = self._load([index])
        after = drawing.next_draws()
        seeding.seed_host(*parts)
        if readers or after != drawing.next_draws():
            self._draws = True
        return sample

    def _load(self, indices: list[int]) -> list[Any]:
        dataset, samples = self.split.dataset, []
        try:
            for index in indices:
                samples.append(dataset[index])
        except RunnerError as error:
            raise RunFailedError(f"Sample {index} of the {self.split.name} split failed to load: {error}") from None
        except Exception as error:
            error.add_note(f"Sample {index} of the {self.split.name} split failed to load.")
            raise
        return samples


BURST_SECONDS = 0.001


@contextmanager
def load_batches(
    fetcher: Fetcher, indices: Iterable[BatchIndices], workers: int, pin: bool
) -> Iterator[Iterator[list[MicroBatch]]]:
    """The pieces of each order. One set of workers serves them all, across epochs."""
    if not workers:
        epochs = itertools.groupby(
            indices, lambda order: order.epoch
        )  # a callback may change the data set between them
        yield (micro_batches for _, some in epochs for micro_batches in _in_bursts(fetcher, some))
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


def prefetch_to_device(stream: Iterator[list[MicroBatch]], device: torch.device) -> Iterator[list[MicroBatch]]:
    """Each batch goes to the GPU on a stream of its own, while the GPU works on the step before."""
    copier, worker = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    ready: list[MicroBatch] | None = None
    for micro_batches in stream:
        worker.wait_stream(copier)  # for `ready`, and not for the copy that begins now
        with torch.cuda.stream(copier):
            following = [
                micro_batch._replace(moved=to_device(micro_batch.batch, device, worker))
                for micro_batch in micro_batches
            ]
        if ready is not None:
            yield ready
        ready = following
    if ready is not None:
        worker.wait_stream(copier)
        yield ready


def _start_worker(parent: int, number: int) -> None:
    die_with(parent)


def _unwrap(loaded: list[MicroBatch] | RunnerError) -> list[MicroBatch]:
    if isinstance(loaded, RunnerError):
        raise loaded
    return loaded


def _in_bursts(fetcher: Fetcher, indices: Iterator[BatchIndices]) -> Iterator[list[MicroBatch]]:
    """Batches that load in no time are loaded several in a row, while the code for it is in the processor's cache."""
    for first in indices:
        until, burst = time.perf_counter() + BURST_SECONDS, []
        try:
            for order in itertools.chain([first], indices):
                burst.append(_fetch_as_a_worker_would(fetcher, order))
                if time.perf_counter() > until:
                    break
        except Exception:
            yield from burst  # the steps before a sample that fails are still taken
            raise
        yield from burst


def _fetch_as_a_worker_would(fetcher: Fetcher, order: BatchIndices) -> list[MicroBatch]:
    """On one thread: a sum over a large tensor rounds differently on two, and `system/workers` must change nothing."""
    threads = torch.get_num_threads()
    if threads == 1:
        return fetcher.fetch(order)
    for pool in _thread_pools():
        pool.set_num_threads(1)
    try:
        return fetcher.fetch(order)
    finally:
        for pool in _thread_pools():
            pool.set_num_threads(threads)


@functools.cache
def _thread_pools() -> Sequence[Any]:
    """OpenMP is told directly, because torch.set_num_threads also throws away the compiled CPU kernels."""
    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)
