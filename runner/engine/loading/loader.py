"""Load micro-batches: seed each sample, collate, use workers if there are any, and copy to the GPU ahead of time."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import TensorDataset

from runner.config.intervals import Interval
from runner.config.standard import LOAD_TIMEOUT
from runner.engine import seeding
from runner.engine.devices import Placement
from runner.engine.loading.datasets import Split
from runner.engine.loading.orders import Order
from runner.engine.loading.sampler import BatchIndices, training_indices
from runner.engine.loading.workers import Workers
from runner.engine.task import Task
from runner.engine.tensors import to_device
from runner.engine.timeline import Timeline
from runner.errors import RunFailedError, RunnerError, abridge
from runner.system import signals
from runner.system.watchdog import WaitAbandoned

log = logging.getLogger(__name__)

T = TypeVar("T")


class MicroBatch(NamedTuple):
    """What one call of `forward` or `predict` gets."""

    batch: Any
    """What `collate` returned, on the host."""
    indices: list[int]
    weight: float
    """Its samples' share of the global batch."""
    prefetched: Any = None
    """The batch on the GPU, if it was copied ahead."""
    draws: tuple[list[int], dict[str, list[int]]] | None = None
    """What loads it again, where `indices` is not enough: its draws from the first set, and from the others."""

    def on(self, device: torch.device) -> Any:
        """The batch, with its tensors on `device`."""
        if self.prefetched is not None:
            return self.prefetched
        return self.batch if device.type == "cpu" else to_device(self.batch, device)


@dataclass(frozen=True)
class TrainLoader:
    """Gives one rank its micro-batches of each training step from map-style data. It is a `BatchSource`."""

    task: Task
    split: Split
    timeline: Timeline
    placement: Placement
    device: torch.device
    rank: int = 0
    world_size: int = 1
    timeout: Interval = LOAD_TIMEOUT
    collate: Callable[[list[Any], int | None], Any] | None = None
    """The default is the task's."""

    @contextmanager
    def batches(self, first_step: int, count: int | None = None) -> Iterator[Iterator[list[MicroBatch]]]:
        """Load the steps from `first_step` on: `count` of them, or all that are left. Workers end with the block."""
        indices = training_indices(self.timeline, first_step, self.task, self.rank, self.world_size, self._order)
        workers = self.placement.workers if count is None else min(self.placement.workers, count)
        on_gpu = self.placement.kind == "cuda"
        with load_batches(self._fetcher, itertools.islice(indices, count), workers, on_gpu, self.timeout) as batches:
            yield _prefetch_to_gpu(batches, self.device) if on_gpu else batches

    def first_batches(self, count: int) -> AbstractContextManager[Iterator[list[MicroBatch]]]:
        """Load the run's first `count` steps."""
        return self.batches(0, count)

    def claim(self, loaded: list[MicroBatch]) -> list[MicroBatch]:
        """What was `loaded` is ready as it is."""
        return loaded

    def state_dict(self) -> dict[str, Any]:
        """There is none: the step says all."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Nothing of `state` is needed."""

    @functools.cached_property
    def _order(self) -> Order:
        return Order(self.task, self.split, self.timeline.train)

    @functools.cached_property
    def _fetcher(self) -> "Fetcher":
        return Fetcher(self.split, self.collate or self.task.collate, self.timeline.train.seed)


class Fetcher:
    """Loads samples of `split` and batches them with `collate`.

    The random generators are seeded for each sample from the run's `seed`, the epoch and the sample's index. So a
    sample is the same whichever process loads it, and whatever was loaded before.
    """

    def __init__(self, split: Split, collate: Callable[[list[Any], int | None], Any], seed: int) -> None:
        self.split, self.collate, self.seed = split, collate, seed
        self._default_collate = getattr(collate, "__func__", None) is Task.collate
        self._is_marked, self._has_warned = split.is_deterministic, False
        self._others = {name: Fetcher(other, collate, seed) for name, other in split.others.items()}
        self.drew = False
        """Whether the split has drawn random numbers although it is marked as deterministic."""
        self.current = memoryview(bytearray(b"\xff" * 8)).cast("q")
        """One integer: the index of the sample that is being loaded, or -1. A worker's lies in shared memory."""

    def fetch(self, indices: BatchIndices) -> list[MicroBatch]:
        """Load the micro-batches that `indices` lists."""
        loaded, step, size = [], indices.step, self.split.size
        for number, (draws, weight) in enumerate(indices.micro_batches):
            others = indices.others[number] if indices.others else {}
            batch = self._batch(draws, step, indices.epoch)
            if self.split.label and step is not None:
                batch = {self.split.label: batch} | {n: self._others[n]._batch(d, step, 0) for n, d in others.items()}
            if others or max(draws) >= size:
                loaded.append(MicroBatch(batch, [draw % size for draw in draws], weight, draws=(draws, dict(others))))
            else:
                loaded.append(MicroBatch(batch, draws, weight))
        return loaded

    def warn_of_wrong_mark(self) -> None:
        """Say, once, that the split draws although it is marked. The main process does, for its workers too."""
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The %s split is marked runner.deterministic, but draws random numbers. Remove the mark.",
                self.split.name,
            )

    def _batch(self, draws: list[int], step: int | None, epoch: int) -> Any:
        if type(self.split.dataset) is TensorDataset and self._default_collate:  # no need to take it apart first
            indices = torch.tensor(draws) % self.split.size
            return [tensor[indices] for tensor in self.split.dataset.tensors]
        if self._default_collate:
            return self.collate(self._samples(draws, epoch), step)
        labels = self.seed, "collate", -1 if step is None else step
        return self.split.seeder.batch(labels, lambda: self._samples(draws, epoch), self.collate, step)

    def _samples(self, draws: list[int], epoch: int) -> list[Any]:
        size = self.split.size
        if self._is_marked and not self.drew:
            seeding.reset_host()
            samples = [self._sample(draw % size) for draw in draws]
            self.current[0] = -1
            if not seeding.was_drawn_from():
                return samples
            self.drew = True
        labels = self.seed, self.split.name, epoch
        samples = [self.split.seeder.sample((*labels, draw), draw % size, self._sample) for draw in draws]
        self.current[0] = -1
        return samples

    def _sample(self, index: int) -> Any:
        self.current[0] = index
        try:
            return self.split.dataset[index]
        except RunnerError as error:
            raise RunFailedError(f"Sample {index} of the {self.split.name} split failed to load: {error}") from None
        except Exception as error:
            error.add_note(f"Sample {index} of the {self.split.name} split failed to load.")
            raise


