"""Find and build the optimizer."""

import inspect

import torch
from torch import nn
from torch.optim import Optimizer

from runner.config.merged import Config
from runner.config.settings import Settings
from runner.engine.importing import import_class
from runner.errors import InputError, suggest

TORCH_OPTIMIZERS = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}


def find(name: str, settings: Settings) -> type[Optimizer]:
    if name in TORCH_OPTIMIZERS:
        return TORCH_OPTIMIZERS[name]
    setting = settings["optim/name"]
    if ":" not in name:
        raise InputError(
            f"optim/name = {name} ({setting.origin}) is not in torch.optim. {suggest(name, TORCH_OPTIMIZERS)} "
            "Any other optimizer is written package.module:Class."
        )
    found = import_class(name, setting.base, "optim/name")
    if not issubclass(found, Optimizer):
        raise InputError(f"optim/name = {name} is not an optimizer. Derive the class from torch.optim.Optimizer.")
    return found


def build(cls: type[Optimizer], config: Config, task: nn.Module) -> Optimizer:
    weights = [weight for weight in task.parameters() if weight.requires_grad]
    if not weights:
        raise InputError("No weight is left to train. Narrow train/freeze, or give the task parameters.")
    try:
        return cls(weights, lr=config.optim.lr, **config.optimizer_arguments)  # type: ignore[call-arg]
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"optim/name = {config.optim.name} cannot be built: {error}. Change [optim] to suit."
        ) from None


def needs_closure(optimizer: Optimizer) -> bool:
    """L-BFGS and its like compute the loss several times in a step."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
