"""Detection data: where it comes from, its samples and batches, and a report on it.

`Batch` and `Sample` are imported on first use, so that `runner data` does not load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.data.detection.dataset import Batch, Sample

__all__ = ["Batch", "Sample"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("runner.data.detection.dataset"), name)
