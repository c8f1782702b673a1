"""`train/freeze`: weights that stay as they are."""

from collections.abc import Sequence

from torch import nn

from runner.engine.patterns import matching


def freeze(task: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Returns the frozen normalisation layers, which must stay in eval mode to keep their statistics."""
    if not patterns:
        return []
    weights = dict(task.named_parameters(remove_duplicate=False))
    frozen = matching(patterns, [*weights, *dict(task.named_buffers(remove_duplicate=False))], "train/freeze")
    for name in frozen & weights.keys():
        weights[name].requires_grad_(False)
    return [
        module
        for name, module in task.named_modules(remove_duplicate=False)
        if getattr(module, "track_running_stats", False)
        and (f"{name}.running_mean" in frozen or {f"{name}.weight", f"{name}.bias"} <= frozen)
    ]
