"""Run a task in half precision, without breaking code that works in float32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


def needs_fallbacks(model: nn.Module, names: set[str]) -> bool:
    """Whether a `model` whose code uses these `names` may make a call that `Float32Fallbacks` mends."""
    named = names & {"numpy", "np", "cpu", "binary_cross_entropy", "BCELoss"}
    return bool(named) or any(isinstance(module, nn.BCELoss) for module in model.modules())


class Float32Fallbacks(TorchFunctionMode):
    """Makes the calls that half precision refuses work as they do in float32. No other call's result changes.

    NumPy has no bf16 and cannot read a GPU's memory, and CUDA's autocast refuses `binary_cross_entropy`.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        """Make one call of a torch `function`, with its `arguments` and `options`. `types` is not used."""
        options = options or {}
        if function is Tensor.numpy or function is Tensor.__array__:
            tensor = arguments[0].cpu()
            arguments = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor, *arguments[1:])
        elif function is F.binary_cross_entropy:
            with torch.autocast(arguments[0].device.type, enabled=False):
                return function(*map(_widened, arguments), **{key: _widened(value) for key, value in options.items()})
        return function(*arguments, **options)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16) else value


@contextmanager
def autocast(kind: str, dtype: torch.dtype | None, fallbacks: bool) -> Iterator[None]:
    """Run the block on a device of this `kind` in `dtype`, or else in float32, with `Float32Fallbacks` if `fallbacks`.

    An error that the same code would not meet on the CPU in float32 gets a note with the remedy.
    """
    try:
        with (
            torch.autocast(kind, dtype) if dtype else nullcontext(),
            Float32Fallbacks() if dtype and fallbacks else nullcontext(),
        ):
            yield
    except (RuntimeError, TypeError) as error:
        message = str(error).lower()
        if dtype and any(word in message for word in ("bfloat16", "half", "autocast")):
            error.add_note(
                "The task runs in half precision. Call .float() on that tensor, or set train/precision=fp32."
            )
        elif kind != "cpu" and "same device" in message:
            error.add_note(
                "The runner moves only the batch, the parameters and the buffers. Keep a constant tensor in a buffer "
                "(register_buffer), and make a new one with device=x.device."
            )
        raise
