"""A stream of batches: from this process or from workers, and on to the GPU."""

import functools
import itertools
import multiprocessing
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader

from runner.engine import signals
from runner.engine.batches import Order, Piece
from runner.engine.devices import to_device
from runner.engine.fetching import Fetcher
from runner.errors import RunnerError
from runner.orphans import die_with

BURST_SECONDS = 0.001


@contextmanager
def loading(fetcher: Fetcher, orders: Iterable[Order], workers: int, pin: bool) -> Iterator[Iterator[list[Piece]]]:
    """The pieces of each order. One set of workers serves them all, across epochs."""
    if not workers:
        epochs = itertools.groupby(orders, lambda order: order.epoch)  # a callback may change the data set between them
        yield (pieces for _, some in epochs for pieces in _in_bursts(fetcher, some))
        return
    others = set(multiprocessing.active_children())
    with signals.blocked(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            fetcher,
            batch_size=None,
            sampler=orders,
            collate_fn=lambda pieces: pieces,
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


def copied_ahead(stream: Iterator[list[Piece]], device: torch.device) -> Iterator[list[Piece]]:
    """Each batch goes to the GPU on a stream of its own, while the GPU works on the step before."""
    copier, worker = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    ready: list[Piece] | None = None
    for pieces in stream:
        worker.wait_stream(copier)  # for `ready`, and not for the copy that begins now
        with torch.cuda.stream(copier):
            following = [piece._replace(moved=to_device(piece.batch, device, worker)) for piece in pieces]
        if ready is not None:
            yield ready
        ready = following
    if ready is not None:
        worker.wait_stream(copier)
        yield ready


def _start_worker(parent: int, number: int) -> None:
    die_with(parent)


def _unwrap(loaded: list[Piece] | RunnerError) -> list[Piece]:
    if isinstance(loaded, RunnerError):
        raise loaded
    return loaded


def _in_bursts(fetcher: Fetcher, orders: Iterator[Order]) -> Iterator[list[Piece]]:
    """Batches that load in no time are loaded several in a row, while the code for it is in the processor's cache."""
    for first in orders:
        until, burst = time.perf_counter() + BURST_SECONDS, []
        try:
            for order in itertools.chain([first], orders):
                burst.append(_fetch_as_a_worker_would(fetcher, order))
                if time.perf_counter() > until:
                    break
        except Exception:
            yield from burst  # the steps before a sample that fails are still taken
            raise
        yield from burst


def _fetch_as_a_worker_would(fetcher: Fetcher, order: Order) -> list[Piece]:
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
