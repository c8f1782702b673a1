"""What a task offers for export to ONNX."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


def elementwise_errors(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> Tensor:
    """Absolute for small values, and relative for large ones."""
    pairs = [(a.double(), b.double()) for a, b in zip(expected, actual, strict=True)]
    if any(a.shape != b.shape for a, b in pairs):
        return torch.tensor([torch.inf])
    return torch.cat([((a - b).abs() / a.abs().clamp(min=1)).flatten() for a, b in pairs])


@dataclass(frozen=True)
class Graph:
    module: nn.Module
    """Takes the inputs in order, and returns a tensor or a tuple of them."""
    example: Mapping[str, Tensor]
    """By name, the inputs to trace with. Their shapes are fixed in the file."""
    outputs: Sequence[str]
    from_batch: Callable[..., Sequence[Tensor]] | None = None
    """Gives the inputs for a batch of one validation sample, so that the file is also checked on real data."""
    errors: Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor] = elementwise_errors
    """How far each of onnxruntime's results is from torch's."""
    varying: Mapping[str, str] = field(default_factory=dict)
    """For each input or output whose first dimension varies, that dimension's name."""
