"""Load batches in the forked workers of a DataLoader. Whatever goes wrong in one reaches the main process."""

import errno
import itertools
import mmap
import multiprocessing
import os
import pickle
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch.utils.data import DataLoader, Dataset

from runner.engine.loading import handover
from runner.engine.loading.sampler import BatchIndices
from runner.errors import InputError, RunFailedError, RunnerError
from runner.system import signals
from runner.system.processes import die_with

PREFETCH = 2
"""The batches that each worker loads ahead."""
CLOSING_SECONDS = 2.0
"""How long a worker may take to finish a batch that is no longer wanted, before it is killed."""

_IDLE = -2  # in place of a sample's index: the batch is not begun, or is done
_SHM_REMEDY = "Enlarge it (in Docker, with --shm-size=8g), or lower system/workers; 0 needs none."
_OPEN: "WeakValueDictionary[int, Workers]" = WeakValueDictionary()


class Source(Protocol):
    """What the workers load from."""

    current: memoryview
    """One integer, in which it notes the index of the sample that it is loading."""
    drew: bool
    """Whether a data set that is marked as deterministic has drawn random numbers."""

    def fetch(self, indices: BatchIndices) -> Any:
        """Load what `indices` lists."""


class Workers(Dataset[Any]):
    """`count` processes that load from `source` what each of `indices` lists. Constructing this starts them.

    With `pin`, a thread of the DataLoader copies each batch to pinned memory as it arrives.
    """

    def __init__(self, source: Source, indices: Iterable[BatchIndices], count: int, pin: bool) -> None:
        self._source, self._key = source, id(self)
        self._asked: deque[tuple[int, BatchIndices]] = deque()
        slots = PREFETCH * count + 1  # the DataLoader asks for one more just before it returns a batch
        self._current = memoryview(mmap.mmap(-1, 8 * slots)).cast("q")
        self._closing = mmap.mmap(-1, 1)
        _OPEN[self._key] = self
        parent, others = os.getpid(), set(multiprocessing.active_children())
        try:
            self._files = [handover.new_file() for _ in range(slots)]
            with signals.blocked(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This DataLoader will create")
                loader = DataLoader(
                    self,
                    batch_size=None,
                    sampler=self._requests(indices),
                    collate_fn=lambda parcel: parcel,
                    num_workers=count,
                    prefetch_factor=PREFETCH,
                    pin_memory=pin,
                    worker_init_fn=lambda number: die_with(parent),
                    multiprocessing_context="fork",
                    generator=torch.Generator(),
                )
                self._stream: Iterator[Any] = iter(loader)
        except OSError as error:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise RunFailedError(f"Cannot start {count} loader workers: {error.strerror}. {_remedy(error)}") from None
        self._processes = set(multiprocessing.active_children()) - others

    @property
    def has_more(self) -> bool:
        """Whether there is a batch left to receive."""
        return bool(self._asked)

    def awaited(self) -> tuple[BatchIndices, int] | None:
        """The batch that holds `receive` up, and the sample of it that is being loaded, if any.

        It need not be the next one. A worker that hangs with the GIL held cannot send the batch before either.
        """
        asked = [(indices, self._current[slot]) for slot, indices in self._asked.copy()]
        return next((one for one in asked if one[1] != _IDLE), asked[0] if asked else None)

    def receive(self) -> Any:
        """Wait for the next batch and return it, or raise the error that loading it gave."""
        parcel = next(self._stream)
        loaded, drew = parcel.open(pin=False) if isinstance(parcel, _Parcel) else parcel
        self._asked.popleft()
        self._source.drew |= drew
        if isinstance(loaded, RunnerError):
            raise loaded
        return loaded

    def close(self) -> None:
        """End the workers. A DataLoader does so when its batches run out, and the remaining ones are now skipped."""
        self._closing[0] = 1
        killer = threading.Timer(CLOSING_SECONDS, self._kill)  # torch would send a SIGTERM, which they do not see
        killer.daemon = True
        killer.start()
        try:
            while killer.is_alive():
                with suppress(Exception):  # an unwanted batch's error, or torch's report of the kill
                    if next(self._stream, None) is None:
                        break
        finally:
            killer.cancel()
            self._stream = iter(())
            for file in self._files:
                file.close()

    def __getitem__(self, request: tuple[int, BatchIndices]) -> Any:
        """In a worker: load a batch into its file. Only a few numbers go through the DataLoader's queue."""
        slot, indices = request
        if self._closing[0]:
            return None, False
        self._source.current = self._current[slot : slot + 1]
        self._current[slot] = -1
        try:
            loaded = self._fetch(indices)
        except RunnerError as error:  # raised here, its message would be buried in a traceback
            loaded = error
        self._current[slot] = _IDLE
        try:
            return _Parcel(self._key, slot, handover.write(self._files[slot], (loaded, self._source.drew)))
        except OSError as error:
            return RunFailedError(
                f"A loader worker cannot hand over a batch: {error.strerror}. {_remedy(error)}"
            ), False
        except Exception as error:
            return (RunFailedError(str(loaded)) if isinstance(loaded, RunnerError) else _unpicklable(error)), False

    def _fetch(self, indices: BatchIndices) -> Any:
        try:
            return self._source.fetch(indices)
        except RunnerError:
            raise
        except Exception as error:
            # In a worker, torch's default_collate stacks its tensors in /dev/shm.
            if isinstance(error, RuntimeError) and "</torch_" in str(error):
                raise RunFailedError(
                    f"A loader worker cannot put a batch into shared memory: {str(error).splitlines()[0]}. "
                    + (_remedy(OSError(errno.EMFILE, "")) if "open files" in str(error) else _remedy(OSError()))
                ) from None
            if isinstance(error, StopIteration) or not _pickles(type(error)):  # torch sends its class
                raise RuntimeError(f"{type(error).__name__}: {error}") from error
            raise

    def _requests(self, indices: Iterable[BatchIndices]) -> Iterator[tuple[int, BatchIndices]]:
        for request in zip(itertools.cycle(range(len(self._files))), indices):
            if self._closing[0]:
                return
            self._current[request[0]] = _IDLE
            self._asked.append(request)
            yield request

    def _kill(self) -> None:
        for worker in self._processes:
            worker.kill()


@dataclass(frozen=True)
class _Parcel:
    """Where a worker has put a batch: the key of its `Workers`, which of their files, and the place in that."""

    key: int
    slot: int
    start: int

    def open(self, pin: bool) -> Any:
        try:
            return handover.read(_OPEN[self.key]._files[self.slot], self.start, pin)
        except OSError as error:
            return RunFailedError(
                f"Cannot take a batch from a loader worker: {error.strerror}. {_remedy(error)}"
            ), False
        except (pickle.UnpicklingError, AttributeError, ImportError, TypeError) as error:
            return _unpicklable(error), False

    def pin_memory(self) -> Any:
        """The DataLoader's pinning thread calls this."""
        return self.open(pin=True)


def _unpicklable(error: Exception) -> InputError:
    return InputError(
        f"A loader worker cannot hand over a batch, because pickling it fails ({type(error).__name__}: {error}). "
        "Let samples and collate give only what can be pickled, or set system/workers=0."
    )


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


def _remedy(error: OSError) -> str:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return "Raise the limit on open files (ulimit -n), or lower system/workers."
    if error.errno == errno.EFBIG:
        return "Raise the limit on a file's size (ulimit -f), or set system/workers=0."
    if error.errno in (errno.ENOMEM, errno.EAGAIN):
        return "Lower system/workers."
    return f"Workers need room in /dev/shm. {_SHM_REMEDY}"
