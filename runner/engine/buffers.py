"""Undo what a failed step did to a module's buffers, and to other small tensors."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

Slot = tuple[dict[str, Any], str]
"""Where a tensor is kept: a dict, and its key there."""


def buffer_slots(task: nn.Module) -> list[Slot]:
    return [(module._buffers, name) for module in task.modules() for name, _ in module.named_buffers(recurse=False)]


class BufferBackup:
    def __init__(self, slots: list[Slot]) -> None:
        self._slots = slots
        self._live: list[Tensor | None] = []
        self._by_type: list[tuple[list[Tensor], list[Tensor]]] = []  # one fused copy for each dtype

    def take(self) -> None:
        if not self._slots:
            return
        live = [owner[name] for owner, name in self._slots]
        if list(map(id, live)) != list(map(id, self._live)):  # a module may replace a buffer instead of updating it
            groups = defaultdict(list)
            for buffer in live:
                if buffer is not None:
                    groups[buffer.dtype, buffer.device].append(buffer.detach())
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
