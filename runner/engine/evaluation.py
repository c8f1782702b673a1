"""Score a task on a split, each sample once and in order, and draw its images."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from runner.config.merged import Config
from runner.engine.devices import Placement
from runner.engine.distributed.exchange import share_extra_state
from runner.engine.distributed.group import SINGLE_PROCESS, Group
from runner.engine.drawings import Drawings, drawings_of
from runner.engine.loading.datasets import Split
from runner.engine.loading.kept import KeptWorkers
from runner.engine.loading.loader import Fetcher, MicroBatch, load_batches
from runner.engine.loading.sampler import BatchIndices, evaluation_indices
from runner.engine.losses import all_terms, final_weights, weighted_sum
from runner.engine.randomness.tasks import seed_task
from runner.engine.task import Scores, Task, defines
from runner.engine.tensors import to_device, to_host
from runner.errors import InputError
from runner.system.heartbeat import Heartbeat
from runner.system.watchdog import WaitAbandoned


@dataclass(frozen=True)
class Evaluation:
    """The result of scoring one split."""

    scores: Scores
    """They are the same on every rank."""
    records: list[dict[str, Any]]
    """What `predict` returned for each sample. Only rank 0 has them, and only of the split's first set."""


@dataclass(frozen=True)
class Evaluator:
    """Scores a task on one split, with the batches dealt out over the ranks. It leaves the task in eval mode."""

    task: Task
    split: Split
    config: Config
    placement: Placement
    group: Group = SINGLE_PROCESS
    kept: KeptWorkers | None = None
    """Where its workers stay from one evaluation to the next. Without it, they end with each."""

    @property
    def batch_size(self) -> int:
        """`eval/batch_size`, or else the size of a micro-batch in training."""
        train = self.config.train
        return self.config.eval.batch_size or math.ceil(train.batch_size / self.placement.processes / train.accumulate)

    def score(self, limit: int | None = None) -> Scores:
        """Return the scores on at most `limit` samples. Every rank must call it."""
        evaluation = self.evaluate(limit)
        assert evaluation
        return evaluation.scores

    def evaluate(self, limit: int | None = None, interrupted: Callable[[], int] | None = None) -> Evaluation | None:
        """Predict on at most `limit` samples, and score the records. Every rank must call it.

        `interrupted` is asked before each batch. If it says yes on any rank, all of them return None. Without it, a
        signal during a wait for a batch raises `WaitAbandoned`.
        """
        evaluation = self._evaluate_own(limit, interrupted)
        for name, other in self.split.others.items():
            if not (evaluation and (more := replace(self, split=other).evaluate(limit, interrupted))):
                return None
            evaluation.scores.update({f"{name}/{score}": value for score, value in more.scores.items()})
        return evaluation

    def _evaluate_own(self, limit: int | None, interrupted: Callable[[], int] | None) -> Evaluation | None:
        indices = evaluation_indices(self.split.size, self.batch_size, limit, self.group.rank, self.group.world_size)
        self.task.eval()
        self.group.broadcast_buffers(self.task)
        share_extra_state(self.task, self.group)
        own: list[tuple[int, float, list[dict[str, Any]]]] = []
        workers = min(self.placement.workers, len(indices))
        heartbeat = Heartbeat(f"Scoring {self.split.name}", "batches", len(indices))
        try:
            with self._load(indices, workers) as loaded:
                for (micro_batch,) in loaded:
                    if interrupted and interrupted():
                        break
                    own.append((micro_batch.indices[0], *self._evaluate_batch(micro_batch)))
                    if self.group.is_main:
                        heartbeat.add()
        except WaitAbandoned:
            if not interrupted:
                raise
        if self.group.all_reduce_max(len(own) < len(indices))[0]:
            return None
        batches = sorted(batch for rank in self.group.gather(own) for batch in rank)
        scores, records = {}, [record for _, _, some in batches for record in some]
        if self._wants_loss:
            scores["loss"] = sum(loss for _, loss, _ in batches)
        if self._predicts and self.group.is_main:
            scores |= as_scores(self.task.score(records))
        return Evaluation(self.group.broadcast(scores), records)

    def draw(self) -> Drawings:
        """Return the task's images of one batch. It is always the same one, so that they can be compared."""
        if not defines(type(self.task), "draw"):
            return {}
        self.task.eval()
        try:
            with self._load(evaluation_indices(self.split.size, self.batch_size, self.batch_size), workers=0) as loaded:
                (micro_batch,) = next(loaded)
        except WaitAbandoned:  # the loader has said so, and the run pauses next
            return {}
        with torch.no_grad(), self.placement.autocast():
            return drawings_of(self.task.draw, self._on_device(micro_batch))

    @property
    def _predicts(self) -> bool:
        return defines(type(self.task), "score")

    @property
    def _wants_loss(self) -> bool:
        label = self.split.name.partition("/")[2]
        return self.config.eval.metric in ("loss", f"{label}/loss") or not self._predicts

    @functools.cached_property
    def _fetcher(self) -> Fetcher:
        return Fetcher(self.split, self.task.collate, self.config.train.seed)

    def _load(self, indices: list[BatchIndices], workers: int) -> AbstractContextManager[Iterator[list[MicroBatch]]]:
        on_gpu = self.placement.kind == "cuda"
        timeout = self.config.system.load_timeout
        load = functools.partial(load_batches, self._fetcher, workers=workers, pin=on_gpu, timeout=timeout)
        return self.kept.batches(self.split.name, indices, load) if self.kept and workers else load(indices)

    def _on_device(self, micro_batch: MicroBatch) -> Any:
        device = self.placement.device(self.group.local_rank)
        seed_task(self.task, self.config.train.seed, "evaluate", micro_batch.indices[0], device=device)
        return to_device(micro_batch.batch, device)

    def _evaluate_batch(self, micro_batch: MicroBatch) -> tuple[float, list[dict[str, Any]]]:
        """The batch's part of the split's loss, and its records."""
        batch, loss, records = self._on_device(micro_batch), 0.0, []
        with torch.no_grad(), self.placement.autocast():
            if self._predicts:
                records = self.task.predict(batch)
                if not isinstance(records, list) or len(records) != len(micro_batch.indices):
                    found = f"{len(records)} records" if isinstance(records, list) else f"a {type(records).__name__}"
                    raise InputError(
                        f"The task's predict returned {found} for {len(micro_batch.indices)} samples. "
                        "Return a list with one record for each sample."
                    )
            if self._wants_loss:
                sums = (weighted_sum(terms, final_weights(self.config)) for terms in self._terms(batch))
                loss = micro_batch.weight * sum(total.item() for total in sums)
        return loss, to_host(records)

    def _terms(self, batch: Any) -> list[Mapping[str, torch.Tensor]]:
        try:
            return all_terms(self.task, batch)
        except RuntimeError as error:
            if "does not require grad" in str(error):
                error.add_note(
                    "The validation loss runs forward without gradients. Compute a gradient penalty inside `with "
                    "torch.enable_grad():`, or give the task predict and score."
                )
            raise


def as_scores(returned: Any) -> Scores:
    """What a task's `score` has `returned`, as plain numbers by name."""
    if not isinstance(returned, Mapping):
        raise InputError(f"The task's score returned {returned!r:.80}. Return a dict of named numbers.")
    scores = {}
    for name, value in returned.items():
        try:
            scores[str(name)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"The task's score {name!r} is {value!r:.60}. Give each single number a key of its own."
            ) from None
    return scores
