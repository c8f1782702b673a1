"""dump.pt: a step that failed, with what is needed to run it again."""

from typing import Any

from runner.config.secrets import redact
from runner.engine import checkpoints
from runner.engine.batches import Piece
from runner.engine.job import Job
from runner.engine.portable import is_portable, portable
from runner.engine.step import Stepper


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
        state = checkpoints.weights_state(job.record, job.info, stepper.task, step) | {
            "pieces": [piece | {"rank": rank} for rank, pieces in by_rank.items() for piece in pieces],
            "loss_weights": stepper.loss_weights,
            "lr": figures.pop("lr"),
            "terms": figures,
            "error": redact(f"{type(error).__name__}: {error}"),
        }
        checkpoints.save(job.directory.dump_file, state)
    except Exception as trouble:  # such as a GPU that is unusable by now; the first error is the one to show
        return f"The step could not be dumped: {trouble}"
    return f"The step is dumped in {job.directory.dump_file}; `runner replay {job.record.id}` runs it again."
