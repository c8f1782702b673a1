"""What stays as it is while the rest trains: `train/freeze`, and what the task's constructor froze."""

from collections.abc import Iterator, Sequence

from torch import nn

from runner.engine.patterns import matching
from runner.engine.task import Task


def freeze(task: Task, patterns: Sequence[str]) -> list[nn.Module]:
    """Freeze the parameters of `task` that the regexes `patterns` match.

    Returns the modules that must stay in eval mode: frozen normalisation layers, and submodules such as a teacher.
    """
    parameters = dict(task.named_parameters(remove_duplicate=False))
    frozen = matching(patterns, [*parameters, *dict(task.named_buffers(remove_duplicate=False))], "train/freeze")
    for name in frozen & parameters.keys():
        parameters[name].requires_grad_(False)
    norms = [
        module
        for name, module in task.named_modules(remove_duplicate=False)
        if getattr(module, "track_running_stats", False)
        and (f"{name}.running_mean" in frozen or {f"{name}.weight", f"{name}.bias"} <= frozen)
    ]
    # Some libraries hand out every model in eval mode, so that alone does not say that a part is not to train.
    modules = map(task.get_submodule, task._built_in_eval_mode)
    return norms + [
        module for module in modules if not any(parameter.requires_grad for parameter in module.parameters())
    ]


def train_mode(task: Task, patterns: Sequence[str]) -> None:
    """Switch `task` to train mode, but for what `patterns` or its constructor froze."""
    task.train()
    for module in freeze(task, patterns):
        module.eval()


def modules_in_eval_mode(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The names of the outermost submodules of `module` that are in eval mode, each after `prefix`."""
    for name, child in module.named_children():
        yield from modules_in_eval_mode(child, f"{prefix}{name}.") if child.training else [prefix + name]
