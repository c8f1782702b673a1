"""What becomes of a step that fails: it is skipped, or it is written to dump.pt and ends the run."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from runner.config.secrets import redact
from runner.engine.checkpoint.format import save_checkpoint, weights_state
from runner.engine.job import Job
from runner.engine.loading.loader import MicroBatch
from runner.engine.metrics import Metrics
from runner.engine.serialization import is_serializable, to_serializable
from runner.engine.step import NonFiniteError, TrainStep
from runner.errors import RunFailedError

log = logging.getLogger(__name__)


class NonFiniteGuard:
    """Handles the errors of `train_step`, as `train/nonfinite` says. Dumps go to the run directory of `job`."""

    def __init__(self, job: Job, train_step: TrainStep) -> None:
        self.job, self.train_step, self.group, self.train = job, train_step, train_step.group, train_step.config.train
        self.skipped = self.skipped_in_a_row = 0
        self._buffers = BufferBackup(train_step.task)

    def before_step(self) -> None:
        """Back up the buffers: the forward pass changes BatchNorm's statistics before anyone knows the loss."""
        self._buffers.save()

    def after_good_step(self) -> None:
        """End the count of steps that were skipped in a row."""
        self.skipped_in_a_row = 0

    def skip_or_raise(self, error: Exception, micro_batches: list[MicroBatch], step: int) -> Metrics:
        """Undo the step that raised `error` on these `micro_batches`, after `step` finished steps.

        A step that may be skipped returns the few metrics that it has. Any other is dumped, and ends the run.
        """
        self._buffers.restore()
        if not isinstance(error, NonFiniteError):
            self._annotate(error, micro_batches, step)
            raise error
        skips = self.train.nonfinite == "skip"
        self.skipped, self.skipped_in_a_row = self.skipped + 1, self.skipped_in_a_row + 1
        if skips and self.skipped_in_a_row < self.train.nonfinite_limit:
            if self.group.is_main:
                log.warning("Skipped step %d, because %s (%d skipped so far).", step + 1, error, self.skipped)
            self.train_step.skip()
            return {"lr": self.train_step.metrics["lr"]}
        by_rank = self.group.gather(_serializable(micro_batches, self.group.rank))
        where = self.group.broadcast(
            self._dump(error, [one for rank in by_rank for one in rank], step) if by_rank else ""
        )
        in_a_row = f", {self.skipped_in_a_row} steps in a row" if skips else ""
        raise RunFailedError(f"Training diverged in step {step + 1}: {error} (not finite{in_a_row}). {where}")

    def metrics(self) -> Metrics:
        """The number of steps skipped so far, in a run that skips them."""
        return {"skipped": self.skipped} if self.train.nonfinite == "skip" else {}

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint's entry for the counts of skipped steps."""
        return {"skipped": (self.skipped, self.skipped_in_a_row)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore them from the checkpoint `state`."""
        self.skipped, self.skipped_in_a_row = state.get("skipped", (0, 0))

    def _annotate(self, error: Exception, micro_batches: list[MicroBatch], step: int) -> None:
        """Add likely remedies and the dump's place to an error that this rank alone may have raised."""
        if "more than 1 value per channel" in str(error):
            error.add_note("BatchNorm got a lone sample. Set train/drop_last, or give each process a larger batch.")
        if "view size is not compatible" in str(error):
            error.add_note("If system/channels_last is on, switch it off, or use reshape in place of view.")
        if self.train_step.update.name and re.search("inplace operation|graph a second time", str(error)):
            error.add_note(
                "If an earlier update computed this tensor and has used its graph, detach it or compute it again."
            )
        if not self.group.is_from_collective(error):  # the step is not at fault, and another rank may dump it
            error.add_note(self._dump(error, _serializable(micro_batches, self.group.rank), step))

    def _dump(self, error: Exception, micro_batches: list[dict[str, Any]], step: int) -> str:
        """Write what `runner replay` needs. Returns a sentence that says where the dump is, or why there is none."""
        job, metrics = self.job, dict(self.train_step.metrics)
        try:
            state = weights_state(job.record, job.info, self.train_step.task, step) | {
                "pieces": micro_batches,  # the key that released dumps have
                "loss_weights": self.train_step.loss_weights,
                "lr": metrics.pop("lr"),
                "terms": metrics,
                "update": self.train_step.update.name,
                "error": redact(f"{type(error).__name__}: {error}"),
            }
            save_checkpoint(job.directory.dump_file, state)
        except Exception as trouble:  # such as a GPU that is unusable by now; the first error is the one to show
            return f"The step could not be dumped: {trouble}"
        return f"The step is dumped in {job.directory.dump_file}; `runner replay {job.record.id}` runs it again."


def _serializable(micro_batches: list[MicroBatch], rank: int) -> list[dict[str, Any]]:
    """A batch of a custom class is kept for reading only (`exact` is false), and is loaded again to be replayed."""
    return [
        {
            "batch": to_serializable(one.batch, None),
            "exact": is_serializable(one.batch),
            "indices": one.indices,
            "draws": one.draws,
            "weight": one.weight,
            "rank": rank,
        }
        for one in micro_batches
    ]


def _buffer_names(module: nn.Module) -> list[str]:
    """The names of the module's own buffers. `named_buffers` would leave out those that are None until a step."""
    names = [name for name, _ in module.named_buffers(recurse=False)]
    for name in sorted(set(dir(module)) - {*dir(type(module)), *vars(module), *names}):
        with suppress(AttributeError, RuntimeError):  # it is no buffer, or TorchScript does not tell
            module.get_buffer(name)
            names.append(name)
    return names


class BufferBackup:
    """A copy of the buffers of `task`, by which a failed step's changes to them are undone."""

    def __init__(self, task: nn.Module) -> None:
        self._places = [(module, name) for module in task.modules() for name in _buffer_names(module)]
        self._buffers: list[Tensor | None] = []
        self._by_type: list[tuple[list[Tensor], Tensor]] = []  # buffers and their joined values: one kernel per dtype

    def save(self) -> None:
        """Copy the buffers as they are now."""
        self._buffers, groups = [], defaultdict(list)
        for module, name in self._places:
            buffer = getattr(module, name)  # a module may replace one instead of updating it
            if buffer is not None and buffer.layout != torch.strided:  # a sparse one cannot be joined
                buffer = buffer.detach().clone()
            elif buffer is not None:
                groups[buffer.dtype, buffer.device].append(buffer.detach())
            self._buffers.append(buffer)
        self._by_type = [(group, torch.cat([buffer.flatten() for buffer in group])) for group in groups.values()]

    def restore(self) -> None:
        """Put the buffers back as they were at the latest `save`."""
        for (module, name), buffer in zip(self._places, self._buffers, strict=True):
            setattr(module, name, buffer)
        for group, values in self._by_type:
            for buffer, before in zip(group, values.split([buffer.numel() for buffer in group]), strict=True):
                if not torch.equal(buffer.flatten(), before):  # an expanded constant cannot be written to
                    buffer.copy_(before.view(buffer.shape))
