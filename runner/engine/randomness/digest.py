"""Hash a sample or a batch of any type by its contents, to tell whether two loads gave the same."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch

from runner.engine.randomness.references import own_attributes

_DEEPEST = 8  # a sample may refer back to its whole data set
_MOST_PARTS = 20_000


def digest(value: Any) -> bytes:
    """A hash of the tensors, arrays, images, numbers and text in `value`."""
    hashed = hashlib.blake2b()
    for part in islice(_parts(value, _DEEPEST), _MOST_PARTS):
        hashed.update(part)
    return hashed.digest()


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    yield type(value).__name__.encode()
    inner: Any = ()
    if isinstance(value, str | bytes | bytearray | int | float | complex | np.generic | PurePath):
        yield repr(value).encode(errors="backslashreplace")
    elif isinstance(value, torch.Tensor):
        if value.is_nested or value.is_quantized or value.layout != torch.strided:
            inner = (
                value.unbind() if value.is_nested else [value.dequantize()] if value.is_quantized else _sparse(value)
            )
        else:
            plain = value.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
            flat = plain.reshape(-1).clone(memory_format=torch.contiguous_format)
            yield repr(plain.shape).encode() + flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        inner = value.ravel().tolist()
    elif isinstance(value, np.ndarray) or hasattr(type(value), "__array_interface__"):  # such as a PIL image
        array = np.asarray(value)
        yield repr(array.shape).encode() + array.tobytes()
    elif hasattr(type(value), "to_numpy"):  # such as a row of a pandas table
        inner = [value.to_numpy()]
    elif isinstance(value, Mapping):
        inner = value.items()
    elif isinstance(value, list | tuple):
        inner = value
    elif isinstance(value, set | frozenset):
        inner = sorted(digest(item) for item in value)
    elif not isinstance(value, type | ModuleType | torch.utils.data.Dataset):
        inner = own_attributes(value).values()
    for item in inner if depth else ():
        yield from _parts(item, depth - 1)


def _sparse(tensor: torch.Tensor) -> list[torch.Tensor]:
    tensor = tensor.to_sparse_coo().coalesce()
    return [tensor.indices(), tensor.values()]
