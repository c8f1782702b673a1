"""Find and build the optimizers: one for each named group of weights, and one for the rest."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from runner.config.merged import Config
from runner.config.settings import Settings
from runner.config.standard import GroupSection
from runner.engine.code.importer import import_class
from runner.engine.patterns import matching
from runner.engine.task import Task
from runner.errors import InputError, suggest

MAIN = "optim"
_FUSABLE = (Adam, AdamW, SGD)
TORCH_OPTIMIZERS = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}


def find(name: str, key: str, settings: Settings) -> type[Optimizer]:
    if name in TORCH_OPTIMIZERS:
        return TORCH_OPTIMIZERS[name]
    if ":" not in name:
        raise InputError(
            f"{key} = {name} ({settings[key].origin}) is not in torch.optim. {suggest(name, TORCH_OPTIMIZERS)} "
            "Any other optimizer is written package.module:Class."
        )
    found = import_class(name, settings[key].base, key)
    if not issubclass(found, Optimizer):
        raise InputError(f"{key} = {name} is not an optimizer. Derive the class from torch.optim.Optimizer.")
    return found


class Optimizers:
    def __init__(self, classes: Mapping[str, type[Optimizer]], config: Config, task: Task, fused: bool = False) -> None:
        """`classes` is by section: `optim`, and each `optim.GROUP`. With `fused`, those that can be are."""
        self._all: dict[str, Optimizer] = {}
        self._rates: dict[str, float] = {}
        for section, weights in _divide(config, task).items():
            arguments = config.optimizer_arguments(section)
            if classes[section] is classes[MAIN]:
                arguments = config.optimizer_arguments(MAIN) | arguments
            self._rates[section] = arguments.setdefault("lr", config.optim.lr)
            if fused and _can_fuse(classes[section], arguments, task):
                arguments["fused"] = True
            self._all[section] = _build(classes[section], section, weights, arguments, config.optim.no_decay)
        self.needs_closure = any(map(_needs_closure, self._all.values()))
        self.can_be_halted = fused and all(type(one) in _FUSABLE and one.defaults["fused"] for one in self)
        """Whether a flag on the device can hold back their steps."""
        self._labels = {section: section.replace(MAIN, "lr", 1).replace(".", "/", 1) for section in self._all}
        # torch wraps each step in a profiler range and in hooks, which is a twentieth of a small model's step.
        torchs = [one for one in self if type(one) in TORCH_OPTIMIZERS.values()]
        self._plain_steps = {one: getattr(type(one).step, "__wrapped__", None) for one in torchs}
        self._settle()
        if self.needs_closure and (len(self._all) > 1 or config.train.precision == "fp16"):
            raise InputError("optim/name: an optimizer such as L-BFGS works with neither named groups nor fp16.")

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self._all.values())

    def scale_rates(self, factor: float) -> dict[str, float]:
        """Returns the rates as figures: `lr`, and `lr/GROUP`."""
        rates: dict[str, float] = {}
        for section, optimizer in self._all.items():
            rate = float(self._rates[section] * factor)
            rates.setdefault("lr", rate)
            rates[self._labels[section]] = rate
            for group in optimizer.param_groups:
                group["lr"] = rate
        return rates

    def step(self, closure: Callable[[], float]) -> None:
        for optimizer in self._all.values():
            if self.needs_closure:
                optimizer.step(closure)
            elif (plain := self._plain_steps.get(optimizer)) and not _is_observed():
                plain(optimizer)
            else:
                optimizer.step()

    def step_unless(self, halted: Tensor) -> None:
        """A fused step changes nothing while `found_inf` is 1, which is how torch skips fp16's overflows."""
        for optimizer in self._all.values():
            vars(optimizer)["found_inf"] = halted
            try:
                optimizer.step()
            finally:
                del vars(optimizer)["found_inf"]

    def state_dict(self) -> dict[str, Any]:
        states = {section: optimizer.state_dict() for section, optimizer in self._all.items()}
        return {"optimizer": states.pop(MAIN, None), "group_optimizers": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for section, optimizer in self._all.items():
            saved = state["optimizer"] if section == MAIN else state["group_optimizers"][section]
            if "fused" in optimizer.defaults:  # the run may have begun on another kind of device
                groups = [group | {"fused": optimizer.defaults["fused"]} for group in saved["param_groups"]]
                saved = saved | {"param_groups": groups}
            optimizer.load_state_dict(saved)
        self._settle()

    def _settle(self) -> None:
        """Fused kernels need each weight's state laid out like the weight, and SGD's momentum for all or for none."""
        for optimizer in self:
            for group in (group for group in optimizer.param_groups if group.get("fused")):
                for weight in group["params"]:
                    if type(optimizer) is SGD and group["momentum"] and not group["dampening"]:
                        optimizer.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
                    state = optimizer.state.get(weight, {})
                    for key, value in state.items():
                        if (
                            isinstance(value, Tensor)
                            and value.shape == weight.shape
                            and value.stride() != weight.stride()
                        ):
                            state[key] = torch.empty_like(weight).copy_(value)


def _is_observed() -> bool:
    return bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks or torch._C._autograd._profiler_enabled())


