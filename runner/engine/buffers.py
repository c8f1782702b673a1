"""Undo what a failed forward pass did to a module's buffers."""

from collections import defaultdict

import torch
from torch import Tensor, nn


class BufferCopy:
    def __init__(self, task: nn.Module) -> None:
        self._slots = [(m._buffers, name) for m in task.modules() for name, _ in m.named_buffers(recurse=False)]
        self._live: list[Tensor | None] = []
        self._by_type: list[tuple[list[Tensor], list[Tensor]]] = []  # one fused copy for each dtype

    def take(self) -> None:
        live = [owner[name] for owner, name in self._slots]
        if list(map(id, live)) != list(map(id, self._live)):  # a module may replace a buffer instead of updating it
            groups = defaultdict(list)
            for buffer in live:
                if buffer is not None:
                    groups[buffer.dtype].append(buffer.detach())
            self._live = live
            self._by_type = [(group, [torch.empty_like(buffer) for buffer in group]) for group in groups.values()]
        for buffers, copies in self._by_type:
            torch._foreach_copy_(copies, buffers)

    def put_back(self) -> None:
        for (owner, name), original in zip(self._slots, self._live, strict=True):
            owner[name] = original
        for buffers, copies in self._by_type:
            for buffer, before in zip(buffers, copies, strict=True):
                if not torch.equal(buffer, before):  # an expanded constant cannot be written to
                    buffer.copy_(before)