@contextmanager
def load_batches(
    fetcher: Fetcher, indices: Iterable[BatchIndices], workers: int, pin: bool, timeout: Interval = LOAD_TIMEOUT
) -> Iterator[Iterator[list[MicroBatch]]]:
    """Iterate over what `fetcher` loads for each of `indices`, in order.

    With no `workers` it loads in this process. One set of workers serves all epochs, and ends with the block. With
    `pin`, their batches arrive in pinned memory, from which a GPU copies without waiting.

    A wait for a batch fails after `timeout`. After a stopping signal it raises `WaitAbandoned` instead.
    """
    with signals.watched() as watchdog:

        def batches(source: _ThisProcess | Workers) -> Iterator[list[MicroBatch]]:
            def subject() -> str:
                return _describe(fetcher.split, source.awaited())

            def overdue() -> RunFailedError:
                return overdue_error(timeout, subject())

            while source.has_more:
                try:
                    micro_batches = watchdog.wait_for(source.receive, subject, timeout.amount, overdue)
                except WaitAbandoned as abandoned:
                    log.warning("Stopped waiting for %s.", abandoned.subject)
                    raise
                if fetcher.drew:
                    fetcher.warn_of_wrong_mark()
                yield micro_batches

        if workers:
            with closing(Workers(fetcher, indices, workers, pin)) as source:
                yield batches(source)
        else:
            yield batches(_ThisProcess(fetcher, indices))


def overdue_error(timeout: Interval, subject: str) -> RunFailedError:
    """The error for a wait for `subject` that has lasted `timeout`."""
    return RunFailedError(
        f"Waited {timeout} (system/load_timeout) for {subject}. Check that the data can be read, or raise the limit."
    )


class _ThisProcess:
    """Loads each batch when it is asked for. It has the methods of `Workers`."""

    def __init__(self, fetcher: Fetcher, indices: Iterable[BatchIndices]) -> None:
        self._fetcher, self._indices = fetcher, iter(indices)
        self._next = next(self._indices, None)

    @property
    def has_more(self) -> bool:
        return self._next is not None

    def awaited(self) -> tuple[BatchIndices, int] | None:
        return self._next and (self._next, self._fetcher.current[0])

    def receive(self) -> list[MicroBatch]:
        assert self._next
        micro_batches = on_one_thread(functools.partial(self._fetcher.fetch, self._next))
        self._next = next(self._indices, None)
        return micro_batches


def _describe(split: Split, awaited: tuple[BatchIndices, int] | None) -> str:
    if awaited is None:
        return f"the {split.name} split"
    indices, current = awaited
    samples = abridge((str(draw % split.size) for some, _ in indices.micro_batches for draw in some), 16)
    batch = f"the batch with the samples {samples}"
    return (
        f"sample {current} of the {split.name} split, in {batch}"
        if current >= 0
        else f"{batch} of the {split.name} split"
    )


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


def on_one_thread(load: Callable[[], T]) -> T:
    """Call `load` on one thread, like a worker. A large sum rounds differently on two, and would change the weights."""
    threads = torch.get_num_threads()
    if threads == 1:
        return load()
    for pool in _thread_pools():
        pool.set_num_threads(1)
    try:
        return load()
    finally:
        for pool in _thread_pools():
            pool.set_num_threads(threads)


@functools.cache
def _thread_pools() -> Sequence[Any]:
    """OpenMP is told directly, because torch.set_num_threads also throws away the compiled CPU kernels."""
    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)
