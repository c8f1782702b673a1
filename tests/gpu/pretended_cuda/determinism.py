"""Under `torch.use_deterministic_algorithms`, CUDA refuses the operations for which it has no deterministic kernel."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Each entry of the list in that function's documentation, with the operators behind it.
REFUSED = {
    "AvgPool3d": ["avg_pool3d_backward"],
    "AdaptiveAvgPool2d": ["_adaptive_avg_pool2d_backward"],
    "AdaptiveAvgPool3d": ["_adaptive_avg_pool3d_backward"],
    "AdaptiveMaxPool2d": ["adaptive_max_pool2d_backward"],
    **{f"FractionalMaxPool{n}d": [f"fractional_max_pool{n}d_backward"] for n in (2, 3)},
    **{f"MaxUnpool{n}d": [f"max_unpool{max(n, 2)}d"] for n in (1, 2, 3)},
    "interpolate": [
        *(f"upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
        *(f"_upsample_{mode}_aa_backward" for mode in ("bilinear2d", "bicubic2d")),
    ],
    **{f"ReflectionPad{n}d": [f"reflection_pad{n}d_backward"] for n in (1, 2, 3)},
    "NLLLoss": ["nll_loss2d_forward"],  # the kernel for a batch of vectors has no such check
    "CTCLoss": ["_ctc_loss_backward"],
    "EmbeddingBag": ["_embedding_bag_backward"],
    "put_": ["put_", "put"],
    "histc": ["histc"],
    "bincount": ["bincount"],
    "median": ["median"],
    "grid_sample": ["grid_sampler_2d_backward", "grid_sampler_3d_backward"],
    "scatter_reduce": ["scatter_reduce", "scatter_reduce_"],
    "resize_": [],  # only for quantized tensors
}
_OPERATORS = {operator for operators in REFUSED.values() for operator in operators}
_OPERATORS.add("_roi_align_backward")  # torchvision avoids it only where Triton is installed
_ONLY_IF = {
    "_embedding_bag_backward": lambda *arguments: arguments[8] == 2,  # the mode `max`
    "bincount": lambda tensor, weights=None, *rest: weights is not None,
    "median": lambda tensor, *dimension: bool(dimension),
    **dict.fromkeys(REFUSED["scatter_reduce"], lambda *arguments: arguments[4] == "prod"),
}


class Refusals(TorchDispatchMode):
    """Sees each operator, also those of a backward pass."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        """Raise torch's error for an operator on the list."""
        name = function.overloadpacket.__name__
        if name in _OPERATORS and _ONLY_IF.get(name, lambda *_: True)(*arguments):
            raise RuntimeError(f"{name}_cuda does not have a deterministic implementation, but you set 'torch.use_…'")
        return function(*arguments, **options or {})


def as_on_cuda():
    """A context for one GPU operation."""
    return Refusals() if torch.are_deterministic_algorithms_enabled() else contextlib.nullcontext()
