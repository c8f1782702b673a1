"""How much boxes overlap, with broadcasting over corners of (..., 4). torchvision's would cost seconds to import."""

from collections.abc import Sequence

import torch
from torch import Tensor

EPSILON = 1e-7


def as_corners(centres: Tensor, sides: Tensor) -> Tensor:
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)


def iou(a: Tensor, b: Tensor) -> Tensor:
    intersection, union = intersection_and_union(a, b)
    return intersection / (union + EPSILON)


def giou(a: Tensor, b: Tensor) -> Tensor:
    """The generalised IoU, which goes on falling as disjoint boxes move apart."""
    intersection, union = intersection_and_union(a, b)
    enclosing = _area(a[..., :2].minimum(b[..., :2]), a[..., 2:].maximum(b[..., 2:]))
    return intersection / (union + EPSILON) - (enclosing - union) / (enclosing + EPSILON)


def intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    intersection = _area(a[..., :2].maximum(b[..., :2]), a[..., 2:].minimum(b[..., 2:]))
    return intersection, _area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - intersection


def padded(tensors: Sequence[Tensor], fill: int = 0) -> Tensor:
    """Parts of (objects, ...) as (parts, most objects, ...), with room for at least one object.

    `pad_sequence` would launch a kernel for each part.
    """
    shape = max(1, *map(len, tensors)), *tensors[0].shape[1:]
    filler = tensors[0].new_full(shape, fill)
    return torch.cat([rows for tensor in tensors for rows in (tensor, filler[len(tensor) :])]).view(-1, *shape)


def _area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    width, height = (bottom_right - top_left).clamp(min=0).unbind(-1)
    return width * height
