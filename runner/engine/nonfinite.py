"""Undo what a failed step did to a module's buffers, and to other small tensors."""

import logging
from collections.abc import Mapping
from typing import Any

from runner.config.secrets import redact
from runner.engine.checkpoint.format import save_checkpoint, weights_state
from runner.engine.job import Job
from runner.engine.loading.loader import MicroBatch
from runner.engine.metrics import Metrics
from runner.engine.serialization import is_serializable, to_serializable
from runner.engine.step import NonFiniteError, TrainStep
from runner.errors import RunFailedError

log = logging.getLogger(__name__)


def packed(micro_batches: list[MicroBatch]) -> list[dict[str, Any]]:
    """A batch of a custom class is kept for reading only (`exact` is false), and loaded again to be replayed."""
    return [
        {"batch": to_serializable(batch, None), "exact": is_serializable(batch), "indices": indices, "weight": weight}
        for batch, indices, weight, _ in micro_batches
    ]


def write(
    job: Job, train_step: TrainStep, step: int, by_rank: dict[int, list[dict[str, Any]]], error: Exception
) -> str:
    """Returns a sentence that says where the dump is, or why there is none. `step` steps were finished."""
    metrics = dict(train_step.metrics)
    try:
        state = weights_state(job.record, job.info, train_step.task, step) | {
            "pieces": [
                micro_batch | {"rank": rank} for rank, micro_batches in by_rank.items() for micro_batch in micro_batches
            ],
            "loss_weights": train_step.loss_weights,
            "lr": metrics.pop("lr"),
            "terms": metrics,
            "error": redact(f"{type(error).__name__}: {error}"),
        }
        save_checkpoint(job.directory.dump_file, state)
    except Exception as trouble:  # such as a GPU that is unusable by now; the first error is the one to show
        return f"The step could not be dumped: {trouble}"
    return f"The step is dumped in {job.directory.dump_file}; `runner replay {job.record.id}` runs it again."


class NonFiniteGuard:
    def __init__(self, job: Job, train_step: TrainStep) -> None:
        self.job, self.train_step, self.group, self.train = job, train_step, train_step.group, train_step.config.train
        self.skipped = self.in_a_row = 0

    def step(self, micro_batches: list[MicroBatch], step: int) -> Metrics:
        try:
            metrics = self.train_step.step(micro_batches, step)
            self.in_a_row = 0
        except NonFiniteError as error:
            metrics = self._skip_or_fail(error, micro_batches, step)
        except Exception as error:
            self.explain(error, micro_batches, step)
            raise
        return self.counted(metrics)

    def counted(self, metrics: Metrics) -> Metrics:
        return metrics | {"skipped": self.skipped} if self.train.nonfinite == "skip" else metrics

    def explain(self, error: Exception, micro_batches: list[MicroBatch], step: int) -> None:
        """Dump the step that raised it, and say where."""
        if "more than 1 value per channel" in str(error):
            error.add_note("BatchNorm got a lone sample. Set train/drop_last, or give each process a larger batch.")
        if "view size is not compatible" in str(error):
            error.add_note("If system/channels_last is on, switch it off, or use reshape in place of view.")
        if not self.group.lost_a_peer(error):
            error.add_note(write(self.job, self.train_step, step, {self.group.rank: packed(micro_batches)}, error))

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": (self.skipped, self.in_a_row)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.skipped, self.in_a_row = state.get("skipped", (0, 0))

    def _skip_or_fail(self, error: NonFiniteError, micro_batches: list[MicroBatch], step: int) -> Metrics:
        skips = self.train.nonfinite == "skip"
        self.skipped, self.in_a_row = self.skipped + 1, self.in_a_row + 1
        if skips and self.in_a_row < self.train.nonfinite_limit:
            if self.group.is_main:
                log.warning("Skipped step %d, because %s (%d skipped so far).", step + 1, error, self.skipped)
            self.train_step.skip()
            return {"lr": self.train_step.metrics["lr"]}
        by_rank = dict(enumerate(self.group.gather(packed(micro_batches))))
        where = self.group.broadcast(write(self.job, self.train_step, step, by_rank, error) if by_rank else "")
        in_a_row = f", {self.in_a_row} steps in a row" if skips else ""
        raise RunFailedError(f"Training diverged in step {step + 1}: {error} (not finite{in_a_row}). {where}")
