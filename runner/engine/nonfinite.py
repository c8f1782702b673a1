"""Undo what a failed step did to a module's buffers, and to other small tensors."""

import logging
from collections.abc import Mapping
from typing import Any

from runner.config.secrets import redact
from runner.engine.checkpoint.format import save_checkpoint, weights_state
from runner.engine.job import Job
from runner.engine.loading.loader import Piece
from runner.engine.metrics import Figures
from runner.engine.serialization import is_portable, portable
from runner.engine.step import NonFiniteError, Stepper
from runner.errors import RunFailedError

log = logging.getLogger(__name__)


def packed(pieces: list[Piece]) -> list[dict[str, Any]]:
    """A batch of a custom class is kept for reading only (`exact` is false), and loaded again to be replayed."""
    return [
        {"batch": portable(batch, None), "exact": is_portable(batch), "indices": indices, "weight": weight}
        for batch, indices, weight, _ in pieces
    ]


def write(job: Job, stepper: Stepper, step: int, by_rank: dict[int, list[dict[str, Any]]], error: Exception) -> str:
    """Returns a sentence that says where the dump is, or why there is none. `step` steps were finished."""
    figures = dict(stepper.figures)
    try:
        state = weights_state(job.record, job.info, stepper.task, step) | {
            "pieces": [piece | {"rank": rank} for rank, pieces in by_rank.items() for piece in pieces],
            "loss_weights": stepper.loss_weights,
            "lr": figures.pop("lr"),
            "terms": figures,
            "error": redact(f"{type(error).__name__}: {error}"),
        }
        save_checkpoint(job.directory.dump_file, state)
    except Exception as trouble:  # such as a GPU that is unusable by now; the first error is the one to show
        return f"The step could not be dumped: {trouble}"
    return f"The step is dumped in {job.directory.dump_file}; `runner replay {job.record.id}` runs it again."


class Guard:
    def __init__(self, job: Job, stepper: Stepper) -> None:
        self.job, self.stepper, self.group, self.train = job, stepper, stepper.group, stepper.config.train
        self.skipped = self.in_a_row = 0

    def step(self, pieces: list[Piece], step: int) -> Figures:
        try:
            figures = self.stepper.step(pieces, step)
            self.in_a_row = 0
        except NonFiniteError as error:
            figures = self._skip_or_fail(error, pieces, step)
        except Exception as error:
            self.explain(error, pieces, step)
            raise
        return self.counted(figures)

    def counted(self, figures: Figures) -> Figures:
        return figures | {"skipped": self.skipped} if self.train.nonfinite == "skip" else figures

    def explain(self, error: Exception, pieces: list[Piece], step: int) -> None:
        """Dump the step that raised it, and say where."""
        if "more than 1 value per channel" in str(error):
            error.add_note("BatchNorm got a lone sample. Set train/drop_last, or give each process a larger batch.")
        if "view size is not compatible" in str(error):
            error.add_note("If system/channels_last is on, switch it off, or use reshape in place of view.")
        if not self.group.lost_a_peer(error):
            error.add_note(write(self.job, self.stepper, step, {self.group.rank: packed(pieces)}, error))

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": (self.skipped, self.in_a_row)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.skipped, self.in_a_row = state.get("skipped", (0, 0))

    def _skip_or_fail(self, error: NonFiniteError, pieces: list[Piece], step: int) -> Figures:
        skips = self.train.nonfinite == "skip"
        self.skipped, self.in_a_row = self.skipped + 1, self.in_a_row + 1
        if skips and self.in_a_row < self.train.nonfinite_limit:
            if self.group.leads:
                log.warning("Skipped step %d, because %s (%d skipped so far).", step + 1, error, self.skipped)
            self.stepper.skip()
            return {"lr": self.stepper.figures["lr"]}
        by_rank = dict(enumerate(self.group.collect(packed(pieces))))
        where = self.group.share(write(self.job, self.stepper, step, by_rank, error) if by_rank else "")
        in_a_row = f", {self.in_a_row} steps in a row" if skips else ""
        raise RunFailedError(f"Training diverged in step {step + 1}: {error} (not finite{in_a_row}). {where}")
