"""Run a dumped step again, and find where it first stops being finite."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from runner.config.settings import Settings
from runner.engine.loading.datasets import open_split
from runner.engine.loading.loader import Fetcher, load_batches
from runner.engine.loading.sampler import BatchIndices
from runner.engine.losses import as_terms, weighted_sum
from runner.engine.optim.freezing import train_mode
from runner.engine.randomness.tasks import seed_task
from runner.engine.step import step_labels
from runner.engine.task import calls_of
from runner.engine.tensors import to_device
from runner.engine.trained import Trained, rebuild
from runner.errors import InputError
from runner.store.directory import RunDirectory

TASK_ITSELF = "(the task's own forward)"


@dataclass
class Finding:
    """What replaying a dumped step showed."""

    step: int
    error: str
    """What the run failed with."""
    lr: float
    samples: list[int] = field(default_factory=list)
    terms: dict[str, float] = field(default_factory=dict)
    kind: str | None = None
    """`output` or `gradient`; None if everything was finite this time."""
    module: str | None = None
    operation: str | None = None
    bad_batch: bool = False
    """The batch itself holds a NaN or an infinity."""
    update: str | None = None
    """The update that failed, in a task that has several."""


def replay(run: RunDirectory, settings: Settings) -> Finding:
    """Run the dumped step of `run` again, with `settings` laid over its config.

    An error that the step raises again is passed on, with its traceback.
    """
    if not run.dump_file.exists():
        raise InputError(f"Run {run.path.name} has no dump to replay. Only a step that fails leaves one.")
    trained = rebuild(run.dump_file, run, settings)
    task, state, config = trained.task, trained.state, trained.config
    placement = trained.placed()
    device = placement.device(0)
    train_mode(task, config.train.freeze)
    finding, tracer, rank = Finding(state["step"] + 1, state["error"], state["lr"]), Tracer(task), None
    finding.update = state.get("update")
    calls = calls_of(task)
    *earlier, call = calls[: calls.index({"update": finding.update}) + 1] if finding.update else calls
    for micro_batch in state["pieces"]:
        batch = micro_batch["batch"] if micro_batch["exact"] else _load_again(trained, micro_batch)
        if micro_batch["rank"] != rank:
            rank = micro_batch["rank"]
            task.load_state_dict(state["model"])
            seed_task(task, *step_labels(config.train.seed, state["step"], rank, finding.update), device=device)
        finding.samples, finding.bad_batch = micro_batch["indices"], not _is_finite(micro_batch["batch"])
        batch = to_device(batch, device)
        with placement.autocast():
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                for other in earlier:  # for what they leave to this one
                    task(batch, **other)
            tracer.reset()
            terms = as_terms(task(batch, **call))
            loss = weighted_sum(terms, state["loss_weights"])
        finding.terms = {name: term.item() for name, term in terms.items()}
        if not loss.isfinite():
            finding.kind, finding.module = "output", tracer.first_output or TASK_ITSELF
            break
        loss.backward()
        if tracer.first_gradient:
            finding.kind, (finding.module, finding.operation) = "gradient", tracer.first_gradient
            break
    return finding


class Tracer:
    """Hooks into `task` to find the first module whose output, or whose part of the backward pass, is not finite."""

    def __init__(self, task: nn.Module) -> None:
        self.reset()
        for name, module in task.named_modules():
            module.register_forward_pre_hook(functools.partial(self._enter, name or TASK_ITSELF))
            module.register_forward_hook(self._leave)

    def reset(self) -> None:
        """Forget what was found, before the next micro-batch."""
        self.first_output: str | None = None
        self.first_gradient: tuple[str, str] | None = None
        self._inside: list[str] = []
        self._claimed: set[Any] = set()

    def _enter(self, name: str, module: nn.Module, arguments: Any) -> None:
        if self._inside:
            self._claim(arguments)  # what computed them belongs to the caller
        self._inside.append(name)

    def _leave(self, module: nn.Module, arguments: Any, output: Any) -> None:
        if self.first_output is None and not _is_finite(output):
            self.first_output = self._inside[-1]
        self._claim(output)
        self._inside.pop()

    def _claim(self, values: Any) -> None:
        waiting: list[Any] = [tensor.grad_fn for tensor in _tensors(values)]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._claimed:
                self._claimed.add(node)
                node.register_hook(functools.partial(self._check_gradient, self._inside[-1], node.name()))
                waiting += [following for following, _ in node.next_functions]

    def _check_gradient(self, module: str, operation: str, produced: Any, received: Any) -> None:
        if self.first_gradient is None and not _is_finite(produced):
            self.first_gradient = module, operation


def _load_again(trained: Trained, dumped: dict[str, Any]) -> Any:
    seed, progress = trained.config.train.seed, trained.task.progress
    split = open_split(trained.task, "train", seed)
    assert split
    if split.is_stream:
        raise InputError(
            "The batch came from a stream and is of a class that a dump cannot hold. Use dicts of tensors."
        )
    draws, others = dumped.get("draws") or (dumped["indices"], {})
    fetcher = Fetcher(split, trained.task.collate, seed)
    wanted = BatchIndices(progress.step, progress.epoch, [(draws, 1)], [others])
    with (
        torch.random.fork_rng([]),  # an earlier micro-batch has advanced the generator, and so it stays
        load_batches(fetcher, [wanted], 0, False, trained.config.system.load_timeout) as loaded,
    ):
        return next(loaded)[0].batch


def _tensors(values: Any) -> Iterator[Tensor]:
    """The tensors in `values`, which may be nested in lists, tuples and dicts."""
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, Mapping | list | tuple):
        for item in values.values() if isinstance(values, Mapping) else values:
            yield from _tensors(item)


def _is_finite(values: Any) -> bool:
    return all(tensor.to_dense().isfinite().all() for tensor in _tensors(values))
