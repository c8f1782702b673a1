"""What a task offers for export to ONNX."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


def elementwise_errors(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> Tensor:
    """How far each value of `actual` is from `expected`: absolute for small values, relative for large ones."""
    pairs = [(a.double(), b.double()) for a, b in zip(expected, actual, strict=True)]
    if any(a.shape != b.shape for a, b in pairs):
        return torch.tensor([torch.inf])
    return torch.cat([((a - b).abs() / a.abs().clamp(min=1)).flatten() for a, b in pairs])


@dataclass(frozen=True)
class Graph:
    """What a task offers for export to ONNX: a module, and example inputs to trace it with."""

    module: nn.Module
    """Takes the inputs in order, and returns a tensor or a tuple of them."""
    example: Mapping[str, Tensor]
    """The inputs to trace with, by name. Their shapes are fixed in the file."""
    outputs: Sequence[str]
    """The names of the module's outputs, in order."""
    from_batch: Callable[..., Sequence[Tensor]] | None = None
    """Gives the inputs for a batch of one validation sample, so that the file is also checked on real data."""
    errors: Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor] = elementwise_errors
    """How far each of onnxruntime's results is from torch's."""
    varying: Mapping[str, str] = field(default_factory=dict)
    """For each input or output whose first dimension varies, that dimension's name."""
    padding: Mapping[str, float] = field(default_factory=dict)
    """For a module that takes a batch of one and gives any number of rows: each output's value in a spare row. The file
    then takes any batch, and gives each sample as many rows as the one with the most.
    """
    process: Callable[..., dict[str, Any]] | None = None
    """`process(run, pixels, settings)` gives an image's record, using only NumPy and Pillow. `run` maps the graph's
    input to its outputs, and `pixels` is uint8 (height, width, 3). Its source goes into the export's script.
    """
    settings: Mapping[str, Any] = field(default_factory=dict)
    """JSON values for `process`, which are kept in the file. A validation score named `threshold` replaces that key."""