def _can_fuse(cls: type[Optimizer], arguments: dict[str, Any], task: Task) -> bool:
    chosen = {"fused", "foreach", "differentiable"} & arguments.keys() or arguments.get("dampening")
    sparse = any(getattr(module, "sparse", False) is True for module in task.modules())
    return cls in _FUSABLE and not (chosen or sparse or any(weight.is_complex() for weight in task.parameters()))


def _divide(config: Config, task: Task) -> dict[str, list[nn.Parameter]]:
    """The weights to train, by section."""
    named = dict(task.named_parameters(remove_duplicate=False))
    trainable = {id(weight): name for name, weight in reversed(named.items()) if weight.requires_grad}
    if not trainable:
        raise InputError("No weight is left to train. Narrow train/freeze, or give the task parameters.")
    offered = {name.lower(): list(weights) for name, weights in task.parameter_groups().items()}
    owners: dict[int, str] = {}
    for section, group in config.named.items():
        if not isinstance(group, GroupSection):
            continue
        label = section.partition(".")[2]
        if not group.match and label not in offered:
            hint = f"The task's own groups: {suggest(label, offered)} " if offered else ""
            raise InputError(f"[{section}] is no group of the task. {hint}Or choose its weights with {section}/match.")
        chosen = [named[n] for n in matching(group.match, named, f"{section}/match")] if group.match else offered[label]
        if not (members := {id(weight) for weight in chosen} & trainable.keys()):
            raise InputError(f"[{section}] has no weight to train. Remove the group, or narrow train/freeze.")
        if twice := sorted(members & owners.keys(), key=trainable.__getitem__):
            raise InputError(
                f"{trainable[twice[0]]} is in both [{owners[twice[0]]}] and [{section}]. Narrow one's match."
            )
        owners |= dict.fromkeys(members, section)
    divided: dict[str, list[nn.Parameter]] = {MAIN: []}
    for weight in task.parameters():
        if weight.requires_grad:
            divided.setdefault(owners.get(id(weight), MAIN), []).append(weight)
    return {section: weights for section, weights in divided.items() if weights}


def _build(
    cls: type[Optimizer], section: str, weights: list[nn.Parameter], arguments: dict[str, Any], no_decay: bool
) -> Optimizer:
    groups: list[dict[str, Any]] = [{"params": weights}]
    if no_decay:  # the weights of norms, and all biases, have one dimension
        groups = [
            {"params": [w for w in weights if w.ndim > 1]},
            {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
        ]
    try:
        return cls([group for group in groups if group["params"]] if no_decay else weights, **arguments)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"The {cls.__name__} of [{section}] cannot be built: {error}. Change [{section}] to suit."
        ) from None


def _needs_closure(optimizer: Optimizer) -> bool:
    """L-BFGS and its like compute the loss several times in a step."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
