"""Operations on boxes as tensors of (..., 4) corners: left, top, right and bottom.

They broadcast over the leading dimensions. torchvision's own would take seconds to import.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

EPSILON = 1e-7


def as_corners(centres: Tensor, sides: Tensor) -> Tensor:
    """Convert (..., 2) `centres` and `sides` (widths and heights) to (..., 4) corners."""
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the intersection over union of boxes `a` and `b`. It is 0 where neither has an area."""
    intersection, union = intersection_and_union(a, b)
    return intersection / (union + EPSILON)


def giou(a: Tensor, b: Tensor) -> Tensor:
    """Return the generalised IoU of boxes `a` and `b`, which goes on falling as disjoint boxes move apart."""
    intersection, union = intersection_and_union(a, b)
    enclosing = _area(a[..., :2].minimum(b[..., :2]), a[..., 2:].maximum(b[..., 2:]))
    return intersection / (union + EPSILON) - (enclosing - union) / (enclosing + EPSILON)


def intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the areas of the intersection and of the union of boxes `a` and `b`."""
    intersection = _area(a[..., :2].maximum(b[..., :2]), a[..., 2:].minimum(b[..., 2:]))
    return intersection, _area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - intersection


def padded(tensors: Sequence[Tensor], fill: int = 0) -> Tensor:
    """Stack `tensors`, each (objects, ...), into (tensors, most objects, ...), padding with `fill`.

    There is room for at least one object. `pad_sequence` would launch a kernel for each tensor.
    """
    shape = max(1, *map(len, tensors)), *tensors[0].shape[1:]
    filler = tensors[0].new_full(shape, fill)
    return torch.cat([rows for tensor in tensors for rows in (tensor, filler[len(tensor) :])]).view(-1, *shape)


def _area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    width, height = (bottom_right - top_left).clamp(min=0).unbind(-1)
    return width * height
