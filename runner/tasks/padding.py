"""The boxes or labels of several images as one tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor


def padded(parts: Sequence[Tensor], fill: int = 0) -> Tensor:
    """Parts of (objects, ...) as (parts, most objects, ...), with room for at least one object.

    `pad_sequence` would launch a kernel for each part.
    """
    shape = max(1, *map(len, parts)), *parts[0].shape[1:]
    filler = parts[0].new_full(shape, fill)
    return torch.cat([piece for part in parts for piece in (part, filler[len(part) :])]).view(-1, *shape)
