"""Find the tensors in a batch or a record of any structure, and move them between devices."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset


def map_tensors(value: Any, change: Callable[[Tensor], Tensor], other: Callable[[Any], Any] = lambda same: same) -> Any:
    """Copy `value`, with `change` applied to the tensors in its lists, tuples, dicts, dataclasses and plain objects.

    Whatever else it holds goes through `other`.
    """
    clones: dict[int, Any] = {}  # objects may refer to each other

    def mapped(part: Any) -> Any:
        if isinstance(part, Tensor):
            return change(part)
        if isinstance(part, Mapping):
            changed = copy.copy(part) if isinstance(part, MutableMapping) else {}
            changed.update({key: mapped(item) for key, item in part.items()})
            return changed
        if isinstance(part, list | tuple):
            items = [mapped(item) for item in part]
            return type(part)(*items) if hasattr(part, "_fields") else type(part)(items)
        if not (names := _fields_of(part)):
            return other(part)
        if id(part) not in clones:
            clones[id(part)] = clone = copy.copy(part)
            for name in names:
                object.__setattr__(clone, name, mapped(getattr(part, name)))
        return clones[id(part)]

    try:
        return mapped(value)
    finally:
        clones.clear()  # `mapped` refers to itself, and would keep their memory until the next garbage collection


def _fields_of(value: Any) -> list[str]:
    """The fields of a dataclass, or all attributes of a plain object that has a tensor among them and no `to`."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value)]
    attributes = getattr(value, "__dict__", None)
    if type(attributes) is not dict or isinstance(value, Dataset) or callable(value) or hasattr(type(value), "to"):
        return []
    return list(attributes) if any(isinstance(item, Tensor) for item in attributes.values()) else []


def to_device(value: Any, device: torch.device, consumer: "torch.cuda.Stream | None" = None) -> Any:
    """Move the tensors in `value` to `device`: those that `map_tensors` finds, and whatever has a `to` method.

    Where they are copied on one CUDA stream and used on another, `consumer` is the one that uses them.
    """

    def move_tensor(tensor: Tensor) -> Tensor:
        moved = tensor.to(device, non_blocking=device.type == "cuda")
        if consumer is not None and moved.layout == torch.strided:
            moved.record_stream(consumer)
        return moved

    def move_other(item: Any) -> Any:
        if not callable(getattr(item, "to", None)):
            return item
        with nullcontext() if consumer is None else torch.cuda.stream(consumer):  # its tensors cannot be marked
            return item.to(device)

    return map_tensors(value, move_tensor, move_other)


def to_host(records: Any) -> Any:
    """Move the tensors in the `records` that `predict` returned to the CPU, where `score` and JSON take them.

    Those in half precision become float32, with the same values: NumPy has no bf16, and a sum in fp16 overflows.
    """

    def widen(tensor: Tensor) -> Tensor:
        return tensor.cpu().float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.cpu()

    return map_tensors(records, widen, lambda item: to_device(item, torch.device("cpu")))
