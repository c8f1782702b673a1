"""Write checkpoints while training goes on, from a copy of the state that the next step cannot change."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from runner.engine.checkpoint.format import State

LEAST_BYTES = 8_000_000  # a smaller checkpoint is on the disk in a few hundredths of a second, and is written at once

Pairs = dict[tuple[Any, ...], tuple[Tensor, Tensor]]
"""Each tensor of a state, and the one that it is copied to."""


class BackgroundWriter:
    """Writes large checkpoints on a thread. It does one at a time, so that files appear in an order that survives a
    kill.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[Any] | None = None
        self._copies: dict[tuple[Any, ...], Tensor] = {}  # kept, because new memory is slower to get than to fill

    def reserve(self, state: State) -> None:
        """Allocate the memory for a copy of `state` in the background, so that the first checkpoint does not wait for
        it.
        """
        pairs: Pairs = {}
        self._with_copies(state, (), pairs)
        if _is_large(pairs) and not self._writing:  # only memory that has been written to is really there
            pages = [target.view(-1)[:: 4096 // target.itemsize] for _, target in pairs.values()]
            self._writing = self._thread.submit(lambda: [some.zero_() for some in pages])

    def write(self, state: State, save: Callable[[State], None], after: Sequence[Future[Any]] = ()) -> None:
        """Call `save` with a copy of `state` on the CPU, once the work that it must come `after` has ended.

        That happens in the background, unless the state is small and there is nothing to wait for.
        """
        self.wait()
        pairs: Pairs = {}
        snapshot = self._with_copies(state, (), pairs)
        with torch.no_grad():
            for source, target in pairs.values():
                target.copy_(source, non_blocking=source.is_cuda)
        if any(source.is_cuda for source, _ in pairs.values()):
            torch.cuda.synchronize()
        if _is_large(pairs) or after:
            self._thread.submit(wait, list(after))
            self._writing = self._thread.submit(save, snapshot)
        else:
            save(snapshot)

    def raise_if_failed(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that is under way."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the write that is under way, and raise its error if it fails."""
        if self._writing:
            error = self._writing.exception()
            self._writing = None
            if error:
                raise error

    def close(self) -> None:
        """Wait for the last write, since none may outlast the run's lock. Its error comes before that of any later
        step.
        """
        self._thread.shutdown()
        self.wait()

    def _with_copies(self, value: Any, path: tuple[Any, ...], pairs: Pairs) -> Any:
        """The same structure with each tensor replaced by its copy's memory, which `pairs` lists to be filled."""
        if isinstance(value, dict):
            clone = copy.copy(value)  # a state dict carries its layers' version numbers as an attribute
            clone.update({key: self._with_copies(item, (*path, key), pairs) for key, item in value.items()})
            return clone
        if type(value) in (list, tuple):
            return type(value)(self._with_copies(item, (*path, number), pairs) for number, item in enumerate(value))
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        if value.layout != torch.strided or value.is_quantized:
            return value.detach().to("cpu", copy=True)
        same = value.device, value.data_ptr(), value.shape, value.stride(), value.dtype  # tied weights are stored once
        if same not in pairs:
            kept = self._copies.get(path)
            if kept is None or (kept.shape, kept.dtype) != (value.shape, value.dtype):
                kept = self._copies[path] = torch.empty(value.shape, dtype=value.dtype, pin_memory=value.is_cuda)
            pairs[same] = value, kept
        return pairs[same][1]


def _is_large(pairs: Pairs) -> bool:
    return sum(target.nbytes for _, target in pairs.values()) >= LEAST_BYTES
